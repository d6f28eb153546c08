from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.pack cimport Phase
from convgrad._cpu.tensor.strided cimport Box


# A box of the outputs of a phase, which all meet the source with the same taps.
cdef struct Strip:
    Phase part  # with just those taps, and the count of those outputs
    int64_t start[3]  # among the phase's outputs

cdef double choose_strips(const Plan* plan, int* strip_axes) noexcept nogil
cdef void plan_strips(Plan* plan) noexcept nogil
# If the plan has no strips, the first is the whole phase.
cdef void first_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil
cdef bint next_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil
