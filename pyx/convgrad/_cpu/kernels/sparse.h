/* The kernels of a GEMM that skips the zeros of one factor. conv/sparse_gemm.pyx has the loops around them, and simd.h
 * the operands.
 *
 * The microkernel keeps the sums of one line in registers. It finds that line's next value that is not 0 from its
 * marks, broadcasts it, and multiplies one row of the panel by it:
 *
 *     values   0  3  0  5      marks   0 1 0 1      sums += 3 * panel[1];  sums += 5 * panel[3]
 *
 * Each FMA thus needs a load, which is why the panel has to lie in L1. */

/* A register for each vector of sums. More would make a panel too large for L1. */
#if REGISTERS == 32
#define MAX_SPARSE_NR 16
#else
#define MAX_SPARSE_NR 12
#endif
#define LINES_BETWEEN_PREFETCHES 4 /* a tuning value */

/* ---- Marking the values that are not 0 */

/* For MARK_BITS adjacent terms. */
INLINE void mark_whole_words(uint64_t *marks, Factor factor) {
    for (int64_t line = 0; line < factor.line_count; line++) {
        const char *from = factor.data + factor.lines[line] + factor.terms[0];
        uint64_t bits = 0;
        UNROLLED for (int term = 0; term < MARK_BITS; term += LANES) {
            bits |= (uint64_t)nonzero_bits(load(from + term * REAL_BYTES)) << term;
        }
        marks[line] = bits;
    }
}

INLINE void mark_streak_of_terms(uint64_t *marks, Factor factor, int64_t first, int64_t count, int64_t step) {
    const char *from = factor.data + factor.terms[first];
    for (int64_t line = 0; line < factor.line_count; line++)
        marks[line] |= (uint64_t)nonzero_bits(read_streak(from + factor.lines[line], count, step)) << first;
}

/* Each lane shifts in the marks of its own line, last term first, and as many at a time as it has bits. */
INLINE void mark_streak_of_lines(uint64_t *marks, Factor factor, int64_t first, int64_t count, int64_t step) {
    enum { LANE_WIDTH = 8 * REAL_BYTES };
    const char *from = factor.data + factor.lines[first];
    for (int64_t low = 0; low < factor.term_count; low += LANE_WIDTH) {
        unsigned_lanes bits = {0};
        UNROLL_BY(2) for (int64_t term = min_int(low + LANE_WIDTH, factor.term_count) - 1; term >= low; term--) {
            bits += bits - (unsigned_lanes)(read_streak(from + factor.terms[term], count, step) != 0); /* true is -1 */
        }
        for (int64_t lane = 0; lane < count; lane++)
            marks[first + lane] |= (uint64_t)bits[lane] << low;
    }
}

/* Sets bit `term` of marks[line] where the factor is not 0, and clears the rest. Returns how many it has set. */
static int64_t mark_nonzeros(uint64_t *marks, const Factor *given) {
    const Factor factor = *given;
    assert(0 < factor.term_count && factor.term_count <= MARK_BITS);
    memset(marks, 0, factor.line_count * sizeof(*marks));
    if (factor.term_count == MARK_BITS && are_adjacent(factor.terms, MARK_BITS)) {
        mark_whole_words(marks, factor);
    } else if (factor.is_read_along_terms) {
        FOR_STREAKS(factor.terms, factor.term_count, mark_streak_of_terms, marks, factor);
    } else {
        FOR_STREAKS(factor.lines, factor.line_count, mark_streak_of_lines, marks, factor);
    }
    int64_t marked = 0;
    for (int64_t line = 0; line < factor.line_count; line++)
        marked += __builtin_popcountll(marks[line]);
    return marked;
}

/* ---- The microkernel */

/* This loop ends in a mispredicted branch. The fewer instructions it has, the further the processor runs ahead of the
 * FMAs, and the more of that delay they hide. So evenly spaced terms do without their table. */
INLINE void add_marked_rows(vec *sums, const SparseGemm *gemm, int64_t line, int has_term_step, int nr) {
    const int64_t *terms = gemm->factor.terms, term_step = gemm->term_step;
    const char *values = gemm->factor.data + gemm->factor.lines[line] + (has_term_step ? terms[0] : 0);
    for (uint64_t left = gemm->marks[line] | gemm->unskipped; left; left &= left - 1) {
        const int64_t term = __builtin_ctzll(left);
        const char *row = gemm->panel + term * (nr * VECTOR_BYTES);
        KEEP_MOVING(row);
        const vec value = splat_bits(values + (has_term_step ? term * term_step : terms[term]));
        UNROLLED for (int n = 0; n < nr; n++) sums[n] = fmadd(value, load(row + n * VECTOR_BYTES), sums[n]);
    }
}

