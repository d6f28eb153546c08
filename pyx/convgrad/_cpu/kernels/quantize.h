/* Turns one run of a Factor's terms into 16-bit integers, for the `integer` microkernel.
 *
 * Each line gets a step of its own, and each of its values becomes the nearest whole number of steps. The step is the
 * smallest that leaves no integer above MAX_INTEGER, and their Euclidean norm at most 46,340. By the Cauchy-Schwarz
 * inequality, no sum of products of two such lines can then exceed the square of that, which is just under 2^31.
 *
 * Term i is paired with term i + ceil(count / 2) in a 32-bit word, and the step follows the pairs. For five terms:
 *
 *     q0|q3    q1|q4    q2|0    step            value i is about q[i] * step
 *
 * A line that cannot be scaled has a NaN for its step, which the sums that these kernels return show.
 * What a line becomes depends on no other line. */

#define MAX_INTEGER 32765.0f /* before it is rounded */

/* A line's peak is its largest magnitude. Between these two, its squares are summed with neither overflow nor any
 * underflow that matters, and no product of two lines overflows. A smaller line is lifted into that range first. */
#define MIN_PEAK 0x1p-48f
#define MAX_PEAK 0x1p56f
#define LIFT 0x1p60f

/* Added to a value of under 2^22, this rounds it to a whole number, and leaves that in the low bits. */
#define ROUNDING_ADDEND 0x1.8p23f

typedef struct {
    vec squares; /* their sum */
    vec peak;    /* which is a NaN if any value is */
} Extent;

typedef struct {
    vec scale; /* from values to integers */
    vec step;  /* and back */
} Scaling;

INLINE void extend(Extent *extent, vec value) {
    extent->squares = fmadd(value, value, extent->squares);
    extent->peak = larger_bits(extent->peak, magnitude(value));
}

INLINE Extent joined(Extent a, Extent b) { return (Extent){a.squares + b.squares, larger_bits(a.peak, b.peak)}; }

/* Lane by lane, of `count` vectors that lie `pitch` apart, each times `lift`. */
INLINE Extent measure_vectors(const char *from, int64_t pitch, int64_t count, vec lift) {
    Extent parts[4] = {0}; /* so that the FMAs do not wait for each other */
    for (; count >= 4; count -= 4, from += 4 * pitch) {
        UNROLLED for (int i = 0; i < 4; i++) extend(&parts[i], load(from + i * pitch) * lift);
    }
    for (; count > 0; count--, from += pitch)
        extend(&parts[0], load(from) * lift);
    return joined(joined(parts[0], parts[1]), joined(parts[2], parts[3]));
}

INLINE lane_ints is_too_small(Extent extent) { return (extent.peak < MIN_PEAK) & (extent.peak > 0); }
INLINE vec lift_for(Extent extent) { return blend(is_too_small(extent), splat(LIFT), splat(1)); }
INLINE int needs_lift(Extent extent) { return positive_bits(lift_for(extent) - 1) != 0; }

/* For a line in each lane, which was measured with this lift. One of zeros gets a step of 0. */
INLINE Scaling scaling_for(const Quantizing *job, Extent extent, vec lift) {
    if (job->coarsens_tiny_lines)
        extent.peak = blend(is_too_small(extent), splat(MIN_PEAK), extent.peak);
    vec norm = extent.squares;
    UNROLLED for (int lane = 0; lane < LANES; lane++) norm[lane] = __builtin_sqrtf(norm[lane]);
    const vec step = larger_bits(norm * (1.0f / MAX_QUANTIZED_NORM), extent.peak * (1 / MAX_INTEGER)) / lift;
    const lane_ints can_scale = (extent.peak >= MIN_PEAK) & (extent.peak <= MAX_PEAK);
    const vec special_step = blend(extent.peak == 0, splat(0), splat(__builtin_nanf("")));
    return (Scaling){blend(can_scale, 1 / blend(can_scale, step, splat(1)), splat(0)),
                     blend(can_scale, step, special_step)};
}

/* Of the first `lines` lanes, or of all. */
INLINE double squared_steps(Scaling scaling, int64_t lines) {
    double sum = 0;
    for (int64_t lane = 0; lane < min_int(lines, LANES); lane++)
        sum += (double)scaling.step[lane] * scaling.step[lane];
    return sum;
}

INLINE vec integer_pairs(const char *first, const char *second, vec scale) {
    const words low = (words)fmadd(load(first), scale, splat(ROUNDING_ADDEND));
    const words high = (words)fmadd(load(second), scale, splat(ROUNDING_ADDEND));
    return (vec)((low & 0xffff) | high << 16);
}

INLINE int64_t pair_count(const Factor *factor) { return (factor->term_count + 1) / 2; }

INLINE Factor some_lines(Factor factor, int64_t first, int64_t most) {
    factor.lines += first, factor.line_count = min_int(factor.line_count - first, most);
    return factor;
}

/* ---- With a line in each lane */

