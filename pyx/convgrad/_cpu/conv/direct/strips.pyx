"""Skips the products with padding, where they are many: a block is divided into strips, each with only the taps that
meet the source. For 5 taps, with a padding of 2, over 6 pixels:

    output   0     1     2  3     4     5
    taps     2-4   1-4   0-4      0-3   0-2        five strips, and 24 products in place of 30

A pixel's taps follow from its place in the image and from the shape, never from the block, so the bits do not depend on
the threads.
"""

from libc.math cimport INFINITY

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.direct.state cimport direct_of
from convgrad._cpu.conv.direct.terms cimport drop_pack_from_footprint, pack_ins_for
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, begin_footprint
from convgrad._cpu.conv.roofline cimport (
    phase_length, result_pixels, share_meeting_source, taps_per_phase, terms_per_result,
)
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, floor_div
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint, fit_blocks, whole_block
from convgrad._cpu.tensor.pack cimport PackAxis, first_source
from convgrad._cpu.tensor.strided cimport BATCH, DEPTH, is_planar

cdef enum:
    AXIS_SUBSETS = 1 << 3


cdef inline int64_t reach(const Axis* conv) noexcept nogil:
    # From a window's first cell to its last.
    return (conv.kernel - 1) * conv.dilation


cdef inline int64_t last_start(const Axis* conv) noexcept nogil:
    return (conv.output - 1) * conv.stride - conv.before


cdef bint can_do_without_padding(const Plan* plan) noexcept nogil:
    # For y. A strip keeps one tap at least, so every window has to meet the source.
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.before > reach(conv) or last_start(conv) >= conv.input or (reach(conv) and conv.dilation > conv.input):
            return False
    return not plan.for_dw and not plan.pack.backward


cdef int padded_axes(const Plan* plan) noexcept nogil:
    # A bit for each axis along which some window of y leaves the source.
    cdef const Axis* conv
    cdef int axes = 0
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        axes |= (conv.before > 0 or last_start(conv) + reach(conv) >= conv.input) << axis
    return axes


cdef inline double strips_along(const Axis* conv, bint backward, double length) noexcept nogil:
    # At most. Each end has one for each result whose window leaves the source, or else for each tap that does.
    cdef int64_t overhang = max(conv.before, reach(conv) - conv.before if backward else 0)
    cdef int64_t clipped = ceil_div(overhang, max(conv.stride, conv.dilation))
    return min(length, 1.0 + 2 * clamp(clipped, 1, conv.kernel))


cdef Blocking likely_blocks(const Plan* plan, bint in_place) noexcept nogil:
    # About as the planner will cut the image for two threads.
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t size[3]
    cdef Footprint footprint
    cdef Blocking blocks
    begin_footprint(plan, plan.pack.backward, &footprint, size)
    whole_block(&blocks, ceil_div(plan.job.geometry.batch, 2), size, [1, 1, 1])
    footprint.per_source = plan.simd.real_bytes * (
        min(plan.ins, tuning.direct_pack_channels) if in_place and not is_planar(&plan.source.array)
        else pack_ins_for(plan, plan.ins, tuning.direct_pack_channels, taps_per_phase(plan), 1))
    footprint.per_output, footprint.cache_share = plan.simd.real_bytes * min(plan.outs, tuning.direct_chunk_channels), 1
    if in_place:
        drop_pack_from_footprint(plan, &footprint)
    fit_blocks(&blocks, &footprint, tuning.direct_block_l2 * cache_size(2))
    return blocks


