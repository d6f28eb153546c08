from libc.stdint cimport int64_t

from convgrad._cpu.conv.factors cimport GemmSize
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.kernels.simd cimport Gemm


# Adds the scratch. `panel_bytes` is as for plan_factors. A is quantised along its terms if those mostly lie side by
# side. That changes the last bits, so it has to follow from the shape and the layout alone.
cdef void plan_integer_gemm(Plan* plan, GemmSize size, int64_t panel_bytes, bint has_adjacent_terms) noexcept nogil
# Computes a whole GEMM of reals, with products of integers. It writes whole vectors of C.
cdef void multiply_as_integers(Worker* worker, const Gemm* gemm, int64_t rows, int64_t columns) noexcept nogil
