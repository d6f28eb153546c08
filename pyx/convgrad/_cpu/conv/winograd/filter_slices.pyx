"""The transformed filter for y or dx, as the GEMMs read it.

It is divided into slices, each with one panel of output channels (NR) and `gemm.pack_ins` input channels (KC). A slice
is [position][in][summed tap][out]. If they are kept, they lie in shared scratch as [group][panel][range of inputs].

    w  --stage_filter-->  [in][tap][out], a few input channels at a time  --transform_taps-->  a slice
"""

from libc.string cimport memset

from convgrad._cpu.conv.winograd.tiles cimport Tiling, taps_array, tiling_of, transform_taps
from convgrad._cpu.conv.worker cimport pack_filter
from convgrad._cpu.kernels.simd cimport FROM_FILTER, WRITE
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, GROUP, OUT, PACK, array_at, move


cdef Box filter_box(const Plan* plan, int64_t group, int64_t first_out, int64_t first_in,
                    int64_t max_ins) noexcept nogil:
    # All taps of one panel, for at most `max_ins` input channels.
    cdef Box part
    cdef int axis
    part.start[GROUP], part.count[GROUP] = group, 1
    part.start[OUT], part.count[OUT] = first_out, min(plan.panel, plan.outs - first_out)
    part.start[CHANNEL], part.count[CHANNEL] = first_in, min(max_ins, plan.ins - first_in)
    for axis in range(3):
        part.start[DEPTH + axis], part.count[DEPTH + axis] = 0, plan.job.geometry.axis[axis].kernel
    return part


cdef Strided stage_filter(const Plan* plan, const Box* part, char* local) noexcept nogil:
    # Copies part of w into local scratch as reals, with output channels in the lanes and zeros in the spare ones.
    require(part.count[CHANNEL] <= STAGED_CHANNELS and part.count[OUT] <= plan.panel)
    cdef Strided staged = taps_array(plan, local + tiling_of(plan).staged_filter_at, plan.panel * plan.simd.real_bytes)
    cdef Strided w = array_at(&plan.w, part.start)
    if part.count[OUT] % plan.simd.lanes:
        memset(staged.data, 0, part.count[CHANNEL] * staged.step[CHANNEL])
    move(plan.simd, &w, &staged, part.count, PACK, WRITE)
    return staged


cdef void transform_slice(const Plan* plan, const Box* whole, char* filter_slice, char* local) noexcept nogil:
    require(whole.count[CHANNEL] <= tiling_of(plan).gemm.pack_ins)
    cdef int64_t channel_bytes = tiling_of(plan).summed_taps * plan.panel * plan.simd.real_bytes
    cdef Box part = whole[0]
    cdef Strided staged
    cdef int64_t first = 0
    while first < whole.count[CHANNEL]:
        part.start[CHANNEL] = whole.start[CHANNEL] + first
        part.count[CHANNEL] = min(<int64_t>STAGED_CHANNELS, whole.count[CHANNEL] - first)
        staged = stage_filter(plan, &part, local)
        transform_taps(plan, FROM_FILTER, &staged, filter_slice + first * channel_bytes, part.count[CHANNEL],
                       part.count[OUT])
        first += STAGED_CHANNELS


cdef inline int64_t parts_per_slice(const Plan* plan) noexcept nogil:
    return ceil_div(tiling_of(plan).gemm.pack_ins, STAGED_CHANNELS)


cdef void pack_part(const Plan* plan, int64_t task, char* shared, char* local) noexcept nogil:
    # Each task makes as many input channels of a slice as are staged at a time.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t index = task // parts_per_slice(plan)
    require(0 <= index < tiling.filter_slices)
    cdef int64_t slices_per_panel = ceil_div(plan.ins, tiling.gemm.pack_ins)
    cdef int64_t panels = ceil_div(plan.outs, plan.panel)
    cdef int64_t first = task % parts_per_slice(plan) * STAGED_CHANNELS
    cdef int64_t channel_bytes = tiling.summed_taps * plan.panel * plan.simd.real_bytes
    cdef int64_t panel = index // slices_per_panel
    cdef Box part = filter_box(plan, panel // panels, panel % panels * plan.panel,
                               index % slices_per_panel * tiling.gemm.pack_ins + first,
                               min(<int64_t>STAGED_CHANNELS, tiling.gemm.pack_ins - first))
    transform_slice(plan, &part, shared + index * tiling.slice_bytes + first * channel_bytes, local)


cdef void pack_winograd_filter(const Plan* plan, Team* team) noexcept nogil:
    # Makes the slices that are kept.
    require(tiling_of(plan).keeps_filter)
    pack_filter(plan, team, pack_part, tiling_of(plan).filter_slices * parts_per_slice(plan))
