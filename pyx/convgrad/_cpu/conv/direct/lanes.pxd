from convgrad._cpu.conv.plan cimport Plan


cdef bint accepts_lanes(Plan* plan, int variant) noexcept nogil
cdef double choose_lanes(Plan* plan, double to_beat, int* variant) noexcept nogil
cdef double dot_gain(const Plan* plan) noexcept nogil
