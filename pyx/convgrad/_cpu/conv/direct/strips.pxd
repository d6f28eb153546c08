from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.pack cimport Phase
from convgrad._cpu.tensor.strided cimport Box


# The outputs of a phase, from its `at`-th on, that meet the source with the same taps.
cdef struct Strip:
    Phase part  # with just those taps, and the count of those outputs
    int64_t at[3]

cdef double choose_strips(const Plan* plan, int* cut_axes) noexcept nogil
cdef void first_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil
cdef bint next_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil
