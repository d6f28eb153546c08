/* The GEMM microkernel behind every dense product; simd.h gives its formula and operands.
 *
 * It keeps an MR x NR tile of C in registers, and adds one outer product for each term k. Here `mr` counts rows, and
 * `nr` counts vectors. With mr = 3 and nr = 2, a term takes 2 loads, 3 broadcasts and 6 FMAs:
 *
 *                                 b[terms[k].b]:   [ vector 0 ] [ vector 1 ]
 *     a[a_rows[0] + terms[k].a]  -- broadcast -->  [ acc[0][0]] [ acc[0][1]]  -->  c[c_rows[0]]
 *     a[a_rows[1] + terms[k].a]  -- broadcast -->  [ acc[1][0]] [ acc[1][1]]  -->  c[c_rows[1]]
 *     a[a_rows[2] + terms[k].a]  -- broadcast -->  [ acc[2][0]] [ acc[2][1]]  -->  c[c_rows[2]]
 *
 * One body is compiled for each (mr, nr), so a tile at the edge of C needs no masks. A header gets the `dot`
 * microkernel if it defines HAS_DOT_PAIRS and dot_pairs(), and `integer` for HAS_INTEGER_PAIRS and dot_integer_pairs().
 * It gets `broadcast` and `lanewise` unless it defines ONLY_ADDS_MICROKERNELS. */
#include "prefetch.h"

/* What an element of A is, and how it multiplies a vector of B. */
typedef enum {
    BROADCAST, /* a real, the same for every lane */
    LANEWISE,  /* a vector, lane by lane */
    DOT,       /* a pair of bfloat16, whose dot product is taken with the pair in each lane */
    INTEGER    /* likewise a pair of int16. The sums are int32, until the last term of a run scales them to reals. */
} Product;

/* A tile needs mr * nr registers for its accumulators, nr for a row of B, and one for an element of A:
 * 6 * 4 + 4 + 1 = 29 of 32, or 6 * 2 + 2 + 1 = 15 of 16. With 16 there is also a tile of 4 * 3 + 3 + 1, since panels of
 * two vectors would leave the third alone. The counts of FMAs are tuning values. */
#define MAX_MR 8
#if REGISTERS == 32
#define USUAL_NR 4
#define MAX_NR 4
#define MAX_MR_BY_NR {[1] = MAX_MR, [2] = MAX_MR, [3] = MAX_MR, [4] = 6}
#define UNROLL_TERMS UNROLL_BY(1)
#define FMAS_BETWEEN_PREFETCHES 384
#else
#define USUAL_NR 2
#define MAX_NR 3
#define MAX_MR_BY_NR {[1] = MAX_MR, [2] = 6, [3] = 4}
#define UNROLL_TERMS UNROLL_BY(4) /* the loop's own instructions would crowd a small tile's */
#define FMAS_BETWEEN_PREFETCHES 768
#endif

/* A large C lies beyond L2. From this many terms on, there is time to fetch its tile before the store. */
#define MIN_TERMS_TO_PREFETCH_C 32

INLINE vec multiply_add(vec a, vec b, vec acc, Product product) {
#ifdef HAS_DOT_PAIRS
    if (product == DOT)
        return dot_pairs(a, b, acc);
#endif
#ifdef HAS_INTEGER_PAIRS
    if (product == INTEGER)
        return dot_integer_pairs(a, b, acc);
#endif
    (void)product;
    ADD_PRODUCT(acc, a, b);
    return acc;
}

/* acc[n] += *a * b_row[n]: one term of one row of the tile. */
INLINE void add_products(vec *acc, const char *a, const vec *b_row, Product product, int nr) {
#ifdef HAS_FUSED_BY_LANE
    if (product == BROADCAST) {
        UNROLLED for (int n = 0; n < nr; n++) acc[n] = fused_by_lane(load_real(a), b_row[n], acc[n]);
        return;
    }
#endif
    vec a_element = product == LANEWISE ? load(a) : splat_bits(a);
    if (nr > 1)
        KEEP_IN_REGISTER(a_element);
    UNROLLED for (int n = 0; n < nr; n++) acc[n] = multiply_add(a_element, b_row[n], acc[n], product);
}

