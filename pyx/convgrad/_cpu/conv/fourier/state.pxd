from libc.stdint cimport int64_t, uint64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport Simd


cdef enum:
    # The documented bound on an entry's error, over that of a transform: both as shares of the peak of the cells times
    # the sum of the weights' magnitudes. The worst error found is 1.1e-6 in float32, and 4e-15 in float64.
    BOUND_OVER_NOISE = 64
    MARK_SETS = 7

# A block is two tiles that follow each other along `pair_axis`. The filter is real, so they are transformed together,
# as the real and the imaginary part of [depth][height][width] points. A signal is cut into rows of that shape.
#
# A filter too large for any tile is cut into `parts` along its outermost axis, and each is a filter of its own.
cdef struct Fourier:
    const Simd* simd  # of the transforms: the plan's, or float64's for float32 sums that have to be more exact
    int64_t points[3]
    int64_t outputs[3]  # of a tile
    int64_t tiles[4]  # over the batch, and then each spatial axis
    int pair_axis
    bint is_signal
    int part_axis
    int64_t parts
    int64_t kernel[3]  # of the longest part
    bint is_cramped  # while planning: some tiles did not fit the memory
    int64_t pitch, half_bytes  # of the transforms: from row to row, and from the real to the imaginary part
    int64_t spectra  # of the filter: one for each part of each pair of channels
    int64_t spectrum_bytes
    double transform_cycles  # of a pair of tiles, there and back
    # Offsets into shared scratch.
    int64_t roots_at[3]
    int64_t twists_at, spectra_at, facts_at, nonzero_taps_at
    # Offsets into a thread's scratch. The transforms work at the plan's `pack_at`.
    int64_t cells_at  # a pair of tiles in the plan's reals. It lies there too, in the second half if that is wider.
    int64_t x_cells_at  # for dw, where the first pair holds dy
    int64_t work_at, marks_at, tables_at, spectrum_at, sums_at, notes_at

# On the blocks of dw since the last fresh one.
cdef struct Notes:
    bint all_are_whole  # of those that were transformed
    bint needs_care, needs_plain_sum  # the rest are taken to, since one has


cdef inline Fourier* fourier_of(const Plan* plan) noexcept nogil:
    return <Fourier*>plan.state


cdef inline bint is_widened(const Plan* plan) noexcept nogil:
    return fourier_of(plan).simd != plan.simd


cdef inline double error_bound(const Simd* simd) noexcept nogil:
    return 1e-4 if simd.real_bytes == 4 else 1e-12


cdef inline double transform_noise(const Plan* plan) noexcept nogil:
    return error_bound(fourier_of(plan).simd) / BOUND_OVER_NOISE


cdef inline double largest_rounded(const Plan* plan) noexcept nogil:
    # The scale of whole results at which the noise reaches a quarter. Below it, rounding them is safe.
    return 0.25 / transform_noise(plan)


cdef inline int64_t point_count(const Fourier* fourier) noexcept nogil:
    return fourier.points[0] * fourier.points[1] * fourier.points[2]


cdef inline int64_t cell_count(const Plan* plan) noexcept nogil:
    # Of both tiles, with the gaps between their rows: a multiple of 64.
    return 2 * fourier_of(plan).half_bytes // fourier_of(plan).simd.real_bytes


cdef inline int64_t word_count(const Plan* plan) noexcept nogil:
    # Of a set of marks. A spare word follows it.
    return cell_count(plan) // 64


cdef inline uint64_t* marks_in(const Plan* plan, char* local, int index) noexcept nogil:
    return <uint64_t*>(local + fourier_of(plan).marks_at) + index * (word_count(plan) + 1)


cdef inline int64_t twist_bytes(const Plan* plan) noexcept nogil:
    # For the rows that fill a vector.
    cdef const Simd* simd = fourier_of(plan).simd
    return 2 * (simd.lanes * simd.lanes + fourier_of(plan).points[2]) * simd.real_bytes
