/* Selects values by their magnitude. */

/* The next three take a multiple of 64 values. */

INLINE flags is_below(vec value, real limit) { return (flags)magnitude(value) < (flags)splat(limit); }

/* The peak of the values whose magnitude is below `limit`. Sets whether there are others. */
static double peak_below(const char *values, int64_t count, double limit, int *exceeded) {
    vec below = {0}, all = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        vec value = magnitude(load(values + at * REAL_BYTES));
        all = larger_bits(all, value);
        below = larger_bits(below, (vec)(is_below(value, limit) & (flags)value));
    }
    real peak = 0;
    *exceeded = 0;
    for (int lane = 0; lane < LANES; lane++) {
        peak = below[lane] > peak ? below[lane] : peak;
        *exceeded |= !is_below(all, limit)[lane];
    }
    return peak;
}

/* Bit i % 64 of marks[i / 64] = whether the magnitude of values[i] is `least` or more, or NaN. */
static void mark_from(uint64_t *marks, const char *values, int64_t count, double least) {
    for (int64_t word = 0; word < count / 64; word++) {
        uint64_t below = 0;
        UNROLLED for (int at = 0; at < 64; at += LANES, values += VECTOR_BYTES) below |=
            (uint64_t)positive_bits((vec)(is_below(load(values), least) & (flags)splat(1))) << at;
        marks[word] = ~below;
    }
}

/* Multiplies the values whose magnitude is below `limit`, and makes the others 0. */
static void scale_below(char *values, int64_t count, double limit, double factor) {
    for (char *end = values + count * REAL_BYTES; values < end; values += VECTOR_BYTES)
        store(values, (vec)(is_below(load(values), limit) & (flags)load(values)) * (real)factor);
}

INLINE void add_marked_vector(char *sums, const char *values, const uint64_t *marks, int64_t first, real factor,
                              real other, int64_t at, int64_t count) {
    int64_t word = (first + at) / 64, shift = (first + at) % 64;
    uint32_t bits = marks[word] >> shift | marks[word + 1] << 1 << (63 - shift);
    vec product = load_some(values + (first + at) * REAL_BYTES, count) * factor * other;
    store_some(sums + at * REAL_BYTES, keep_bits(bits & ((1u << LANES) - 1), product), count, ADD);
}

/* sums[i] += values[first + i] times both factors, where that is marked. Their product need not be a real. */
static void add_marked(char *sums, const char *values, const uint64_t *marks, int64_t first, int64_t count,
                       const double factors[2]) {
    const real factor = factors[0], other = factors[1];
    FOR_VECTORS(count, add_marked_vector, sums, values, marks, first, factor, other);
}
