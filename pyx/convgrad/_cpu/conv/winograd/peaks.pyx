"""Peaks, or largest magnitudes, by which Winograd's rounding errors are judged. NaN counts as larger than Inf.

A cell's peak is over the channels of its group. An output's peak is over all that its formula reads, and is the `m` of
docs/accuracy.md. It is found in place, as a sliding maximum along each axis in turn. For 3 taps:

    peaks of the cells      1  0  0  0  7  2
    peaks of the outputs    1  0  7  7           each at the first cell of its window
"""

from libc.string cimport memset

from convgrad._cpu.conv.in_place cimport can_read_in_place
from convgrad._cpu.kernels.simd cimport WRITE, Move
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.tensor.pack cimport first_source, inside_pack
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, HEIGHT, Strided, array_at

cdef enum:
    PLANES_AT_ONCE = 8  # no more than a set of L1 has ways, as planes are often a power of 2 apart


cdef void plan_peaks(Plan* plan) noexcept nogil:
    # Places a real for each cell of the pack, which must have been laid out.
    require(plan.pack.size > 0)
    cdef Tiling* tiling = tiling_of(plan)
    cdef int axis
    for axis in range(AXES):
        tiling.peaks.step[axis] = plan.pack.layout.step[axis] // plan.pack.layout.step[WIDTH]
    tiling.peaks_at = add_buffer(&plan.local_bytes, cell_count(&plan.pack) * plan.simd.real_bytes)


cdef void take_window_peaks(Worker* worker) noexcept nogil:
    # Turns the peaks of the block's cells into those of its outputs. The phases of a strided dx share a window, so
    # there a peak may be larger than anything that the output reads.
    cdef const Plan* plan = worker.plan
    cdef int64_t cells = cell_count(&plan.pack)
    cdef const PackAxis* along
    cdef int64_t cell_step
    cdef int axis
    for axis in range(3):
        along, cell_step = &plan.pack.axis[axis], tiling_of(plan).peaks.step[DEPTH + axis]
        if along.halo:
            cells -= along.halo * cell_step
            plan.simd.window_peaks(worker.local + tiling_of(plan).peaks_at, along.halo // along.conv.dilation + 1,
                                   along.conv.dilation * cell_step * plan.simd.real_bytes, cells)


cdef void take_cell_peaks(const Simd* simd, const Pack* pack, const char* buffer, const Box* read,
                          char* peaks) noexcept nogil:
    # Raises each cell's peak by the channels of `read`, which the pack in `buffer` holds. Channel 0 starts them afresh.
    require(pack.layout.step[CHANNEL] == simd.real_bytes)
    if read.start[CHANNEL] == 0:
        memset(peaks, 0, cell_count(pack) * simd.real_bytes)
    simd.pixel_peaks(peaks, buffer, pack.layout.step[WIDTH], cell_count(pack), read.count[CHANNEL])


cdef bint can_take_peaks_in_place(const Plan* plan, const Pack* pack, const Source* source) noexcept nogil:
    # The source must have rows of adjacent reals, and the pack must take every one of its cells.
    return (can_read_in_place(plan, source) and source.array.step[WIDTH] == source.array.itemsize
            and pack.axis[0].spacing == pack.axis[1].spacing == pack.axis[2].spacing == 1)


cdef void take_cell_peaks_in_place(const Simd* simd, const Pack* pack, const Source* source, const Box* read,
                                   char* peaks) noexcept nogil:
    # The same peaks over all channels, read from the source itself: packing its planes would have to transpose them.
    require(read.start[CHANNEL] == 0 and source.array.step[WIDTH] == simd.real_bytes)
    cdef Box inside = inside_pack(pack, read)
    cdef Box corner = read[0]
    cdef Strided cells = pack.layout
    cdef int64_t image, deep, chunk
    cdef int axis
    memset(peaks, 0, cell_count(pack) * simd.real_bytes)
    for axis in range(AXES):
        cells.step[axis] = pack.layout.step[axis] // pack.layout.step[WIDTH] * simd.real_bytes
    for axis in range(DEPTH, AXES):
        peaks += inside.start[axis] * cells.step[axis]
        corner.start[axis] = first_source(pack, axis - DEPTH, read.start[axis], 0) + inside.start[axis]
    cdef Strided planes = array_at(&source.array, corner.start)
    cdef Move rows = Move(NULL, cells.step[HEIGHT], NULL, planes.step[HEIGHT], planes.itemsize, inside.count[HEIGHT],
                          inside.count[WIDTH], planes.itemsize, WRITE, 0)
    for image in range(read.count[BATCH]):
        for chunk in range(ceil_div(read.count[CHANNEL], PLANES_AT_ONCE)):
            for deep in range(inside.count[DEPTH]):
                rows.packed = peaks + image * cells.step[BATCH] + deep * cells.step[DEPTH]
                rows.tensor = (planes.data + image * planes.step[BATCH] + deep * planes.step[DEPTH]
                               + chunk * PLANES_AT_ONCE * planes.step[CHANNEL])
                simd.plane_peaks(&rows, planes.step[CHANNEL],
                                 min(read.count[CHANNEL] - chunk * PLANES_AT_ONCE, <int64_t>PLANES_AT_ONCE))
