from convgrad._cpu.conv.job cimport Accuracy
from convgrad._cpu.conv.plan cimport Plan


# Sets the plan's algorithm and variant, from among those that keep to `accuracy`.
cdef void choose(Plan* plan, Accuracy accuracy) noexcept nogil
cdef void note_run(const Plan* plan) noexcept nogil
cdef bint is_forced(const Plan* plan) noexcept nogil  # by a test