cdef double choose_strips(const Plan* plan, bint in_place, int* strip_axes) noexcept nogil:
    # Sets a bit for each axis that is worth dividing, and returns the share of the time that is then left. Dividing an
    # axis saves its products with padding, but leaves the GEMM fewer rows.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef const Tuning* tuning = plan.tuning
    cdef double useful[3]
    cdef double lengths[3]
    cdef int needed_axes = padded_axes(plan) if in_place else 0
    cdef double best_share = INFINITY if needed_axes else tuning.strips_share
    cdef double terms = terms_per_result(plan)
    cdef double vectors = ceil_div(plan.outs, plan.simd.lanes)
    cdef double share, rows, pieces
    cdef int axis, subset
    strip_axes[0] = 0
    if plan.for_dw or not (plan.pack.backward or padded_axes(plan)) or result_pixels(plan) == 0:
        return 1
    for axis in range(3):
        useful[axis] = share_meeting_source(&axes[axis], plan.pack.backward)
        lengths[axis] = phase_length(&axes[axis], plan.pack.backward)
    if useful[0] * useful[1] * useful[2] >= best_share:
        return 1

    cdef Blocking blocks = likely_blocks(plan, in_place)
    # A short GEMM runs as if it had so many more rows, and a narrow one as if it had two more vectors for each of
    # those.
    cdef double idle_rows = tuning.strip_rows * (1 + 2 / vectors)
    for subset in range(1, AXIS_SUBSETS):
        share, rows = 1, blocks.extent[BATCH]
        for axis in range(3):
            pieces = blocks.parts[DEPTH + axis]
            if subset >> axis & 1:
                share *= useful[axis]
                pieces += strips_along(&axes[axis], plan.pack.backward, lengths[axis]) - 1
            rows *= max(lengths[axis] / pieces, 1.0)
        share += share * idle_rows / rows + tuning.strip_start_products / (rows * vectors * min(terms, MAX_RUN_TERMS))
        share += (1 - share) * tuning.transposing_terms / (terms + tuning.transposing_terms)  # the store saves nothing
        if share < best_share and subset & needed_axes == needed_axes:
            best_share, strip_axes[0] = share, subset
    return best_share if strip_axes[0] else 1


cdef double strips_share(const Plan* plan, bint in_place) noexcept nogil:
    cdef int strip_axes
    return choose_strips(plan, in_place, &strip_axes)


cdef void plan_strips(Plan* plan, bint in_place) noexcept nogil:
    choose_strips(plan, in_place, &direct_of(plan).strip_axes)
    if direct_of(plan).strip_axes:
        plan.remark = "in strips"


cdef inline (int64_t, int64_t) useful_taps(const PackAxis* along, bint backward, int64_t source,
                                           int64_t taps) noexcept nogil:
    # The first and the end among a phase's taps, for an output whose tap 0 reads `source`. One at least is kept,
    # to write the output.
    cdef int64_t step = along.conv.dilation
    if backward:  # where later taps read earlier cells
        step, source = along.tap_spacing * step // along.conv.stride, along.sources - 1 - source
    cdef int64_t first = clamp(-floor_div(source, step), 0, taps - 1)
    return first, clamp(ceil_div(along.sources - source, step), first + 1, taps)


cdef void begin_along(const Plan* plan, const Box* box, const Phase* phase, Strip* strip, int axis) noexcept nogil:
    # From the strip's start along one axis, finds its taps there, and how many outputs have the same.
    cdef const PackAxis* along = &plan.pack.axis[axis]
    cdef int64_t step = 1 if plan.pack.backward else along.conv.stride
    cdef int64_t length = 1
    cdef int64_t source, first, end, next_first, next_end
    if not direct_of(plan).strip_axes >> axis & 1:
        return
    source = first_source(&plan.pack, axis, box.start[DEPTH + axis], phase.first_tap[axis]) + strip.start[axis] * step
    first, end = useful_taps(along, plan.pack.backward, source, phase.taps[axis])
    while strip.start[axis] + length < phase.box.count[DEPTH + axis]:
        next_first, next_end = useful_taps(along, plan.pack.backward, source + length * step, phase.taps[axis])
        if next_first != first or next_end != end:
            break
        length += 1
    strip.part.first_tap[axis] = phase.first_tap[axis] + first * along.tap_spacing
    strip.part.taps[axis], strip.part.box.count[DEPTH + axis] = end - first, length


cdef void first_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil:
    cdef int axis
    strip.part = phase[0]
    for axis in range(3):
        strip.start[axis] = 0
        begin_along(plan, box, phase, strip, axis)


cdef bint next_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil:
    # Counts on like an odometer, and returns False after the last.
    cdef int axis
    for axis in range(2, -1, -1):
        strip.start[axis] += strip.part.box.count[DEPTH + axis]
        if strip.start[axis] == phase.box.count[DEPTH + axis]:
            strip.start[axis] = 0
        begin_along(plan, box, phase, strip, axis)
        if strip.start[axis]:
            return True
    return False
