from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.strided cimport Strided


cdef enum:
    MAX_SUMMED_WEIGHTS = 4096

# The variants: what the lanes of a vector hold.
cdef enum:
    BY_CHANNELS
    BY_ROWS

cdef struct Depthwise:
    bint reads_in_place, reads_x_in_place, writes_in_place
    Strided phases, filter
    int64_t phase_bytes
    int64_t weights_at, x_at, phases_at

# One tap of one axis: its offsets in the source and in the weights, and the outputs, from `first` to
# `end`, for which it reads inside the source.
cdef struct Reach:
    int64_t source, weight, first, end


cdef inline Depthwise* depthwise_of(const Plan* plan) noexcept nogil:
    return <Depthwise*>plan.state


cdef inline bint by_rows(const Plan* plan) noexcept nogil:
    return plan.variant == BY_ROWS


cdef inline bint has_short_sums(const Plan* plan) noexcept nogil:
    # The stencil sums an entry of y or dx in one run.
    return <double>plan.job.geometry.out_channels * plan.taps <= MAX_SUMMED_WEIGHTS
