"""The filter as Winograd's products read it.

The transformed filter is cut into slabs of [position][in][summed tap][out], one per panel and run of input channels.
"""

from libc.string cimport memset

from convgrad._cpu.conv.winograd.tiles cimport taps_array, tiling_of, transform_taps
from convgrad._cpu.kernels.simd cimport FROM_FILTER, WRITE
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, GROUP, OUT, PACK, array_at, move


cdef Box filter_part(const Plan* plan, int64_t group, int64_t first_out, int64_t first_in,
                     int64_t max_ins) noexcept nogil:
    cdef Box part
    cdef int axis
    part.start[GROUP], part.count[GROUP] = group, 1
    part.start[OUT], part.count[OUT] = first_out, min(plan.panel, plan.outs - first_out)
    part.start[CHANNEL], part.count[CHANNEL] = first_in, min(max_ins, plan.ins - first_in)
    for axis in range(3):
        part.start[DEPTH + axis], part.count[DEPTH + axis] = 0, plan.job.geometry.axis[axis].kernel
    return part


cdef Strided reorder_filter(const Plan* plan, const Box* part, char* local) noexcept nogil:
    cdef Strided raw = taps_array(plan, local + tiling_of(plan).weights_at, plan.panel * plan.simd.real_bytes)
    cdef Strided w = array_at(&plan.w, part.start)
    if part.count[OUT] % plan.simd.lanes:
        memset(raw.data, 0, part.count[CHANNEL] * raw.step[CHANNEL])
    move(plan.simd, &w, &raw, part.count, PACK, WRITE)
    return raw


cdef void make_slab(const Plan* plan, const Box* whole, char* slab, char* local) noexcept nogil:
    cdef int64_t channel_bytes = tiling_of(plan).summed_taps * plan.panel * plan.simd.real_bytes
    cdef Box part = whole[0]
    cdef Strided raw
    cdef int64_t first
    first = 0
    while first < whole.count[CHANNEL]:
        part.start[CHANNEL] = whole.start[CHANNEL] + first
        part.count[CHANNEL] = min(<int64_t>RAW_CHANNELS, whole.count[CHANNEL] - first)
        raw = reorder_filter(plan, &part, local)
        transform_taps(plan, FROM_FILTER, &raw, slab + first * channel_bytes, part.count[CHANNEL], part.count[OUT])
        first += RAW_CHANNELS


cdef void pack_winograd_filter(const Plan* plan, int64_t task, char* shared, char* local) noexcept nogil:
    cdef int64_t parts = ceil_div(plan.ins, tiling_of(plan).gemm.pack_ins)
    cdef int64_t panels = ceil_div(plan.outs, plan.panel)
    cdef Box part = filter_part(plan, task // parts // panels, task // parts % panels * plan.panel,
                                task % parts * tiling_of(plan).gemm.pack_ins, tiling_of(plan).gemm.pack_ins)
    make_slab(plan, &part, shared + task * tiling_of(plan).slab_bytes, local)
