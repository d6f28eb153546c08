from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.kernels.simd cimport Factor, Gemm


# The largest GEMM of a pass.
cdef struct GemmSize:
    int64_t rows
    int64_t columns
    int64_t terms  # in one run

# The bytes that a block may take. A factor is packed anew for each block, which takes so many `pixels` to pay.
cdef double room_for_pixels(const Plan* plan, double usual_bytes, double pixels) noexcept nogil
# Adds the tables to the scratch. The columns of C are adjacent. So are those of B, unless `panel_bytes` is not 0: it
# then leads from one panel of `plan.panel` columns to the next.
cdef void plan_factors(Plan* plan, GemmSize size, int64_t panel_bytes) noexcept nogil
# The offsets of so many columns in B.
cdef const int64_t* list_columns(Worker* worker, int64_t columns) noexcept nogil
# Gives both factors their tables of terms.
cdef void list_factor_terms(const Worker* worker, const Gemm* gemm, Factor* a, Factor* b) noexcept nogil


cdef inline Factor some_lines(const Factor* whole, int64_t first, int64_t most) noexcept nogil:
    cdef Factor part = whole[0]
    part.lines, part.line_count = whole.lines + first, min(most, whole.line_count - first)
    return part


cdef inline Factor some_terms(const Factor* whole, int64_t first, int64_t most) noexcept nogil:
    cdef Factor part = whole[0]
    part.terms, part.term_count = whole.terms + first, min(most, whole.term_count - first)
    return part
