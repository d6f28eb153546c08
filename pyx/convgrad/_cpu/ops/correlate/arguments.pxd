from libc.float cimport DBL_EPSILON
from libc.stdint cimport int64_t

from convgrad._core.problem cimport MAX_RANK
from convgrad._cpu.kernels.simd cimport MARK_BITS, NUMBER_FLOAT32, NumberFormat, Simd
from convgrad._cpu.runtime.integers cimport round_up
from convgrad._cpu.runtime.team cimport Team


cdef enum:
    MIN_CELLS_PER_WEIGHT = 4  # a tile may always be this large, or a long filter's tiles would be nearly all overlap

# An array of any type that ndimage takes. The problem has its shape.
cdef struct Numbers:
    char* data
    NumberFormat format
    int64_t step[MAX_RANK]  # in bytes

# result[i] = the sum over taps t of weights[t] * source[i + t - before], where i and t have every axis.
cdef struct CorrelateProblem:
    int rank  # at least 1
    int64_t shape[MAX_RANK]  # of both arrays, which are not empty and do not overlap
    int64_t kernel[MAX_RANK]  # the shape of the weights
    int64_t before[MAX_RANK]  # cells of padding before the source
    Numbers source
    Numbers result
    const double* weights  # in C order
    double weight_error  # the relative error with which a weight may have been rounded; 0 if they are exact
    int mode  # a padding mode of convgrad.h
    double cval  # the value of the padding in CONVGRAD_PAD_ZEROS

# The plan of a call. A task is one tile: a float64 copy of all that some results read, padding included. Its rows run
# along the last axis of `order`. For 2 x 4 results and 3 x 3 weights, with 4 lanes:
#
#     tile    . . . . . .       sums    r r r r       extent = (2, 4)
#             . r r r r .               r r r r       tile_extent = (4, 6)
#             . r r r r .
#             . . . . . .
#
# A row of sums is whole vectors. The arrays by axis are indexed as the problem's are.
cdef struct Correlation:
    const CorrelateProblem* problem
    const Simd* simd  # for float64
    int order[MAX_RANK]  # the axes, outermost first; a "level" is an index into this
    int levels  # how many those are: all, or all but that of interleaved colours
    int64_t colours  # the cells at each position along a row: 1, unless colours are interleaved
    int64_t extent[MAX_RANK]  # results in a tile
    int64_t tile_extent[MAX_RANK]  # positions in a tile
    int64_t tile_step[MAX_RANK]  # in bytes
    int64_t sums_step[MAX_RANK]  # in bytes
    int64_t tiles
    int64_t cells  # doubles in a tile
    int64_t vectors  # of sums in a tile
    int64_t taps  # those whose counted_weight is not 0
    double weight_sum  # of their magnitudes
    bint is_signed  # a product may be negative
    bint uses_fourier  # the tiles go to the convolution's Fourier method
    Team fourier_team  # a team of one, on which that method's scratch for a tile has been reserved

    # Byte offsets in the team's kept scratch.
    int64_t places_at  # TapSums' `places`
    int64_t offsets_at  # its `offsets`
    int64_t weights_at  # its `weights`
    int64_t filter_at  # all the weights, zeros too, for the Fourier method

    # Byte offsets in a thread's scratch, which starts with the tile.
    int64_t sums_at
    int64_t magnitudes_at  # the sums of the products' magnitudes, for one batch of vectors
    int64_t fourier_at


cdef inline int64_t padded_cells(const Correlation* args) noexcept nogil:
    # A tile is followed by zeros up to this many doubles, for the SIMD kernels that take only whole vectors.
    return round_up(args.cells, MARK_BITS)


cdef inline int row_axis(const Correlation* args) noexcept nogil:
    return args.order[args.levels - 1]


cdef inline bint is_integer(const Numbers* numbers) noexcept nogil:
    return numbers.format.type < NUMBER_FLOAT32


cdef inline double counted_weight(double weight) noexcept nogil:
    # SciPy skips a weight that is no larger than float64's epsilon, or is NaN.
    return weight if abs(weight) > DBL_EPSILON else 0
