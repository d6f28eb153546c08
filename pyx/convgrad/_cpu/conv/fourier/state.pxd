from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan


# A block is two tiles that follow each other along `pair_axis`. The filter is real, so they are transformed together,
# as the real and the imaginary part of [depth][height][width] points. A signal is cut into rows of that shape.
cdef struct Fourier:
    int64_t points[3]
    int64_t outputs[3]  # of a tile
    int64_t tiles[4]  # over the batch, and then each spatial axis
    int pair_axis
    bint is_signal
    int64_t pitch, half_bytes  # from row to row, and from the real to the imaginary part
    int64_t spectrum_bytes
    int64_t roots_at[3]  # these four are in shared scratch
    int64_t twists_at, spectra_at, exponents_at
    int64_t work_at, marks_at, wanted_at, spectrum_at, sums_at


cdef inline Fourier* fourier_of(const Plan* plan) noexcept nogil:
    return <Fourier*>plan.state


cdef inline int64_t point_count(const Fourier* fourier) noexcept nogil:
    return fourier.points[0] * fourier.points[1] * fourier.points[2]


cdef inline int64_t cell_count(const Plan* plan) noexcept nogil:
    # Of both tiles, with the gaps between their rows: a multiple of 64.
    return 2 * fourier_of(plan).half_bytes // plan.leaves.real_bytes


cdef inline int64_t twist_bytes(const Plan* plan) noexcept nogil:
    # For the rows that fill a vector.
    cdef int64_t lanes = plan.leaves.lanes
    return 2 * (lanes * lanes + fourier_of(plan).points[2]) * plan.leaves.real_bytes
