from convgrad._cpu.conv.plan cimport Accuracy, Plan


# Sets the plan's algorithm and variant, from among those that keep to `accuracy`.
cdef void choose(Plan* plan, Accuracy accuracy) noexcept nogil
cdef void note_run(const Plan* plan) noexcept nogil