/* One term of the whole tile. a[m] points at row m of A. */
INLINE void add_term(vec acc[MAX_MR][MAX_NR], const char *const *a, const char *b, const Term *term, Product product,
                     int mr, int nr) {
    vec b_row[MAX_NR];
    UNROLLED for (int n = 0; n < nr; n++) {
        b_row[n] = load(b + term->b + n * VECTOR_BYTES);
        if (mr > 1)
            KEEP_IN_REGISTER(b_row[n]);
    }
    UNROLLED for (int m = 0; m < mr; m++) add_products(acc[m], a[m] + term->a, b_row, product, nr);
}

/* Adding this to a sum changes nothing, except that +0 and -0 come out alike: as +0, or when rounding downward as -0.
 * Which of them a sum is can depend on its products with 0, and sparse.h leaves those out. */
INLINE vec sign_settling_zero(void) {
    static const volatile real zero = 0; /* so that it is subtracted in the caller's rounding mode */
    return splat(zero - zero);
}

/* Turns sums of integers into reals. The term holds the steps of the rows and of the columns; see quantize.h. */
INLINE void apply_steps(vec acc[MAX_MR][MAX_NR], const char *const *a, const char *b, const Term *steps, int mr,
                        int nr) {
    UNROLLED for (int m = 0; m < mr; m++) {
        const vec row_step = splat_bits(a[m] + steps->a);
        UNROLLED for (int n = 0; n < nr; n++) {
            const vec sum = __builtin_convertvector((lane_ints)acc[m][n], vec);
            acc[m][n] = sum * load(b + steps->b + n * VECTOR_BYTES) * row_step;
            KEEP_IN_REGISTER(acc[m][n]); /* or this product might be fused with the addition to C in some tiles only */
        }
    }
}

INLINE void store_tile(char *c, const int64_t *c_rows, vec acc[MAX_MR][MAX_NR], Mode mode, int mr, int nr) {
    UNROLLED for (int m = 0; m < mr; m++) {
        char *row = c + c_rows[m];
        if (mode == ADD) {
            UNROLLED for (int n = 0; n < nr; n++) acc[m][n] += load(row + n * VECTOR_BYTES);
        }
        if (mode == STREAM) {
            UNROLLED for (int n = 0; n < nr; n++) stream(row + n * VECTOR_BYTES, acc[m][n]);
        } else {
            UNROLLED for (int n = 0; n < nr; n++) store(row + n * VECTOR_BYTES, acc[m][n]);
        }
    }
}

/* Sums the terms from `term` up to `end` in registers, and stores the tile. a[m] points at row m of A. */
INLINE void accumulate_and_store(const Gemm *gemm, const char *const *a, const Term *term, const Term *end, Mode mode,
                                 Product product, int mr, int nr) {
    /* Clear the accumulators. */
    vec acc[MAX_MR][MAX_NR];
    UNROLLED for (int m = 0; m < mr; m++) { UNROLLED for (int n = 0; n < nr; n++) acc[m][n] = (vec){0}; }

    /* The loop over K, in stretches, with the prefetches outside the innermost loop. */
    const char *b = gemm->b;
    const int64_t terms_between_prefetches = FMAS_BETWEEN_PREFETCHES / (mr * nr);
    const int64_t work_per_term = (product == INTEGER ? 2 : 1) * mr * nr; /* as the GEMM of reals would report it */
    end -= product == INTEGER;
    do {
        const Term *stop = term + min_int(end - term, terms_between_prefetches);
        prefetch_for(gemm->next_panel, (stop - term) * work_per_term);
        prefetch_for(gemm->next_block, (stop - term) * work_per_term);
        if (product == INTEGER) { /* whose terms take longer; unrolled, it would spill */
            UNROLL_BY(1) do { add_term(acc, a, b, term, product, mr, nr); }
            while (++term != stop)
                ;
        } else {
            UNROLL_TERMS do { add_term(acc, a, b, term, product, mr, nr); }
            while (++term != stop)
                ;
        }
    } while (term != end);
    if (product == INTEGER)
        apply_steps(acc, a, b, end, mr, nr);
    if (product == BROADCAST) {
        const vec zero = sign_settling_zero();
        UNROLLED for (int m = 0; m < mr; m++) { UNROLLED for (int n = 0; n < nr; n++) acc[m][n] += zero; }
    }
    store_tile(gemm->c, gemm->c_rows, acc, mode, mr, nr);
}

