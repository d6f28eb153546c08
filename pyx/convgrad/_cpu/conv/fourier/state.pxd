# The Fourier method's part of a plan.
#
# It filters by overlap-save. A tile of n cells gives n - taps + 1 results, each in the place of its window's first
# cell. The rest wrap round and are thrown away, so tiles overlap by taps - 1. The filter is real, so two tiles go
# through one complex transform, as its real and its imaginary part, and come out apart again. That pair is a block.
# With 8 points and 3 taps:
#
#     source       0  1  2  3  4  5  6  7  8  9 10 11 12 13
#     real        [0  1  2  3  4  5  6  7]                      ->  results 0 to 5, and 2 to throw away
#     imaginary                     [6  7  8  9 10 11 12 13]    ->  results 6 to 11, and 2 to throw away
#
# In memory a pair is [real, imaginary][depth][height][width], with `pitch` from row to row. A signal, which has only
# one long axis, is wrapped into rows so that it fills the lanes too; see tiles.pyx.
#
# A filter too large for any tile is divided into parts along its outermost axis, and each is a filter of its own.
#
# "Noise" is a transform's rounding error. It is spread over all results, in proportion to the tiles' peak: their
# largest magnitude.
from libc.stdint cimport int64_t, uint64_t

from convgrad._cpu.conv.fourier.marks cimport WORD_BITS
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport Simd


cdef enum:
    # The documented bound on an entry's error, over the noise: both as shares of the peak of the cells times the sum of
    # the weights' magnitudes. The worst noise measured is 1.1e-6 in float32, and 4e-15 in float64.
    BOUND_OVER_NOISE = 64
    MARK_SETS = 7  # in a thread's scratch; levels.pyx lists them
    TILE_AXES = 4  # the batch, and the three spatial axes

cdef struct Fourier:
    const Simd* simd  # for the transforms: the plan's, or float64's where float32 would have too much noise

    # The tiles.
    int64_t points[3]  # of the transform along each axis; for a signal, 1, its rows and their length
    int64_t outputs[3]  # the results that a tile gives along each axis
    int64_t tiles[TILE_AXES]  # how many there are along each
    int pair_axis  # BATCH, DEPTH, HEIGHT or WIDTH: along which a block's two tiles follow each other
    bint is_signal
    int64_t pitch  # in bytes, from one row of a transform to the next
    int64_t imaginary_offset  # in bytes, from its real part to its imaginary part
    double transform_cycles  # for a pair of tiles, there and back

    # The filter.
    int part_axis  # 0 to 2, along which it is divided
    int64_t parts  # usually 1
    int64_t kernel[3]  # the taps of the longest part
    int64_t spectra  # for y and dx: one for each part of each pair of channels
    int64_t spectrum_bytes  # of each
    bint ran_out_of_memory  # while searching: faster tiles were passed over, because they did not fit

    # Offsets into shared scratch.
    int64_t roots_at[3]  # the roots of unity for each axis
    int64_t twiddles_at  # for a signal, the factors between its two transforms
    int64_t spectra_at
    int64_t summaries_at  # a FilterSummary for each spectrum
    int64_t nonzero_taps_at  # a set of marks for each

    # Offsets into local scratch. The transforms work at the plan's `pack_at`.
    int64_t cells_at  # a pair of tiles in the plan's reals: at `pack_at` too, or in its second half if that is wider
    int64_t work_at  # one line of complex vectors, for the SIMD kernels
    int64_t marks_at  # MARK_SETS sets
    int64_t tables_at  # the TapTables of plain_sums.pyx
    # These are for dw, where `cells_at` holds dy.
    int64_t x_cells_at  # a pair of tiles of x
    int64_t spectrum_at  # the spectrum of dy
    int64_t sums_at  # the sum of the blocks' cross-spectra
    int64_t history_at  # a DwHistory

# What a task of dw has met in its blocks, since its sums were last flushed.
cdef struct DwHistory:
    bint all_are_whole  # the blocks that were transformed held only whole numbers, so their sums may be rounded
    bint needs_clearing  # a block was out of balance, so the rest are not tried as they are
    bint needs_plain_sum  # a block stayed so after clearing, and the rest are not worth trying


cdef inline Fourier* fourier_of(const Plan* plan) noexcept nogil:
    return <Fourier*>plan.state


cdef inline bint is_widened(const Plan* plan) noexcept nogil:
    # Whether float32 tiles are transformed in float64.
    return fourier_of(plan).simd != plan.simd


cdef inline bint is_float32(const Simd* simd) noexcept nogil:
    return simd.real_bytes == sizeof(float)


cdef inline double error_bound(const Simd* simd) noexcept nogil:
    # From "Errors stay in their window" in docs/accuracy.md.
    return 1e-4 if is_float32(simd) else 1e-12


cdef inline double transform_noise(const Plan* plan) noexcept nogil:
    # As a share of the peak of the cells times the sum of the weights' magnitudes.
    return error_bound(fourier_of(plan).simd) / BOUND_OVER_NOISE


cdef inline double rounding_limit(const Plan* plan) noexcept nogil:
    # The value of that product at which the noise reaches a quarter. Below it, rounding makes whole results exact.
    return 0.25 / transform_noise(plan)


cdef inline int64_t point_count(const Fourier* fourier) noexcept nogil:
    return fourier.points[0] * fourier.points[1] * fourier.points[2]


cdef inline int64_t cell_count(const Plan* plan) noexcept nogil:
    # Of both tiles, with the gaps between their rows. It is a multiple of WORD_BITS.
    return 2 * fourier_of(plan).imaginary_offset // fourier_of(plan).simd.real_bytes


cdef inline int64_t word_count(const Plan* plan) noexcept nogil:
    # Of a set of marks, without its spare word.
    return cell_count(plan) // WORD_BITS


cdef inline uint64_t* mark_set(const Plan* plan, char* local, int index) noexcept nogil:
    return <uint64_t*>(local + fourier_of(plan).marks_at) + index * (word_count(plan) + 1)


cdef inline int64_t twiddle_bytes(const Plan* plan) noexcept nogil:
    # For as many rows of a signal as a vector has lanes; fill_twiddle_tables has the layout.
    cdef const Simd* simd = fourier_of(plan).simd
    return 2 * (simd.lanes * simd.lanes + fourier_of(plan).points[2]) * simd.real_bytes