INLINE void finish_line(char *to, const vec *sums, vec zero, Mode mode, int nr) {
    KEEP_MOVING(to);
    UNROLLED for (int n = 0; n < nr; n++) store_some(to + n * VECTOR_BYTES, sums[n] + zero, LANES, mode);
}

INLINE void sparse_lines(const SparseGemm *gemm, int nr) {
    const vec zero = sign_settling_zero();
    char *carried = gemm->carried;
    for (int64_t line = 0; line < gemm->factor.line_count; line++, carried += nr * VECTOR_BYTES) {
        vec sums[MAX_SPARSE_NR];
        if (gemm->resumes) {
            UNROLLED for (int n = 0; n < nr; n++) sums[n] = load(carried + n * VECTOR_BYTES);
        } else {
            UNROLLED for (int n = 0; n < nr; n++) sums[n] = (vec){0};
        }
        if (line % LINES_BETWEEN_PREFETCHES == 0)
            prefetch_for(gemm->next_block, LINES_BETWEEN_PREFETCHES * gemm->factor.term_count * nr);

        if (gemm->term_step)
            add_marked_rows(sums, gemm, line, 1, nr);
        else
            add_marked_rows(sums, gemm, line, 0, nr);

        if (!gemm->c) {
            UNROLLED for (int n = 0; n < nr; n++) store(carried + n * VECTOR_BYTES, sums[n]);
        } else if (gemm->mode == ADD) {
            finish_line(gemm->c + gemm->c_rows[line], sums, zero, ADD, nr);
        } else if (gemm->mode == STREAM) {
            finish_line(gemm->c + gemm->c_rows[line], sums, zero, STREAM, nr);
        } else {
            finish_line(gemm->c + gemm->c_rows[line], sums, zero, WRITE, nr);
        }
    }
}

/* One function for each width, as in gemm.h. */
#define DEFINE_SPARSE_WIDTH(nr)                                                                                        \
    static void sparse_gemm_1x##nr(const SparseGemm *gemm) {                                                           \
        if (nr <= MAX_SPARSE_NR)                                                                                       \
            sparse_lines(gemm, nr);                                                                                    \
    }
#define LIST_SPARSE_WIDTH(nr) [nr] = sparse_gemm_1x##nr,
/* clang-format off */
#define FOR_SPARSE_WIDTHS(EACH)                                                                                        \
    EACH(1) EACH(2) EACH(3) EACH(4) EACH(5) EACH(6) EACH(7) EACH(8) EACH(9) EACH(10) EACH(11) EACH(12) EACH(13)        \
    EACH(14) EACH(15) EACH(16)
/* clang-format on */
FOR_SPARSE_WIDTHS(DEFINE_SPARSE_WIDTH)

static void sparse_gemm(const SparseGemm *gemm, int nr) {
    static void (*const widths[])(const SparseGemm *) = {FOR_SPARSE_WIDTHS(LIST_SPARSE_WIDTH)};
    assert(1 <= nr && nr <= MAX_SPARSE_NR);
    widths[nr](gemm);
}

/* ---- Storing the sums where the factor was B */

INLINE void store_square(const SparseGemm *gemm, int64_t pitch, int64_t line, int64_t row, int64_t rows, Mode mode) {
    const vec zero = sign_settling_zero();
    const char *from = gemm->carried + line * pitch + row * REAL_BYTES;
    vec square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++, from += pitch) {
        KEEP_MOVING(from);
        square[i] = load(from);
    }
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (i < rows)
            store_some(gemm->c + gemm->c_rows[row + i] + line * REAL_BYTES, square[i] + zero, LANES, mode);
    }
}

/* c[c_rows[row]][line] = carried[line][row], for so many rows. The lines are whole vectors. */
static void store_carried_transposed(const SparseGemm *given, int64_t rows) {
    const SparseGemm gemm = *given;
    const int64_t pitch = (rows + LANES - 1) / LANES * VECTOR_BYTES;
    assert(gemm.factor.line_count % LANES == 0);
    for (int64_t row = 0; row < rows; row += LANES) {
        for (int64_t line = 0; line < gemm.factor.line_count; line += LANES) {
            if (rows - row < LANES)
                store_square(&gemm, pitch, line, row, rows - row, gemm.mode);
            else if (gemm.mode == ADD)
                store_square(&gemm, pitch, line, row, LANES, ADD);
            else if (gemm.mode == STREAM)
                store_square(&gemm, pitch, line, row, LANES, STREAM);
            else
                store_square(&gemm, pitch, line, row, LANES, WRITE);
        }
    }
}