/* The whole microkernel, for an mr and nr that are constants. Each run of terms after the first is added to C. */
INLINE void gemm_tile(const Gemm *gemm, Product product, int mr, int nr) {
    const char *a[MAX_MR];
    UNROLLED for (int m = 0; m < mr; m++) a[m] = gemm->a + gemm->a_rows[m];
    if (gemm->mode != STREAM && gemm->count >= MIN_TERMS_TO_PREFETCH_C) {
        for (int m = 0; m < mr; m++) {
            UNROLLED for (int n = 0; n < nr; n++) prefetch(gemm->c + gemm->c_rows[m], n * VECTOR_BYTES);
        }
    }
    for (int64_t first = 0; first < gemm->count; first += gemm->terms_per_run) {
        accumulate_and_store(gemm, a, gemm->terms + first,
                             gemm->terms + min_int(first + gemm->terms_per_run, gemm->count), first ? ADD : gemm->mode,
                             product, mr, nr);
    }
}

/* Calls function(arguments..., nr) with nr as a constant, which is at most `widest`. */
#define WITH_CONSTANT_NR(nr, widest, function, ...)                                                                    \
    do {                                                                                                               \
        if (nr == 1)                                                                                                   \
            function(__VA_ARGS__, 1);                                                                                  \
        else if (widest > 2 && nr == 2)                                                                                \
            function(__VA_ARGS__, 2);                                                                                  \
        else if (widest > 3 && nr == 3)                                                                                \
            function(__VA_ARGS__, 3);                                                                                  \
        else                                                                                                           \
            function(__VA_ARGS__, widest);                                                                             \
    } while (0)

INLINE void check_tile(const Gemm *gemm, int mr, int nr) {
    assert(1 <= nr && nr <= MAX_NR);
    assert(1 <= mr && mr <= ((const int[])MAX_MR_BY_NR)[nr]);
    assert(gemm->a && gemm->a_rows && gemm->b && gemm->c && gemm->c_rows && gemm->next_block && gemm->next_panel);
    assert(gemm->count > 0 ? gemm->terms && gemm->terms_per_run > 0
                           : gemm->mode == ADD); /* no terms would leave C unwritten */
    assert(gemm->mode != STREAM ||
           (is_aligned(gemm->c + gemm->c_rows[0]) && is_aligned(gemm->c + gemm->c_rows[mr - 1])));
    (void)gemm, (void)mr, (void)nr;
}

/* Defines name(gemm, mr, nr), which calls a function for that size of tile. Were they all inlined into it, GCC would
 * give up allocating registers loop by loop, and spill in the innermost. Sizes that would not fit stay empty. */
#define DEFINE_MICROKERNEL(name, product)                                                                              \
    FOR_TILE_SIZES(DEFINE_TILE, name, product)                                                                         \
    static void name(const Gemm *gemm, int mr, int nr) {                                                               \
        static void (*const tiles[MAX_NR_VECTORS + 1][MAX_MR + 1])(const Gemm *) = {FOR_TILE_SIZES(LIST_TILE, name)};  \
        check_tile(gemm, mr, nr);                                                                                      \
        tiles[nr][mr](gemm);                                                                                           \
    }
#define DEFINE_TILE(mr, nr, name, product)                                                                             \
    static void name##_##mr##x##nr(const Gemm *gemm) {                                                                 \
        if (mr <= ((const int[MAX_NR_VECTORS + 1]) MAX_MR_BY_NR)[nr])                                                  \
            gemm_tile(gemm, product, mr, nr);                                                                          \
    }
