/* Finds the largest magnitude that each output of a Winograd tile reads, which bounds the tile's rounding error.
 *
 * A peak is the largest magnitude among some values. Magnitudes are compared as integers, which keeps their order and
 * puts NaN above Inf, so a peak also tells whether its values were finite. */

/* peaks[pixel] = max(peaks[pixel], |one vector of that pixel's channels|), lane by lane, for up to LANES pixels */
INLINE void raise_peaks(vec *peaks, const char *values, int64_t pitch, int64_t pixels, int64_t at, int64_t count) {
    values += at * REAL_BYTES;
    UNROLLED for (int pixel = 0; pixel < LANES; pixel++) {
        if (pixel < pixels)
            peaks[pixel] = larger_bits(peaks[pixel], magnitude(load_some(values, count)));
        prefetch(values, LANES * pitch);
        values += pitch;
        KEEP_MOVING(values);
    }
}

INLINE void pixel_peak_vector(char *peaks, const char *values, int64_t pitch, int64_t channels, int64_t at,
                              int64_t pixels) {
    vec by_pixel[LANES];
    UNROLLED for (int pixel = 0; pixel < LANES; pixel++) by_pixel[pixel] = (vec){0};
    FOR_VECTORS(channels, raise_peaks, by_pixel, values + at * pitch, pitch, pixels);
    /* A transposition that keeps the larger half at each step, and so ends with one lane for each pixel. */
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) {
            by_pixel[i] = larger_bits(interleave_low(by_pixel[i], by_pixel[i + half]),
                                      interleave_high(by_pixel[i], by_pixel[i + half]));
        }
    }
    peaks += at * REAL_BYTES;
    store_some(peaks, larger_bits(by_pixel[0], load_some(peaks, pixels)), pixels, WRITE);
}

/* Over channels that are adjacent: peaks[pixel] = the peak of itself and of every values[pixel * pitch][channel]. */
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

/* The same over channels that are planes, `plane_step` bytes apart. The Move's packed rows are the peaks, and its
 * tensor is the first plane, of adjacent reals. */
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

/* A sliding maximum in place: peaks[i] = the largest of the `taps` peaks that lie `tap_step` bytes apart from it on. */
static void window_peaks(char *peaks, int64_t taps, int64_t tap_step, int64_t count) {
    assert(taps > 0 && tap_step >= 0); /* a window must not reach peaks that are already replaced */
    FOR_VECTORS(count, window_peak_vector, peaks, taps, tap_step);
}