/* Whole vectors of adjacent lines, for evenly spaced terms. If those are odd in number, a term of zeros follows. */
typedef struct {
    const char *data;
    int64_t pitch;
} Columns;

/* The bytes from one term to the next, if they can be read where they lie; else 0. Terms that lie a multiple of four
 * cache lines apart would crowd into a few of L1's sets, and be fetched twice. */
INLINE int64_t pitch_in_place(const Factor *factor) {
    const int64_t pitch = even_step(factor->terms, factor->term_count);
    return factor->term_count % 2 == 0 && pitch % (4 * CACHE_LINE_BYTES) != 0 ? pitch : 0;
}

/* For up to a cache line of lines, which are copied into `work` unless they lie well as they are. */
INLINE Columns columns_of(const Factor *factor, int64_t term_pitch, char *work) {
    if (term_pitch && factor->line_count % LANES == 0 && are_adjacent(factor->lines, factor->line_count))
        return (Columns){factor->data + factor->lines[0] + factor->terms[0], term_pitch};
    const int64_t pitch = (factor->line_count + LANES - 1) / LANES * VECTOR_BYTES;
    pack_finite(work, factor);
    memset(work + factor->term_count * pitch, 0, CACHE_LINE_BYTES);
    return (Columns){work, pitch};
}

INLINE Scaling scale_lanes(const Quantizing *job, const char *from, int64_t pitch, int64_t terms) {
    const Extent extent = measure_vectors(from, pitch, terms, splat(1));
    if (!needs_lift(extent))
        return scaling_for(job, extent, splat(1));
    return scaling_for(job, measure_vectors(from, pitch, terms, lift_for(extent)), lift_for(extent));
}

/* The columns of B, as to[word * pitch][line], in whole vectors. Returns the sum of their squared steps. */
static double quantize_columns(const Quantizing *job, const Factor *factor) {
    char *to = job->to;
    const int64_t pitch = job->pitch;
    assert(0 < factor->term_count && factor->term_count <= MAX_QUANTIZED_TERMS && !factor->is_read_along_terms);
    const int64_t pairs = pair_count(factor), term_pitch = pitch_in_place(factor);
    double steps = 0;
    for (int64_t first = 0; first < factor->line_count; first += CACHE_LINE_REALS) {
        const Factor part = some_lines(*factor, first, CACHE_LINE_REALS);
        const Columns columns = columns_of(&part, term_pitch, job->work);
        for (int64_t line = 0; line < part.line_count; line += LANES, to += VECTOR_BYTES) {
            const char *from = columns.data + line * REAL_BYTES;
            const Scaling scaling = scale_lanes(job, from, columns.pitch, part.term_count);
            UNROLL_BY(4) for (int64_t pair = 0; pair < pairs; pair++, from += columns.pitch) {
                store(to + pair * pitch, integer_pairs(from, from + pairs * columns.pitch, scaling.scale));
            }
            store(to + pairs * pitch, scaling.step);
            steps += squared_steps(scaling, part.line_count - line);
        }
    }
    return steps;
}

INLINE void store_row_steps(char *to, int64_t pitch, Scaling scaling) {
    UNROLLED for (int row = 0; row < LANES; row++)((unaligned_real *)(to + row * pitch))[0] = scaling.step[row];
}

/* The pairs of one vector of lines, transposed into rows. Past the last pair it repeats that one. */
INLINE void store_lanes_as_rows(char *to, int64_t pitch, Columns columns, int64_t pairs, vec scale) {
    for (int64_t first = 0; first < pairs; first += LANES) {
        vec square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            const char *from = columns.data + min_int(first + i, pairs - 1) * columns.pitch;
            square[i] = integer_pairs(from, from + pairs * columns.pitch, scale);
        }
        transpose(square);
        char *row = to + first * REAL_BYTES;
        UNROLLED for (int i = 0; i < LANES; i++, row += pitch) {
            KEEP_MOVING(row);
            store(row, square[i]);
        }
    }
}

NOT_INLINED double quantize_rows_across(const Quantizing *job, const Factor *factor) {
    char *to = job->to;
    const int64_t pitch = job->pitch;
    const int64_t pairs = pair_count(factor), term_pitch = pitch_in_place(factor);
    double steps = 0;
    for (int64_t first = 0; first < factor->line_count; first += CACHE_LINE_REALS) {
        const Factor part = some_lines(*factor, first, CACHE_LINE_REALS);
        const Columns columns = columns_of(&part, term_pitch, job->work);
        for (int64_t line = 0; line < part.line_count; line += LANES, to += LANES * pitch) {
            const char *from = columns.data + line * REAL_BYTES;
            const Scaling scaling = scale_lanes(job, from, columns.pitch, part.term_count);
            store_lanes_as_rows(to, pitch, (Columns){from, columns.pitch}, pairs, scaling.scale);
            store_row_steps(to + pairs * REAL_BYTES, pitch, scaling);
            steps += squared_steps(scaling, part.line_count - line);
        }
    }
    return steps;
}

/* ---- With the terms of one line in the lanes */

INLINE void gather_streak(char *work, Factor factor, int64_t first, int64_t count, int64_t step) {
    for (int64_t line = 0; line < factor.line_count; line++) {
        store(work + line * QUANTIZING_ROW_BYTES + first * REAL_BYTES,
              read_streak(factor.data + factor.lines[line] + factor.terms[first], count, step));
    }
}

/* Copies up to LANES lines into `work`, as [line][term], with a vector of zeros after each. */
INLINE void gather_terms(char *work, const Factor *factor) {
    FOR_STREAKS(factor->terms, factor->term_count, gather_streak, work, *factor);
    for (int64_t line = 0; line < factor->line_count; line++)
        store(work + line * QUANTIZING_ROW_BYTES + factor->term_count * REAL_BYTES, (vec){0});
}

/* That of rows[i] comes out in lane i. */
INLINE Extent measure_rows(const char *const *rows, int64_t terms, vec lift) {
    vec squares[LANES], peaks[LANES];
    UNROLL_BY(1) for (int i = 0; i < LANES; i++) {
        const Extent row = measure_vectors(rows[i], VECTOR_BYTES, (terms + LANES - 1) / LANES, splat(lift[i]));
        squares[i] = row.squares, peaks[i] = row.peak;
    }
    transpose(squares);
    transpose(peaks);
    Extent extent = {squares[0], peaks[0]};
    UNROLLED for (int i = 1; i < LANES; i++) extent = joined(extent, (Extent){squares[i], peaks[i]});
    return extent;
}

INLINE Scaling scale_rows(const Quantizing *job, const char *const *rows, int64_t terms) {
    const Extent extent = measure_rows(rows, terms, splat(1));
    if (!needs_lift(extent))
        return scaling_for(job, extent, splat(1));
    return scaling_for(job, measure_rows(rows, terms, lift_for(extent)), lift_for(extent));
}

NOT_INLINED double quantize_rows_along(const Quantizing *job, const Factor *factor) {
    char *to = job->to, *const work = job->work;
    const int64_t pitch = job->pitch;
    const int64_t terms = factor->term_count, half_bytes = pair_count(factor) * REAL_BYTES;
    const int reads_in_place = terms % (2 * LANES) == 0 && are_adjacent(factor->terms, terms);
    double steps = 0;
    for (int64_t first = 0; first < factor->line_count; first += LANES, to += LANES * pitch) {
        const Factor part = some_lines(*factor, first, LANES);
        const char *rows[LANES];
        if (!reads_in_place)
            gather_terms(work, &part);
        for (int i = 0; i < LANES; i++) {
            const int64_t line = min_int(i, part.line_count - 1);
            rows[i] =
                reads_in_place ? part.data + part.lines[line] + part.terms[0] : work + line * QUANTIZING_ROW_BYTES;
        }
        const Scaling scaling = scale_rows(job, rows, terms);
        for (int i = 0; i < part.line_count; i++) {
            const char *from = rows[i];
            const vec scale = splat(scaling.scale[i]);
            UNROLL_BY(2) for (int64_t at = 0; at < half_bytes; at += VECTOR_BYTES) {
                store(to + i * pitch + at, integer_pairs(from + at, from + half_bytes + at, scale));
            }
        }
        store_row_steps(to + half_bytes, pitch, scaling);
        steps += squared_steps(scaling, part.line_count);
    }
    return steps;
}

/* The rows of A, as to[line * pitch][word]. It writes whole vectors of words, for whole vectors of lines. Returns
 * the sum of their squared steps. The squares are summed in another order along the terms than across them, so the last
 * bits of a step follow `is_read_along_terms`, though not the offsets. */
static double quantize_rows(const Quantizing *job, const Factor *factor) {
    assert(0 < factor->term_count && factor->term_count <= MAX_QUANTIZED_TERMS);
    return (factor->is_read_along_terms ? quantize_rows_along : quantize_rows_across)(job, factor);
}

/* ---- Judging the result */

/* Each fits a register. With the double_vec of sums.h, which takes two, a whole dw was about 7% slower. */
typedef double wide_half __attribute__((vector_size(VECTOR_BYTES)));
typedef float half_vec __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE void add_wide_squares(wide_half *sums, const char *values, int64_t at, int64_t count) {
    const vec value = load_some(values + at * REAL_BYTES, count);
    half_vec halves[2];
    memcpy(halves, &value, sizeof value);
    UNROLLED for (int i = 0; i < 2; i++) {
        const wide_half wide = __builtin_convertvector(halves[i], wide_half);
        sums[i] += wide * wide;
    }
}

/* The sum of the squares of float32 values, in float64. */
static double sum_squares(const char *values, int64_t count) {
    wide_half sums[2] = {{0}};
    double total = 0;
    FOR_VECTORS(count, add_wide_squares, sums, values);
    UNROLLED for (int lane = 0; lane < LANES / 2; lane++) total += sums[0][lane] + sums[1][lane];
    return total;
}
