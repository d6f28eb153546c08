/* A peak is the largest magnitude among some values. Magnitudes are compared as integers, where NaN is above Inf. */

INLINE vec magnitude(vec value) { return (vec)((flags)value & ~(flags)splat(-0.0)); }

INLINE void raise_peaks(vec *peaks, const char *values, int64_t pitch, int64_t pixels, int64_t at, int64_t count) {
    values += at * REAL_BYTES;
    UNROLLED for (int pixel = 0; pixel < LANES; pixel++) {
        if (pixel < pixels)
            peaks[pixel] = larger_bits(peaks[pixel], magnitude(load_some(values, count)));
        prefetch(values, LANES * pitch);
        values += pitch;
        __asm__("" : "+r"(values)); /* one moving pointer, not a register for each pixel */
    }
}

INLINE void pixel_peak_vector(char *peaks, const char *values, int64_t pitch, int64_t channels, int64_t at,
                              int64_t pixels) {
    vec each[LANES];
    UNROLLED for (int pixel = 0; pixel < LANES; pixel++) each[pixel] = (vec){0};
    FOR_VECTORS(channels, raise_peaks, each, values + at * pitch, pitch, pixels);
    /* A transposition that keeps the larger half at each step, and so ends with one lane for each pixel. */
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) {
            each[i] = larger_bits(weave_low(each[i], each[i + half]), weave_high(each[i], each[i + half]));
        }
    }
    peaks += at * REAL_BYTES;
    store_some(peaks, larger_bits(each[0], load_some(peaks, pixels)), pixels, WRITE);
}

/* peaks[pixel] = the peak of itself and values[pixel * pitch][channel] */
static void pixel_peaks(char *peaks, const char *values, int64_t pitch, int64_t pixels, int64_t channels) {
    FOR_VECTORS(pixels, pixel_peak_vector, peaks, values, pitch, channels);
}

INLINE void plane_peak_vector(char *peaks, const char *values, int64_t plane_step, int64_t planes, int64_t at,
                              int64_t count) {
    vec peak = load_some(peaks + at * REAL_BYTES, count);
    for (int64_t plane = 0; plane < planes; plane++)
        peak = larger_bits(peak, magnitude(load_some(values + plane * plane_step + at * REAL_BYTES, count)));
    store_some(peaks + at * REAL_BYTES, peak, count, WRITE);
}

/* The same for channels that are planes. The Move's packed rows are the peaks, and its tensor is the first plane. */
static void plane_peaks(const Move *m, int64_t plane_step, int64_t planes) {
    for (int64_t row = 0; row < m->rows; row++)
        FOR_VECTORS(m->columns, plane_peak_vector, m->packed + row * m->pitch, m->tensor + row * m->row_step,
                    plane_step, planes);
}

INLINE void window_peak_vector(char *peaks, int64_t taps, int64_t tap_step, int64_t at, int64_t count) {
    peaks += at * REAL_BYTES;
    vec peak = load_some(peaks, count);
    for (int64_t tap = 1; tap < taps; tap++)
        peak = larger_bits(peak, load_some(peaks + tap * tap_step, count));
    store_some(peaks, peak, count, WRITE);
}

/* peaks[i] = the peak of peaks[i + tap * tap_step] over the taps */
static void window_peaks(char *peaks, int64_t taps, int64_t tap_step, int64_t count) {
    FOR_VECTORS(count, window_peak_vector, peaks, taps, tap_step);
}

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
