from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.kernels.simd cimport Gemm, Microkernel


# The largest GEMM of a pass.
cdef struct GemmSize:
    int64_t rows
    int64_t columns
    int64_t terms  # in one run

# Whether a GEMM with so many columns and terms could gain from zeros in its A.
cdef bint suits_skipping(const Plan* plan, const Microkernel* microkernel, int64_t columns,
                         int64_t terms) noexcept nogil
# The bytes that a block may take. Skipping packs a panel for each block, which takes so many `pixels` to pay.
cdef double room_for_skipping(const Plan* plan, double usual_bytes, int64_t pixels) noexcept nogil
# Lets the pass skip zeros, if it could gain, and adds the scratch for that. The columns of C are adjacent. So are those
# of B, unless `panel_bytes` is not 0: it then leads from one panel of `plan.panel` columns to the next.
cdef void plan_skipping(Plan* plan, const Microkernel* microkernel, GemmSize size, int64_t panel_bytes) noexcept nogil
# Computes a GEMM of one run of terms, `vectors` wide, if it has enough zeros. Else returns False, and writes nothing.
cdef bint try_skipping(Worker* worker, const Gemm* gemm, int64_t rows, int64_t vectors) noexcept nogil
