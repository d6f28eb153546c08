from convgrad._cpu.conv.job cimport Pattern
from convgrad._cpu.conv.plan cimport Plan


cdef Pattern find_image_pattern(const Plan* plan) noexcept nogil
cdef Pattern find_dw_pattern(const Plan* plan) noexcept nogil
cdef bint values_suit_integers(const Plan* plan) noexcept nogil
