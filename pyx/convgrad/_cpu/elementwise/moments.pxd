# Means and variances, merged from those of parts.
from libc.math cimport INFINITY, fabs, hypot, isfinite, sqrt
from libc.stdint cimport int64_t

from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.strided cimport get_real


# A channel's statistics over some of its values. Their squared deviations add up to squares + outlying_root^2. The
# second holds what would overflow or underflow as a square, and is 0 for ordinary data.
cdef struct Moments:
    double count, mean, squares, outlying_root

# Some of a channel's values, as reals.
cdef struct Samples:
    const char* first
    int64_t step, count  # the step is in bytes


cdef inline void merge_moments(Moments* total, double count, double mean, double squares) noexcept nogil:
    # Chan's update: it adds squared deviations, where a sum of squares would cancel.
    cdef double shift = mean - total.mean
    cdef double share = count / (total.count + count)
    if 1e-140 < fabs(shift) < 1e140 or shift == 0:
        total.squares += squares + shift * shift * total.count * share
    else:
        total.squares += squares
        total.outlying_root = hypot(total.outlying_root, shift * sqrt(total.count * share))
    total.mean += shift * share
    total.count += count


cdef inline bint merge_rescaled(const Simd* simd, Moments* total, const Samples* samples) noexcept nogil:
    # Measures the values in float64, as shares of their peak. Returns False, and does nothing, if one is not finite.
    cdef double first = get_real(simd, samples.first, 0)
    cdef double peak = 0, drift = 0, squares = 0
    cdef double value
    cdef int64_t index
    for index in range(samples.count):
        value = get_real(simd, samples.first + index * samples.step, 0)
        if not isfinite(value):
            return False
        peak = max(peak, fabs(value))
    for index in range(samples.count if peak else 0):
        drift += (get_real(simd, samples.first + index * samples.step, 0) / 2 - first / 2) / peak
    drift /= samples.count
    for index in range(samples.count if peak else 0):
        value = (get_real(simd, samples.first + index * samples.step, 0) / 2 - first / 2) / peak - drift
        squares += value * value
    merge_moments(total, samples.count, first + drift * peak + drift * peak, 0)
    total.outlying_root = hypot(total.outlying_root, 2 * sqrt(squares) * peak)
    return True


cdef inline void merge_measured(const Simd* simd, Moments* total, Samples samples, double mean, double squares,
                                double eps) noexcept nogil:
    # Takes what a leaf has measured in reals, unless that may have overflowed, or underflowed with no eps to hide it.
    cdef bint is_single = simd.real_bytes == 4
    cdef bint is_too_large = not fabs(squares) < (INFINITY if is_single else 1e280)
    cdef bint is_too_small = eps < 1e-20 and squares < (1e-28 if is_single else 1e-280)
    if not ((is_too_large or is_too_small) and merge_rescaled(simd, total, &samples)):
        merge_moments(total, samples.count, mean, squares)


cdef inline void merge_splits(Moments* moments, int64_t splits, int64_t channels) noexcept nogil:
    # `moments` is [cut][channel]. The first cut ends up with the whole's.
    cdef const Moments* part
    cdef int64_t split, channel
    for split in range(1, splits):
        for channel in range(channels):
            part = &moments[split * channels + channel]
            if part.count:
                merge_moments(&moments[channel], part.count, part.mean, part.squares)
            if part.outlying_root:
                moments[channel].outlying_root = hypot(moments[channel].outlying_root, part.outlying_root)


cdef inline double variance_of(const Moments* moments, double divisor) noexcept nogil:
    cdef double squares = 0 if moments.squares < 0 else moments.squares
    return squares / divisor + moments.outlying_root / divisor * moments.outlying_root


cdef inline double inverse_deviation(const Moments* moments, double eps) noexcept nogil:
    # 1 / sqrt(variance + eps). Where both are 0, all values equal the mean, and a factor of 0 keeps them finite.
    cdef double deviation = sqrt((0 if moments.squares < 0 else moments.squares) / moments.count + eps)
    if moments.outlying_root:
        deviation = hypot(deviation, moments.outlying_root / sqrt(moments.count))
    return 1 / deviation if deviation else 0
