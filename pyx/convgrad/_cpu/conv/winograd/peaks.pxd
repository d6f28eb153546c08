from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.winograd.tiles cimport Tiling, is_transformed, tile_corner, tiling_of
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport Pack, PackAxis
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport DEPTH, WIDTH, Box


# Where a tile's outputs have their peaks, along one axis.
cdef struct TileSide:
    int64_t first  # in reals, from the block's first peak
    int64_t step  # in reals, from one output's to the next's
    int64_t outputs  # how many there are
    int64_t inside  # how many lie before the end of the block; this may exceed `outputs`

cdef void plan_peaks(Plan* plan) noexcept nogil
cdef void take_cell_peaks(const Simd* simd, const Pack* pack, const char* buffer, const Box* read,
                          char* peaks) noexcept nogil
cdef bint can_take_peaks_in_place(const Plan* plan, const Pack* pack, const Source* source) noexcept nogil
cdef void take_cell_peaks_in_place(const Simd* simd, const Pack* pack, const Source* source, const Box* read,
                                   char* peaks) noexcept nogil
cdef void take_window_peaks(Worker* worker) noexcept nogil


cdef inline int64_t cell_count(const Pack* pack) noexcept nogil:
    return pack.size // pack.layout.step[WIDTH]


cdef inline TileSide side_of(const Plan* plan, const Box* box, int axis, int64_t tile) noexcept nogil:
    # For the n-th tile of the block along an axis.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const PackAxis* along = &plan.pack.axis[axis]
    cdef int64_t cell_step = tiling.peaks.step[DEPTH + axis]
    if not is_transformed(tiling, axis):
        return TileSide(first=tile * cell_step, step=cell_step, outputs=1, inside=1)
    cdef int64_t pixels_left = box.count[DEPTH + axis] - tile_corner(plan, axis, tile, False)
    return TileSide(first=tile_corner(plan, axis, tile, True) * cell_step,
                    step=along.conv.dilation * along.out_step * cell_step, outputs=tiling.outputs,
                    inside=ceil_div(pixels_left, along.conv.dilation * along.phases))


cdef inline int down_or_other_axis(const Tiling* tiling) noexcept nogil:
    # Under a scheme of one dimension, any other axis serves: its tiles have one output.
    return tiling.down_axis if tiling.down_axis >= 0 else (tiling.across_axis + 1) % 3


cdef inline double safe_magnitude(const Simd* simd) noexcept nogil:
    # The transforms magnify values, so they are left 16 bits below a real's largest exponent, 127 or 1023.
    return 2.0 ** (127 - 16) if simd.real_bytes == sizeof(float) else 2.0 ** (1023 - 16)
