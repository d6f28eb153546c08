from libc.stdint cimport int64_t

from convgrad._core.problem cimport MAX_RANK
from convgrad._cpu.kernels.simd cimport NUMBER_FLOAT32, NumberFormat, Simd
from convgrad._cpu.runtime.team cimport Team


cdef struct Numbers:
    char* data
    NumberFormat format
    int64_t step[MAX_RANK]  # in bytes

# result[i] = the sum over taps t of weights[t] * source[i + t - before], where i and t have every axis.
cdef struct CorrelateProblem:
    int rank  # at least 1
    int64_t shape[MAX_RANK]  # of both arrays, which are not empty and do not overlap
    int64_t kernel[MAX_RANK]
    int64_t before[MAX_RANK]
    Numbers source, result
    const double* weights  # in C order
    double weight_error  # the share of itself by which a weight may have been rounded
    int mode  # a padding mode of convgrad.h, whose zeros are `cval`
    double cval

# A tile is a float64 copy, with its border, of all that some results read. Its rows run along the last of `order`.
# Their sums have rows of whole vectors.
cdef struct Correlation:
    const CorrelateProblem* problem
    const Simd* simd
    int order[MAX_RANK]  # the axes, outermost first
    int levels  # how many those are: all, or all but that of interleaved colours
    int64_t colours  # the cells at each place along a row
    int64_t extent[MAX_RANK]  # results in a tile
    int64_t tile_extent[MAX_RANK]
    int64_t tile_step[MAX_RANK]  # in bytes
    int64_t sums_step[MAX_RANK]
    int64_t tiles, cells, vectors  # how many tiles there are, and the cells and vectors of sums in each
    int64_t taps  # those whose weight counts
    double weight_sum  # of their magnitudes
    bint is_signed  # a product may be negative
    bint is_long  # the tiles go to the Fourier method
    Team planned  # with the scratch which that needs
    int64_t places_at, offsets_at, weights_at, filter_at  # in the call's scratch: tables for TapSums, and all weights
    int64_t sums_at, magnitudes_at, fourier_at  # in a thread's, which starts with the tile


cdef inline int row_axis(const Correlation* args) noexcept nogil:
    return args.order[args.levels - 1]


cdef inline bint is_integer(const Numbers* numbers) noexcept nogil:
    return numbers.format.type < NUMBER_FLOAT32


cdef inline double counted_weight(double weight) noexcept nogil:
    # SciPy skips a weight that is no larger than float64's epsilon, or is NaN.
    return weight if abs(weight) > 2.0 ** -52 else 0
