/* Simd that look at a Fourier tile before and after its transforms. Every count is a multiple of 64, and bit i % 64
 * of marks[i / 64] belongs to values[i]. */

/* The nearest whole number, whatever the rounding mode. Inf and NaN stay as they are. */
INLINE vec nearest_whole(vec value) {
    const real first_without_fraction = REAL_BYTES == 4 ? 0x1p23 : 0x1p52;
    vec size = magnitude(value), whole = (size + first_without_fraction) - first_without_fraction;
    whole = choose(size - whole > (real)0.5, whole + 1, choose(whole - size > (real)0.5, whole - 1, whole));
    whole = (vec)((flags)magnitude(whole) | ((flags)value & (flags)splat(-0.0)));
    return choose(size < first_without_fraction, whole, value);
}

INLINE uint32_t bits_of(flags which) { return positive_bits((vec)(which & (flags)splat(1))); }

static ValueSummary summarize(const char *values, int64_t count) {
    double magnitudes = 0;
    int64_t nonzeros = 0;
    flags negative = {0}, fraction = {0};
    for (int64_t word = 0; word < count / 64; word++) {
        vec sum = {0};
        flags nonzero = {0}; /* minus their number, as a true comparison is -1 */
        UNROLLED for (int at = 0; at < 64; at += LANES, values += VECTOR_BYTES) {
            vec value = load(values);
            sum += magnitude(value);
            nonzero += (flags)(value != 0);
            negative |= (flags)(value < 0);
            fraction |= (flags)(magnitude(value - nearest_whole(value)) > 0);
        }
        magnitudes += sum_lanes(sum);
        for (int lane = 0; lane < LANES; lane++)
            nonzeros -= nonzero[lane];
    }
    return (ValueSummary){magnitudes, nonzeros, bits_of(negative) != 0, bits_of(fraction) != 0};
}

/* Marks the values that are below 0. */
static void mark_negative(uint64_t *marks, const char *values, int64_t count) {
    for (int64_t word = 0; word < count / 64; word++) {
        uint64_t negative = 0;
        UNROLLED for (int at = 0; at < 64; at += LANES, values += VECTOR_BYTES) negative |=
            (uint64_t)positive_bits(-load(values)) << at;
        marks[word] = negative;
    }
}

/* Makes the values that are not marked 0. */
static void keep_marked(char *values, const uint64_t *marks, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES, values += VECTOR_BYTES)
        store(values, keep_bits(marks[at / 64] >> at % 64 & ((1u << LANES) - 1), load(values)));
}

/* values = the whole numbers nearest to values * factor */
static void round_to_whole(char *values, int64_t count, double factor) {
    for (char *end = values + count * REAL_BYTES; values < end; values += VECTOR_BYTES)
        store(values, nearest_whole(load(values) * (real)factor) + 0); /* adding 0 turns -0 into 0 */
}

/* The sum of the squares of values[i] * factor. */
static double energy(const char *values, int64_t count, double factor) {
    vec sums[4] = {{0}};
    for (const char *end = values + count * REAL_BYTES; values < end; values += 4 * VECTOR_BYTES) {
        UNROLLED for (int i = 0; i < 4; i++) {
            vec value = load(values + i * VECTOR_BYTES) * (real)factor;
            sums[i] = fused(value, value, sums[i]);
        }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* The sum of the squares of x[i] * dy[i], with each operand times its factor. */
static double product_energy(const char *x, const char *dy, int64_t count, const double factors[2]) {
    const real x_factor = factors[0], dy_factor = factors[1];
    vec sums[4] = {{0}};
    for (int64_t at = 0; at < count * REAL_BYTES; at += 4 * VECTOR_BYTES) {
        UNROLLED for (int i = 0; i < 4; i++) {
            vec product = (load(x + at + i * VECTOR_BYTES) * x_factor) * (load(dy + at + i * VECTOR_BYTES) * dy_factor);
            sums[i] = fused(product, product, sums[i]);
        }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}