#define LIST_TILE(mr, nr, name) [nr][mr] = name##_##mr##x##nr,
#define FOR_TILE_SIZES(...) FOR_MR(1, __VA_ARGS__) FOR_MR(2, __VA_ARGS__) FOR_MR(3, __VA_ARGS__) FOR_MR(4, __VA_ARGS__)
/* clang-format off */
#define FOR_MR(nr, EACH, ...)                                                                                          \
    EACH(1, nr, __VA_ARGS__) EACH(2, nr, __VA_ARGS__) EACH(3, nr, __VA_ARGS__) EACH(4, nr, __VA_ARGS__)                \
    EACH(5, nr, __VA_ARGS__) EACH(6, nr, __VA_ARGS__) EACH(7, nr, __VA_ARGS__) EACH(8, nr, __VA_ARGS__)
/* clang-format on */

#ifdef HAS_DOT_PAIRS
INLINE void pair_vector(char *first, const char *second, int64_t at, int64_t count) {
    words low = (words)load_some(first + at * REAL_BYTES, count) >> 16;
    words high = (words)load_some(second + at * REAL_BYTES, count) & BFLOAT16_BITS;
    store_some(first + at * REAL_BYTES, (vec)(low | high), count, WRITE);
}

static void pair(char *first, const char *second, int64_t count) { FOR_VECTORS(count, pair_vector, first, second); }
DEFINE_MICROKERNEL(dot_gemm, DOT)
static const Microkernel dot = {dot_gemm, USUAL_NR, MAX_MR_BY_NR, pair, NULL};
#endif

#ifdef HAS_INTEGER_PAIRS
DEFINE_MICROKERNEL(integer_gemm, INTEGER)
static const Microkernel integer = {integer_gemm, USUAL_NR, MAX_MR_BY_NR, NULL, NULL};
#endif

#ifndef ONLY_ADDS_MICROKERNELS
/* Tiles of SHORT_SUM_MR rows, one below the other, for a sum so short that a call for each would take as long. */
INLINE void short_sum_tiles(const Gemm *given, int64_t tiles, Mode mode, int nr) {
    const Gemm gemm = *given;
    const int mr = nr > USUAL_NR ? SHORT_SUM_MR / 2 : SHORT_SUM_MR; /* the widest take two turns */
    for (int64_t first = 0; first < tiles * SHORT_SUM_MR; first += mr) {
        const char *a[MAX_MR];
        vec acc[MAX_MR][MAX_NR];
        prefetch_for(gemm.next_block, gemm.count * mr * nr);
        UNROLLED for (int m = 0; m < mr; m++) {
            a[m] = gemm.a + gemm.a_rows[first + m];
            UNROLLED for (int n = 0; n < nr; n++) acc[m][n] = (vec){0};
        }
        const Term *term = gemm.terms;
        UNROLL_BY(1) do { add_term(acc, a, gemm.b, term, BROADCAST, mr, nr); }
        while (++term != gemm.terms + gemm.count)
            ;
        store_tile(gemm.c, gemm.c_rows + first, acc, mode, mr, nr);
    }
}

/* Turns the usual mode into a constant. */
INLINE void dispatch_short_mode(const Gemm *gemm, int64_t tiles, int nr) {
    if (gemm->mode == WRITE)
        short_sum_tiles(gemm, tiles, WRITE, nr);
    else
        short_sum_tiles(gemm, tiles, gemm->mode, nr);
}

static void short_sums(const Gemm *gemm, int64_t tiles, int nr) {
    assert(1 <= nr && nr <= MAX_NR && 0 < gemm->count && gemm->count <= gemm->terms_per_run);
    WITH_CONSTANT_NR(nr, MAX_NR, dispatch_short_mode, gemm, tiles);
}

DEFINE_MICROKERNEL(broadcast_gemm, BROADCAST)
DEFINE_MICROKERNEL(lanewise_gemm, LANEWISE)
static const Microkernel broadcast = {broadcast_gemm, USUAL_NR, MAX_MR_BY_NR, NULL, short_sums};
static const Microkernel lanewise = {lanewise_gemm, USUAL_NR, MAX_MR_BY_NR, NULL, NULL};
#endif
