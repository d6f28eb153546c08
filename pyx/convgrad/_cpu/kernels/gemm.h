/* The microkernel behind every dense product; simd.h gives its formula. The including file
 * defines dot_pairs() if it has one for DOT. */
#include "prefetch.h"

/* A scalar of A by a vector of B; a vector by a vector; or a pair of bfloat16 by a vector of pairs. */
typedef enum { BROADCAST, LANEWISE, DOT } Product;

#if REGISTERS == 32
#define GEMM_VECTORS 4
#define GEMM_ROWS {0, 8, 8, 8, 6}
#define GEMM_UNROLL UNROLL_BY(1)
#else
#define GEMM_VECTORS 2
#define GEMM_ROWS {0, 8, 6, 0, 0}
#define GEMM_UNROLL UNROLL_BY(4) /* the loop's own instructions would crowd a small microkernel's */
#endif

INLINE vec multiply_add(vec a, vec b, vec sum, Product product) {
#ifdef HAS_DOT_PAIRS
    if (product == DOT)
        return dot_pairs(a, b, sum);
#endif
    (void)product;
    ADD_PRODUCT(sum, a, b);
    return sum;
}

/* One term of one row. */
INLINE void add_products(vec *sum, const char *a, const vec *right, Product product, int vectors) {
#ifdef HAS_FUSED_BY_LANE
    if (product == BROADCAST) {
        UNROLLED for (int n = 0; n < vectors; n++) sum[n] = fused_by_lane(load_real(a), right[n], sum[n]);
        return;
    }
#endif
    vec left = product == LANEWISE ? load(a) : splat_bits(a);
    if (vectors > 1)
        KEEP_IN_REGISTER(left);
    UNROLLED for (int n = 0; n < vectors; n++) sum[n] = multiply_add(left, right[n], sum[n], product);
}

INLINE void sum_run(const Gemm *gemm, const char *const *a, const Term *term, const Term *end, Mode mode,
                    Product product, int rows, int vectors) {
    vec sum[8][GEMM_VECTORS];
    UNROLLED for (int m = 0; m < rows; m++) { UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] = (vec){0}; }
    const char *b = gemm->b;
    const int64_t stretch = (REGISTERS == 32 ? 384 : 768) / (rows * vectors); /* terms between prefetches */
    do {
        const Term *stop = term + least(end - term, stretch);
        prefetch_for(gemm->soon, (stop - term) * rows * vectors);
        prefetch_for(gemm->ahead, (stop - term) * rows * vectors);
        GEMM_UNROLL do {
            vec right[GEMM_VECTORS];
            UNROLLED for (int n = 0; n < vectors; n++) {
                right[n] = load(b + term->b + n * VECTOR_BYTES);
                if (rows > 1)
                    KEEP_IN_REGISTER(right[n]);
            }
            UNROLLED for (int m = 0; m < rows; m++) add_products(sum[m], a[m] + term->a, right, product, vectors);
        }
        while (++term != stop)
            ;
    } while (term != end);

    char *c = gemm->c;
    const int64_t *c_rows = gemm->c_rows;
    UNROLLED for (int m = 0; m < rows; m++) {
        char *row = c + c_rows[m];
        if (mode == ADD) {
            UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] += load(row + n * VECTOR_BYTES);
        }
        if (mode == STREAM) {
            UNROLLED for (int n = 0; n < vectors; n++) stream(row + n * VECTOR_BYTES, sum[m][n]);
        } else {
            UNROLLED for (int n = 0; n < vectors; n++) store(row + n * VECTOR_BYTES, sum[m][n]);
        }
    }
}

INLINE void sized_gemm(const Gemm *gemm, Product product, int rows, int vectors) {
    const char *a[8];
    UNROLLED for (int m = 0; m < rows; m++) a[m] = gemm->a + gemm->a_rows[m];
    if (gemm->mode != STREAM && gemm->count >= 32) { /* large sums lie beyond L2, and there is time to fetch them */
        for (int m = 0; m < rows; m++) {
            UNROLLED for (int n = 0; n < vectors; n++) prefetch(gemm->c + gemm->c_rows[m], n * VECTOR_BYTES);
        }
    }
    for (int64_t first = 0; first < gemm->count; first += gemm->run) {
        sum_run(gemm, a, gemm->terms + first, gemm->terms + least(first + gemm->run, gemm->count),
                first ? ADD : gemm->mode, product, rows, vectors);
    }
}

/* The tests on constants leave one copy of the loop for each size that fits the registers. */
INLINE void gemm_of_width(const Gemm *gemm, Product product, int rows, int vectors) {
    const int tallest[] = GEMM_ROWS;
#define HEIGHT(height)                                                                                                 \
    case height:                                                                                                       \
        if (height <= tallest[vectors])                                                                                \
            sized_gemm(gemm, product, height, vectors);                                                                \
        break
    switch (rows) {
        HEIGHT(1);
        HEIGHT(2);
        HEIGHT(3);
        HEIGHT(4);
        HEIGHT(5);
        HEIGHT(6);
        HEIGHT(7);
        HEIGHT(8);
    }
}

INLINE void any_gemm(const Gemm *gemm, Product product, int rows, int vectors) {
    switch (vectors) {
    case 1:
        gemm_of_width(gemm, product, rows, 1);
        break;
    case 2:
        gemm_of_width(gemm, product, rows, 2);
        break;
#if GEMM_VECTORS == 4
    case 3:
        gemm_of_width(gemm, product, rows, 3);
        break;
    case 4:
        gemm_of_width(gemm, product, rows, 4);
        break;
#endif
    }
}

#ifdef HAS_DOT_PAIRS
INLINE void pair_vector(char *first, const char *second, int64_t at, int64_t count) {
    words low = (words)load_some(first + at * REAL_BYTES, count) >> 16;
    words high = (words)load_some(second + at * REAL_BYTES, count) & 0xffff0000;
    store_some(first + at * REAL_BYTES, (vec)(low | high), count, WRITE);
}

static void pair(char *first, const char *second, int64_t count) { FOR_VECTORS(count, pair_vector, first, second); }
static void dot_gemm(const Gemm *gemm, int rows, int vectors) { any_gemm(gemm, DOT, rows, vectors); }
static const Microkernel dot = {dot_gemm, GEMM_VECTORS, GEMM_ROWS, pair};
#else
static void broadcast_gemm(const Gemm *gemm, int rows, int vectors) { any_gemm(gemm, BROADCAST, rows, vectors); }
static void lanewise_gemm(const Gemm *gemm, int rows, int vectors) { any_gemm(gemm, LANEWISE, rows, vectors); }
static const Microkernel broadcast = {broadcast_gemm, GEMM_VECTORS, GEMM_ROWS, NULL};
static const Microkernel lanewise = {lanewise_gemm, GEMM_VECTORS, GEMM_ROWS, NULL};
#endif
