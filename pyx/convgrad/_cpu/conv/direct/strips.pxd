from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.pack cimport Phase
from convgrad._cpu.tensor.strided cimport Box


# A box of the outputs of a phase, which all meet the source with the same taps.
cdef struct Strip:
    Phase part  # with just those taps, and the count of those outputs
    int64_t start[3]  # among the phase's outputs

cdef bint can_do_without_padding(const Plan* plan) noexcept nogil
# In these, a source that is read `in_place` has no padding, and so needs strips wherever a window leaves it.
cdef double strips_share(const Plan* plan, bint in_place) noexcept nogil
cdef void plan_strips(Plan* plan, bint in_place) noexcept nogil
# If the plan has no strips, the first is the whole phase.
cdef void first_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil
cdef bint next_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil
