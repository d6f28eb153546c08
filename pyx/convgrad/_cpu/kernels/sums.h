/* Sums and moments of packed reals. They add in `real`, and hand over in float64, so callers limit the rounding error
 * by keeping each call to a few hundred terms per lane. A matrix is values[row * pitch][column]. */

#define ACCUMULATORS 4 /* independent sums, so that an addition need not wait for the one before */

typedef double double_vec __attribute__((vector_size(LANES * sizeof(double)), aligned(8), may_alias));

/* The sum of the lanes, in float64. Adds the upper half to the lower until one lane is left. */
INLINE double sum_lanes(vec value) {
    typedef double pair __attribute__((vector_size(16)));
    double_vec all = __builtin_convertvector(value, double_vec);
    pair part[LANES / 2];
    memcpy(part, &all, sizeof all);
    UNROLLED for (int half = LANES / 4; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) part[i] += part[i + half];
    }
    return part[0][0] + part[0][1];
}

/* totals[lane] += value[lane] for the first `count` lanes */
INLINE void add_lanes(double *totals, vec value, int64_t count) {
    if (is_full_vector(count))
        *(double_vec *)totals += __builtin_convertvector(value, double_vec);
    else
        for (int64_t lane = 0; lane < count; lane++)
            totals[lane] += value[lane];
}

INLINE void flush_vector(double *totals, char *sums, int64_t at, int64_t count) {
    add_lanes(totals + at, load_some(sums + at * REAL_BYTES, count), count);
    store_some(sums + at * REAL_BYTES, (vec){0}, count, WRITE);
}

/* totals += sums, and sums start again from 0. */
static void flush_sums(double *totals, char *sums, int64_t count) { FOR_VECTORS(count, flush_vector, totals, sums); }

/* Sets the sums of (v - centre) and of its square, lane by lane, over `rows` vectors v of `count` lanes. */
INLINE void sum_deviations(vec *sum, vec *squares, vec centre, const char *values, int64_t pitch, int64_t rows,
                           int64_t count) {
    vec sums[ACCUMULATORS] = {{0}}, square_sums[ACCUMULATORS] = {{0}};
    int64_t r = 0;
    for (; r + ACCUMULATORS <= rows; r += ACCUMULATORS) {
        UNROLLED for (int i = 0; i < ACCUMULATORS; i++) {
            vec deviation = load_some(values + (r + i) * pitch, count) - centre;
            sums[i] += deviation;
            square_sums[i] = fmadd(deviation, deviation, square_sums[i]);
        }
    }
    for (; r < rows; r++) {
        vec deviation = load_some(values + r * pitch, count) - centre;
        sums[0] += deviation;
        square_sums[0] = fmadd(deviation, deviation, square_sums[0]);
    }
    *sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    *squares = (square_sums[0] + square_sums[1]) + (square_sums[2] + square_sums[3]);
}

INLINE vec plain_sum(const char *values, int64_t pitch, int64_t rows, int64_t count) {
    vec sum, unused;
    sum_deviations(&sum, &unused, (vec){0}, values, pitch, rows, count);
    return sum;
}

INLINE void sum_column_vector(double *totals, const char *values, int64_t pitch, int64_t rows, int64_t at,
                              int64_t count) {
    add_lanes(totals + at, plain_sum(values + at * REAL_BYTES, pitch, rows, count), count);
}

/* totals[column] += the column's sum */
static void sum_columns(double *totals, const char *values, int64_t pitch, int64_t rows, int64_t columns) {
    FOR_VECTORS(columns, sum_column_vector, totals, values, pitch, rows);
}

static double sum_row(const char *values, int64_t count) {
    vec sum = plain_sum(values, VECTOR_BYTES, count / LANES, LANES);
    if (count % LANES)
        sum += load_first(values + count / LANES * VECTOR_BYTES, count % LANES);
    return sum_lanes(sum);
}

/* The corrected two-pass algorithm: deviations are taken from a rough mean, and their own mean corrects it, so nothing
 * large cancels. The correction divides by the count rather than multiplying by its reciprocal, so that equal values
 * have a variance of exactly 0. */
INLINE void column_moment_vector(double *means, double *squares, const char *values, int64_t pitch, int64_t rows,
                                 int64_t at, int64_t count) {
    vec sum, square_sums, centre = plain_sum(values + at * REAL_BYTES, pitch, rows, count) * (real)(1.0 / rows);
    sum_deviations(&sum, &square_sums, centre, values + at * REAL_BYTES, pitch, rows, count);
    const vec correction = sum / (real)rows;
    for (int64_t lane = 0; lane < count; lane++) {
        means[at + lane] = (double)centre[lane] + correction[lane];
        squares[at + lane] = square_sums[lane] - (double)correction[lane] * sum[lane];
    }
}

/* Sets each column's mean, and its sum of squared deviations from that mean. */
static void column_moments(double *means, double *squares, const char *values, int64_t pitch, int64_t rows,
                           int64_t columns) {
    assert(rows > 0 && columns >= 0);
    FOR_VECTORS(columns, column_moment_vector, means, squares, values, pitch, rows);
}

/* The same for one row of adjacent values. */
static void row_moments(double *mean, double *squares, const char *values, int64_t count) {
    assert(count > 0);
    real centre = sum_row(values, count) / count;
    vec sum, square_sums;
    sum_deviations(&sum, &square_sums, splat(centre), values, VECTOR_BYTES, count / LANES, LANES);
    if (count % LANES) {
        vec last = load_first(values + count / LANES * VECTOR_BYTES, count % LANES) - centre;
        last = keep_bits((1u << count % LANES) - 1, last);
        sum += last;
        square_sums = fmadd(last, last, square_sums);
    }
    double total = sum_lanes(sum), correction = total / count;
    *mean = centre + correction;
    *squares = sum_lanes(square_sums) - correction * total;
}
