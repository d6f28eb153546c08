/* Reductions over packed reals. Callers keep each one to a few hundred terms per lane. */

typedef double wide __attribute__((vector_size(LANES * 8), aligned(8), may_alias));

/* Adds the upper half to the lower, until one lane is left. */
INLINE double sum_lanes(vec value) {
    typedef double pair __attribute__((vector_size(16)));
    wide all = __builtin_convertvector(value, wide);
    pair part[LANES / 2];
    memcpy(part, &all, sizeof all);
    UNROLLED for (int half = LANES / 4; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) part[i] += part[i + half];
    }
    return part[0][0] + part[0][1];
}

INLINE void add_lanes(double *totals, vec value, int64_t count) {
    if (is_whole(count))
        *(wide *)totals += __builtin_convertvector(value, wide);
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

/* The sums of (v - centre) and of its square, over `rows` vectors that lie `pitch` apart. */
INLINE void deviations(vec *sum, vec *squares, vec centre, const char *values, int64_t pitch, int64_t rows,
                       int64_t count) {
    vec sums[4] = {{0}}, squared[4] = {{0}};
    int64_t r = 0;
    for (; r + 4 <= rows; r += 4) {
        UNROLLED for (int i = 0; i < 4; i++) {
            vec deviation = load_some(values + (r + i) * pitch, count) - centre;
            sums[i] += deviation;
            squared[i] = fused(deviation, deviation, squared[i]);
        }
    }
    for (; r < rows; r++) {
        vec deviation = load_some(values + r * pitch, count) - centre;
        sums[0] += deviation;
        squared[0] = fused(deviation, deviation, squared[0]);
    }
    *sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    *squares = (squared[0] + squared[1]) + (squared[2] + squared[3]);
}

INLINE vec plain_sum(const char *values, int64_t pitch, int64_t rows, int64_t count) {
    vec sum, unused;
    deviations(&sum, &unused, (vec){0}, values, pitch, rows, count);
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

/* Deviations are taken from a rough mean, and their sum corrects it: nothing large cancels. That sum is
 * divided by the count, not multiplied by a reciprocal, so that equal values have no variance at all. */
INLINE void column_moment_vector(double *means, double *squares, const char *values, int64_t pitch, int64_t rows,
                                 int64_t at, int64_t count) {
    vec sum, squared, centre = plain_sum(values + at * REAL_BYTES, pitch, rows, count) * (real)(1.0 / rows);
    deviations(&sum, &squared, centre, values + at * REAL_BYTES, pitch, rows, count);
    const vec drift = sum / (real)rows;
    for (int64_t lane = 0; lane < count; lane++) {
        means[at + lane] = (double)centre[lane] + drift[lane];
        squares[at + lane] = squared[lane] - (double)drift[lane] * sum[lane];
    }
}

/* Each column's mean, and its sum of squared deviations from that. */
static void column_moments(double *means, double *squares, const char *values, int64_t pitch, int64_t rows,
                           int64_t columns) {
    FOR_VECTORS(columns, column_moment_vector, means, squares, values, pitch, rows);
}

static void row_moments(double *mean, double *squares, const char *values, int64_t count) {
    real centre = sum_row(values, count) / count;
    vec sum, squared;
    deviations(&sum, &squared, splat(centre), values, VECTOR_BYTES, count / LANES, LANES);
    if (count % LANES) {
        vec last = load_first(values + count / LANES * VECTOR_BYTES, count % LANES) - centre;
        last = keep_bits((1u << count % LANES) - 1, last);
        sum += last;
        squared = fused(last, last, squared);
    }
    double total = sum_lanes(sum), drift = total / count;
    *mean = centre + drift;
    *squares = sum_lanes(squared) - drift * total;
}
