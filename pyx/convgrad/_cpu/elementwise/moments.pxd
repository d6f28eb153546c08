# Means and variances, merged in float64 from those of parts, for values anywhere in the range of their type.
from libc.math cimport INFINITY, fabs, hypot, isfinite, sqrt
from libc.stdint cimport int64_t

from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.strided cimport get_real


# Limits within which squares, and sums of many of them, neither overflow nor underflow.
cdef extern from *:
    """
    #define MOMENTS_MIN_DISTANCE 1e-140
    #define MOMENTS_MAX_DISTANCE 1e140
    #define MOMENTS_MIN_SQUARES 1e-280
    #define MOMENTS_MAX_SQUARES 1e280
    #define MOMENTS_MIN_FLOAT32_SQUARES 1e-28
    #define MOMENTS_TINY_EPS 1e-20
    """
    const double MIN_DISTANCE "MOMENTS_MIN_DISTANCE"  # between two means, to be squared in float64
    const double MAX_DISTANCE "MOMENTS_MAX_DISTANCE"
    const double MIN_SQUARES "MOMENTS_MIN_SQUARES"  # their squares
    const double MAX_SQUARES "MOMENTS_MAX_SQUARES"
    const double MIN_FLOAT32_SQUARES "MOMENTS_MIN_FLOAT32_SQUARES"  # for a sum that was taken in float32
    const double TINY_EPS "MOMENTS_TINY_EPS"  # any larger eps hides what an underflow loses

# The statistics of some of a channel's values. Their squared deviations from the mean add up to
# squares + outlying_root^2.
cdef struct Moments:
    double count  # of the values
    double mean
    double squares
    double outlying_root  # the root of what would overflow or underflow as a square; 0 for ordinary data

# Some of a channel's values, as reals.
cdef struct Samples:
    const char* first
    int64_t step  # in bytes
    int64_t count


cdef inline void merge_moments(Moments* total, double count, double mean, double squares) noexcept nogil:
    # The pairwise update of Chan, Golub and LeVeque. It adds squared deviations, where a sum of squares would cancel.
    cdef double shift = mean - total.mean
    cdef double share = count / (total.count + count)
    if MIN_DISTANCE < fabs(shift) < MAX_DISTANCE or shift == 0:
        total.squares += squares + shift * shift * total.count * share
    else:
        total.squares += squares
        total.outlying_root = hypot(total.outlying_root, shift * sqrt(total.count * share))
    total.mean += shift * share
    total.count += count


cdef inline double sample_at(const Simd* simd, const Samples* samples, int64_t index) noexcept nogil:
    return get_real(simd, samples.first + index * samples.step, 0)


cdef inline bint merge_rescaled(const Simd* simd, Moments* total, const Samples* samples) noexcept nogil:
    # Measures extreme values again, in float64. Returns False, and does nothing, if one is not finite.
    # Each is taken as its distance from the first, over twice their largest magnitude, which lies within 1 of 0. They
    # are halved before they are subtracted, and the mean is restored in two halves, so that nothing overflows.
    cdef double first = sample_at(simd, samples, 0)
    cdef double peak = 0, scaled_mean = 0, scaled_squares = 0
    cdef double value
    cdef int64_t index
    for index in range(samples.count):
        value = sample_at(simd, samples, index)
        if not isfinite(value):
            return False
        peak = max(peak, fabs(value))
    if peak:
        for index in range(samples.count):
            scaled_mean += (sample_at(simd, samples, index) / 2 - first / 2) / peak
        scaled_mean /= samples.count
        for index in range(samples.count):
            value = (sample_at(simd, samples, index) / 2 - first / 2) / peak - scaled_mean
            scaled_squares += value * value
    merge_moments(total, samples.count, first + scaled_mean * peak + scaled_mean * peak, 0)
    total.outlying_root = hypot(total.outlying_root, 2 * sqrt(scaled_squares) * peak)
    return True


cdef inline void merge_measured(const Simd* simd, Moments* total, Samples samples, double mean, double squares,
                                double eps) noexcept nogil:
    # Merges the mean and the squared deviations that a SIMD kernel has found for the samples, in reals. If those may
    # have overflowed, or underflowed with no eps to hide it, the samples are measured again.
    cdef bint is_float32 = simd.real_bytes == sizeof(float)
    cdef bint is_too_large = not fabs(squares) < (INFINITY if is_float32 else MAX_SQUARES)
    cdef bint is_too_small = eps < TINY_EPS and squares < (MIN_FLOAT32_SQUARES if is_float32 else MIN_SQUARES)
    if (is_too_large or is_too_small) and merge_rescaled(simd, total, &samples):
        return
    merge_moments(total, samples.count, mean, squares)


cdef inline void merge_splits(Moments* moments, int64_t splits, int64_t channels, int64_t first,
                              int64_t end) noexcept nogil:
    # `moments` is [split][channel]. Those of a range of channels are merged in order, into the first split's.
    cdef const Moments* part
    cdef int64_t split, channel
    for split in range(1, splits):
        for channel in range(first, end):
            part = &moments[split * channels + channel]
            if part.count:
                merge_moments(&moments[channel], part.count, part.mean, part.squares)
            if part.outlying_root:
                moments[channel].outlying_root = hypot(moments[channel].outlying_root, part.outlying_root)


cdef inline double variance_of(const Moments* moments, double divisor) noexcept nogil:
    # Rounding can leave `squares` just below 0. A NaN has to stay one, which it might not through max().
    cdef double squares = 0 if moments.squares < 0 else moments.squares
    return squares / divisor + moments.outlying_root / divisor * moments.outlying_root


cdef inline double inverse_deviation(const Moments* moments, double eps) noexcept nogil:
    # 1 / sqrt(variance + eps). Where both are 0, all values equal the mean, and a factor of 0 keeps them finite.
    cdef double deviation = sqrt((0 if moments.squares < 0 else moments.squares) / moments.count + eps)
    if moments.outlying_root:
        deviation = hypot(deviation, moments.outlying_root / sqrt(moments.count))
    return 1 / deviation if deviation else 0
