/* Selects the values of a Fourier tile by magnitude, so that large and small ones can be transformed separately.
 * simd.h gives the layout of marks. Magnitudes are compared as integers, as in peaks.h, so NaN is the largest. */

INLINE lane_ints is_below(vec value, real limit) { return (lane_ints)magnitude(value) < (lane_ints)splat(limit); }

/* Returns the largest magnitude that is below `limit`, and sets `exceeded` to whether any is not below it. */
static double peak_below(const char *values, int64_t count, double limit, int *exceeded) {
    assert(count % LANES == 0);
    vec below = {0}, all = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        vec value = magnitude(load(values + at * REAL_BYTES));
        all = larger_bits(all, value);
        below = larger_bits(below, (vec)(is_below(value, limit) & (lane_ints)value));
    }
    real peak = 0;
    *exceeded = 0;
    for (int lane = 0; lane < LANES; lane++) {
        peak = below[lane] > peak ? below[lane] : peak;
        *exceeded |= !is_below(all, limit)[lane];
    }
    return peak;
}

/* Marks the values whose magnitude is `threshold` or more, or NaN, and clears the marks of the rest. */
static void mark_at_least(uint64_t *marks, const char *values, int64_t count, double threshold) {
    assert(count % MARK_BITS == 0);
    for (int64_t word = 0; word < count / MARK_BITS; word++) {
        uint64_t below = 0;
        UNROLLED for (int at = 0; at < MARK_BITS; at += LANES, values += VECTOR_BYTES) {
            below |= (uint64_t)positive_bits((vec)(is_below(load(values), threshold) & (lane_ints)splat(1))) << at;
        }
        marks[word] = ~below;
    }
}

/* Multiplies by `factor` the values whose magnitude is below `limit`, and makes the others 0. */
static void scale_below(char *values, int64_t count, double limit, double factor) {
    assert(count % LANES == 0);
    for (char *end = values + count * REAL_BYTES; values < end; values += VECTOR_BYTES)
        store(values, (vec)(is_below(load(values), limit) & (lane_ints)load(values)) * (real)factor);
}

INLINE void add_marked_vector(char *sums, const char *values, const uint64_t *marks, int64_t first, real factor,
                              real second_factor, int64_t at, int64_t count) {
    int64_t word = (first + at) / MARK_BITS, shift = (first + at) % MARK_BITS;
    /* Two shifts, since C leaves a shift by all 64 bits undefined. */
    uint32_t bits = marks[word] >> shift | marks[word + 1] << 1 << (MARK_BITS - 1 - shift);
    vec product = load_some(values + (first + at) * REAL_BYTES, count) * factor * second_factor;
    store_some(sums + at * REAL_BYTES, keep_bits(bits & ((1u << LANES) - 1), product), count, ADD);
}

/* sums[i] += values[first + i] * factors[0] * factors[1], where that value is marked. There are two factors because
 * their product may lie outside the range of a real. It reads one word of marks past the last that it needs. */
static void add_marked(char *sums, const char *values, const uint64_t *marks, int64_t first, int64_t count,
                       const double factors[2]) {
    assert(first >= 0 && count >= 0);
    const real factor = factors[0], second_factor = factors[1];
    FOR_VECTORS(count, add_marked_vector, sums, values, marks, first, factor, second_factor);
}
