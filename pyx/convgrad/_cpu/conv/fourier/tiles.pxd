from libc.stdint cimport int64_t, uint64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport FftRowsStage
from convgrad._cpu.tensor.pack cimport Pack, PackState
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport Box, Strided


# One part of a filter, which is usually all of it.
cdef struct FilterPart:
    int64_t first_tap  # along the axis that is divided
    int64_t kernel[3]  # its taps along each axis
    int64_t taps  # and in all
    int64_t reach  # in cells of a tile, from its first tap's to its last's
    Pack pack  # which fills a tile with the cells that it reads

cdef void fill_twiddle_tables(const Plan* plan, char* shared) noexcept nogil
cdef FilterPart filter_part(const Plan* plan, int64_t index) noexcept nogil
cdef Box tile_box(const Plan* plan, const Box* box, int half) noexcept nogil
cdef Strided tile_array(const Plan* plan, char* cells, int half) noexcept nogil
cdef void fill_tiles(const Plan* plan, const Pack* pack, const Source* source, const Box* box, char* cells,
                     PackState* filled) noexcept nogil
cdef void mark_readers(const Plan* plan, const FilterPart* part, uint64_t* marks) noexcept nogil
cdef void mark_cells_read(const Plan* plan, const FilterPart* part, uint64_t* marks) noexcept nogil
cdef double transform(const Plan* plan, FftRowsStage stage, char* cells, char* spectrum, const char* shared,
                      char* local) noexcept nogil
cdef void narrow_results(const Plan* plan, char* local) noexcept nogil
