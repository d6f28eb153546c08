from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.leaves cimport RowsStage
from convgrad._cpu.tensor.pack cimport Filled, Pack
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport Box


cdef void fill_tables(const Plan* plan, char* shared) noexcept nogil
cdef Box half_of(const Plan* plan, const Box* box, int half) noexcept nogil
cdef void fill_tiles(const Plan* plan, const Pack* pack, const Source* source, const Box* box, char* own,
                     Filled* filled) noexcept nogil
cdef void transform(const Plan* plan, RowsStage stage, char* spectrum, const char* shared, char* own) noexcept nogil
