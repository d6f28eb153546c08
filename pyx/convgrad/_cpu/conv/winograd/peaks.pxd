from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.winograd.tiles cimport Tiling, tile_corner, tiling_of
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport Pack, PackAxis
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport DEPTH, WIDTH, Box


# A tile along one axis, in cells of the peaks.
cdef struct Side:
    int64_t first, step, outputs
    int64_t inside  # outputs before the image ends

cdef void plan_peaks(Plan* plan) noexcept nogil
cdef void take_peaks(const Simd* simd, const Pack* pack, const char* buffer, const Box* read,
                     char* peaks) noexcept nogil
cdef bint has_plain_planes(const Plan* plan, const Pack* pack, const Source* source) noexcept nogil
cdef void take_peaks_in_place(const Simd* simd, const Pack* pack, const Source* source, const Box* read,
                              char* peaks) noexcept nogil
cdef void spread_over_windows(Worker* worker) noexcept nogil


cdef inline int64_t cell_count(const Pack* pack) noexcept nogil:
    return pack.size // pack.layout.step[WIDTH]


cdef inline Side side_of(const Plan* plan, const Box* box, int axis, int64_t tile) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const PackAxis* along = &plan.pack.axis[axis]
    cdef int64_t cell = tiling.peaks.step[DEPTH + axis]
    if tiling.size[axis] == 1:
        return Side(tile * cell, cell, 1, 1)
    cdef int64_t left = box.count[DEPTH + axis] - tile_corner(plan, axis, tile, False)
    return Side(tile_corner(plan, axis, tile, True) * cell, along.conv.dilation * along.out_step * cell, tiling.outputs,
                ceil_div(left, along.conv.dilation * along.phases))


cdef inline int down_axis(const Tiling* tiling) noexcept nogil:
    # Under a scheme of one dimension, any other axis serves: its tiles have one output.
    return tiling.down if tiling.down >= 0 else (tiling.across + 1) % 3


cdef inline double safe_magnitude(const Simd* simd) noexcept nogil:
    # Anything larger is too near to overflow for the transforms.
    return 2.0 ** (127 - 16) if simd.real_bytes == 4 else 2.0 ** (1023 - 16)
