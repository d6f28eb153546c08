/* Kernels that examine a Fourier tile before its transforms, and clean up its results after them.
 * They take whole vectors only, which a count that is a multiple of MARK_BITS ensures on every processor. */

/* The nearest whole number, whatever the rounding mode. Inf and NaN stay as they are. Adding and subtracting the first
 * power of 2 that has no bits of fraction rounds in the current mode, and the next line corrects a directed one. */
INLINE vec nearest_whole(vec value) {
    const real first_without_fraction = REAL_BYTES == 4 ? 0x1p23 : 0x1p52;
    vec size = magnitude(value), whole = (size + first_without_fraction) - first_without_fraction;
    whole = blend(size - whole > (real)0.5, whole + 1, blend(whole - size > (real)0.5, whole - 1, whole));
    whole = (vec)((lane_ints)magnitude(whole) | ((lane_ints)value & (lane_ints)splat(-0.0)));
    return blend(size < first_without_fraction, whole, value);
}

/* Bit i is whether lane i of a comparison's mask is set. */
INLINE uint32_t bits_of(lane_ints which) { return positive_bits((vec)(which & (lane_ints)splat(1))); }

static ValueSummary summarize(const char *values, int64_t count) {
    assert(count % MARK_BITS == 0);
    double magnitudes = 0;
    int64_t nonzeros = 0;
    lane_ints negative = {0}, fraction = {0};
    for (int64_t word = 0; word < count / MARK_BITS; word++) {
        vec sum = {0};
        lane_ints nonzero = {0}; /* minus their number, as a true comparison is -1 */
        UNROLLED for (int at = 0; at < MARK_BITS; at += LANES, values += VECTOR_BYTES) {
            vec value = load(values);
            sum += magnitude(value);
            nonzero += (lane_ints)(value != 0);
            negative |= (lane_ints)(value < 0);
            fraction |= (lane_ints)(magnitude(value - nearest_whole(value)) > 0);
        }
        magnitudes += sum_lanes(sum);
        for (int lane = 0; lane < LANES; lane++)
            nonzeros -= nonzero[lane];
    }
    return (ValueSummary){magnitudes, nonzeros, bits_of(negative) != 0, bits_of(fraction) != 0};
}

/* Marks the values that are below 0. */
static void mark_negative(uint64_t *marks, const char *values, int64_t count) {
    assert(count % MARK_BITS == 0);
    for (int64_t word = 0; word < count / MARK_BITS; word++) {
        uint64_t negative = 0;
        UNROLLED for (int at = 0; at < MARK_BITS; at += LANES, values += VECTOR_BYTES) {
            negative |= (uint64_t)positive_bits(-load(values)) << at;
        }
        marks[word] = negative;
    }
}

/* Makes the values that are not marked 0. */
static void keep_marked(char *values, const uint64_t *marks, int64_t count) {
    assert(count % LANES == 0);
    for (int64_t at = 0; at < count; at += LANES, values += VECTOR_BYTES)
        store(values, keep_bits(marks[at / MARK_BITS] >> at % MARK_BITS & ((1u << LANES) - 1), load(values)));
}

/* values = the whole numbers nearest to values * factor */
static void round_to_whole(char *values, int64_t count, double factor) {
    assert(count % LANES == 0);
    for (char *end = values + count * REAL_BYTES; values < end; values += VECTOR_BYTES)
        store(values, nearest_whole(load(values) * (real)factor) + 0); /* adding 0 turns -0 into 0 */
}

/* The sum of the squares of values[i] * factor. */
static double energy(const char *values, int64_t count, double factor) {
    assert(count % (ACCUMULATORS * LANES) == 0);
    vec sums[ACCUMULATORS] = {{0}};
    for (const char *end = values + count * REAL_BYTES; values < end; values += ACCUMULATORS * VECTOR_BYTES) {
        UNROLLED for (int i = 0; i < ACCUMULATORS; i++) {
            vec value = load(values + i * VECTOR_BYTES) * (real)factor;
            sums[i] = fmadd(value, value, sums[i]);
        }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* The sum of the squares of x[i] * dy[i], with each operand times its factor. */
static double product_energy(const char *x, const char *dy, int64_t count, const double factors[2]) {
    assert(count % (ACCUMULATORS * LANES) == 0);
    const real x_factor = factors[0], dy_factor = factors[1];
    vec sums[ACCUMULATORS] = {{0}};
    for (int64_t at = 0; at < count * REAL_BYTES; at += ACCUMULATORS * VECTOR_BYTES) {
        UNROLLED for (int i = 0; i < ACCUMULATORS; i++) {
            vec product = (load(x + at + i * VECTOR_BYTES) * x_factor) * (load(dy + at + i * VECTOR_BYTES) * dy_factor);
            sums[i] = fmadd(product, product, sums[i]);
        }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}
