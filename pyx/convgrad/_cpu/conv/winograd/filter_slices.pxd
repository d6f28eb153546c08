from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    STAGED_CHANNELS = 16  # input channels of the filter that are brought into [in][tap][out] at a time

cdef Box filter_box(const Plan* plan, int64_t group, int64_t first_out, int64_t first_in,
                    int64_t max_ins) noexcept nogil
cdef Strided stage_filter(const Plan* plan, const Box* part, char* local) noexcept nogil
cdef void transform_slice(const Plan* plan, const Box* whole, char* filter_slice, char* local) noexcept nogil
cdef void pack_winograd_filter(const Plan* plan, Team* team) noexcept nogil
