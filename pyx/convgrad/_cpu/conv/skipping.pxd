from libc.stdint cimport int64_t

from convgrad._cpu.conv.factors cimport GemmSize
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.kernels.simd cimport Gemm, Microkernel


# Whether a GEMM with so many columns and terms could gain from zeros in its A.
cdef bint suits_skipping(const Plan* plan, const Microkernel* microkernel, int64_t columns,
                         int64_t terms) noexcept nogil
# Lets the pass skip zeros, if it could gain, and adds the scratch for that. `panel_bytes` is as for plan_factors.
cdef void plan_skipping(Plan* plan, const Microkernel* microkernel, GemmSize size, int64_t panel_bytes) noexcept nogil
# Computes a GEMM of one run of terms, `vectors` wide, if it has enough zeros. Else returns False, and writes nothing.
cdef bint try_skipping(Worker* worker, const Gemm* gemm, int64_t rows, int64_t vectors) noexcept nogil
