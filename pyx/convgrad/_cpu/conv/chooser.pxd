from convgrad._cpu.conv.plan cimport Accuracy, Plan


cdef void choose(Plan* plan, Accuracy accuracy) noexcept nogil
cdef void note_run(const Plan* plan) noexcept nogil
