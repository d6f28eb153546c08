from convgrad._cpu.conv.plan cimport Plan, Rigour


cdef void choose(Plan* plan, Rigour rigour) noexcept nogil
cdef void note_run(const Plan* plan) noexcept nogil
