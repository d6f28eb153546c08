"""Plans the depthwise kernels: what goes in the lanes, what is used in place, and the scratch."""

from libc.stdint cimport uintptr_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.depthwise.block cimport Reach, by_rows
from convgrad._cpu.conv.epilogue cimport Sink, is_plain
from convgrad._cpu.conv.gemm cimport can_borrow
from convgrad._cpu.conv.plan cimport (
    DEPTHWISE_CHANNEL_LANES, DEPTHWISE_ROW_LANES, MOST_CUTS, begin_blocks, block_extent, cut_sum, share_filter,
    share_image,
)
from convgrad._cpu.kernels.leaves cimport STREAM, Leaves, Run
from convgrad._cpu.runtime.integers cimport LINE, carve, ceil_div, clamp, even_size, odd_lines
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.tensor.blocking cimport cut_blocks, fit_blocks
from convgrad._cpu.tensor.pack cimport lay_out_pack, leaves_gaps, shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, GROUPS_ADJACENT, OUT, PLANAR, WIDTH, Order, Strided, is_planar, lay_out,
    pixels_of, real_kind, vector_bytes,
)

cdef enum:
    MOST_WEIGHTS = 4096  # per input channel; larger filters are summed in runs by the dense tile
    LONGEST_STRIDE = 8
    LONGEST_SUM = 2048


cdef bint suits_depthwise(const Job* job) noexcept nogil:
    cdef const Axis* axes = job.geometry.axis
    cdef int64_t multiplier = job.geometry.out_channels
    cdef double weights = multiplier
    cdef int axis
    for axis in range(3):
        weights *= axes[axis].kernel
        if axes[axis].stride > LONGEST_STRIDE or axes[axis].input == 0:
            return False
    # A multiplier that fills two vectors by itself keeps the dense tile busy.
    return (job.geometry.in_channels == 1 and weights <= MOST_WEIGHTS
            and multiplier < (2 * job.leaves.lanes if job.geometry.groups > 1 else job.leaves.lanes // 2 + 1))


cdef bint is_in_lane_order(const Plan* plan, const Strided* array) noexcept nogil:
    if array.kind != real_kind(plan.leaves):
        return False
    if by_rows(plan) and plan.pack.backward and plan.job.geometry.axis[2].stride > 1:
        return False  # a phase takes only some of a row's pixels
    if by_rows(plan):
        return array.step[WIDTH] == array.itemsize
    return array.step[GROUP] == array.itemsize


cdef bint has_whole_lines(const Plan* plan) noexcept nogil:
    # Whether the stencil's stores fill aligned lines, as streaming needs.
    cdef const Strided* result = &plan.job.sink.array
    cdef int lane_axis = WIDTH if by_rows(plan) else GROUP
    cdef int64_t lanes = plan.blocks.extent[WIDTH] if by_rows(plan) else plan.chunk_groups
    cdef int axis
    for axis in range(AXES):
        if axis != lane_axis and (axis != CHANNEL or plan.outs > 1) and result.step[axis] % LINE:
            return False
    return (<uintptr_t>result.data % LINE == 0 and lanes * result.itemsize % LINE == 0
            and vector_bytes(plan.leaves) == LINE and not (by_rows(plan) and plan.blocks.parts[WIDTH] > 1))


cdef void choose_store(Plan* plan) noexcept nogil:
    cdef const Sink* sink = &plan.job.sink
    plan.writes_in_place = (is_plain(sink) and is_in_lane_order(plan, &sink.array) and plan.ins == 1
                            and not leaves_gaps(&plan.pack))
    if sink.mode == STREAM and plan.writes_in_place and has_whole_lines(plan):
        plan.mode = STREAM
    elif sink.mode == STREAM and by_rows(plan) and plan.for_filter:
        plan.mode, plan.writes_in_place = STREAM, False


cdef bint can_skip_pack(const Plan* plan) noexcept nogil:
    # Without a pack the ends of a row go one pixel at a time, which only a narrow border can afford.
    cdef const Axis* across = &plan.job.geometry.axis[2]
    return (not by_rows(plan) and can_borrow(plan, plan.source) and is_in_lane_order(plan, &plan.source.array)
            and (plan.leaves.stencil_masks or plan.job.geometry.groups % plan.leaves.lanes == 0)
            and (across.kernel <= 3 * across.stride or 16 * across.kernel < across.input))


cdef void lay_out_weights(Plan* plan) noexcept nogil:
    cdef Strided* filter = &plan.filter
    cdef int64_t size = vector_bytes(plan.leaves) if by_rows(plan) else odd_lines(plan.chunk_groups * filter.itemsize)
    cdef int axis
    plan.sums.step[WIDTH] = size
    for axis in range(2, -1, -1):
        filter.step[DEPTH + axis] = size
        size *= plan.job.geometry.axis[axis].kernel
    plan.sums.step[OUT] = filter.step[OUT] = size
    size *= plan.job.geometry.out_channels
    plan.sums.step[GROUP] = filter.step[GROUP] = size if by_rows(plan) else filter.itemsize
    plan.sums_bytes = size * plan.chunk_groups if by_rows(plan) else size
    plan.at.weights = carve(&plan.own_bytes, plan.sums_bytes)
    plan.at.sums = carve(&plan.own_bytes, plan.sums_bytes if plan.for_filter else 0)


cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil:
    cdef const Leaves* leaves = plan.leaves
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t groups = plan.job.geometry.groups
    cdef int64_t size = leaves.real_bytes
    cdef int64_t weights = plan.taps * plan.job.geometry.out_channels
    cdef int64_t quantum[3]
    cdef int64_t extent[AXES]
    cdef int axis
    cdef bint rows = is_planar(&plan.source.array) or 2 * groups < leaves.lanes
    if 2 * axes[2].output < leaves.lanes <= groups:
        rows = False
    plan.algorithm = DEPTHWISE_ROW_LANES if rows else DEPTHWISE_CHANNEL_LANES
    for axis in range(3):
        quantum[axis] = axes[axis].stride if plan.pack.backward else 1
    begin_blocks(plan, plan.pack.backward, quantum)
    plan.reads_in_place = can_skip_pack(plan)

    # Small planes go a few at a time, for L1; anything larger is cut to a share of L2.
    cdef double budget = cache_size(2) * (0.04 if rows else 0.3)
    cdef int64_t group_unit = 1 if rows else LINE // size
    cdef double plane_bytes = <double>pixels_of(plan.blocks.size) / plan.blocks.size[BATCH] * size * (plan.ins
                                                                                                      + plan.outs)
    cdef int64_t most_groups = cache_size(2) // 8 // (weights * (vector_bytes(leaves) if rows else size))
    if rows:
        most_groups = min(most_groups, <int64_t>(budget / plane_bytes))
    # Pixels that are read in place stay whole: the hardware would fetch the channels beside a chunk as well.
    plan.chunk_groups = even_size(groups, most_groups if plan.reads_in_place else min(most_groups, 256), group_unit)
    plan.footprint.per_source = plan.chunk_groups * plan.ins * size
    plan.footprint.per_output = plan.chunk_groups * plan.outs * size
    if plan.reads_in_place:
        # No halo is copied, so a block is a few whole rows, which are the best to prefetch.
        plan.footprint.halo[:] = [0, 0, 0]
        budget /= 2
    if rows and plan.chunk_groups == 1:
        budget = max(budget, 0.25 * cache_size(2))
    fit_blocks(&plan.blocks, &plan.footprint, max(budget, 8.0 * plan.taps * plan.footprint.per_source))
    if plan.for_filter:
        # One lane of a sum takes a term from each pixel, or from each vector of a row.
        while pixels_of(plan.blocks.extent) > LONGEST_SUM * (leaves.lanes // 2 if rows else 1):
            cut_blocks(&plan.blocks, &plan.footprint, 1.3)
        cut_sum(plan, <double>pixels_of(plan.blocks.size) / (4 * leaves.lanes if rows else 1),
                ceil_div(groups, group_unit))
        # Row lanes read across a plane's edge, so what checks_finite sees depends on the chunk.
        share_filter(plan, clamp(<int64_t>min(plan.cycles / 20000, 1e9), 1, MOST_CUTS) if rows else threads,
                     group_unit, plan.outs, plan.chunk_rows)
        plan.stretch = max(1, (leaves.lanes if rows else 1) * 512 // pixels_of(plan.blocks.extent))
        plan.checks_finite = True
    else:
        share_image(plan, threads, group_unit, plan.outs)

    cdef Order order = PLANAR if rows else GROUPS_ADJACENT
    block_extent(plan, plan.ins, extent)
    shape_pack(&plan.pack, axes, plan.pack.backward, True, extent)
    if plan.reads_in_place:
        plan.pack.layout = plan.source.array
    else:
        plan.at.pack = carve(&plan.own_bytes, lay_out_pack(&plan.pack, &plan.block, order, extent, leaves.lanes) + LINE)
    extent[CHANNEL] = plan.outs
    plan.block_bytes = lay_out(&plan.block, order, extent, 1 if rows else leaves.lanes)
    plan.at.block = carve(&plan.own_bytes, plan.block_bytes)
    plan.reads_x_in_place = plan.for_filter and is_in_lane_order(plan, &plan.job.x.array)
    if plan.writes_image:
        choose_store(plan)
    plan.at.second_pack = carve(&plan.own_bytes, plan.block_bytes if plan.for_filter else 0)
    if rows and plan.pack.backward and axes[2].stride > 1:
        for axis in range(3):
            extent[DEPTH + axis] = ceil_div(extent[DEPTH + axis], axes[axis].stride)
        plan.phase_bytes = lay_out(&plan.phases, order, extent, 1)
        plan.at.phases = carve(&plan.own_bytes, plan.phase_bytes)
    lay_out_weights(plan)
    # With many rows under the kernel, a band of channels keeps them in L1 from one line to the next.
    cdef int64_t kernel_rows = plan.taps // axes[2].kernel // (axes[0].stride * axes[1].stride)
    plan.panel = plan.chunk_groups
    if not rows and not plan.reads_in_place and kernel_rows > 3:
        plan.panel = even_size(plan.chunk_groups, <int64_t>(0.6 * cache_size(1)) // (
            size * (kernel_rows * plan.blocks.extent[WIDTH] + 2 * plan.taps)) // group_unit * group_unit, group_unit)
    plan.at.taps = carve(&plan.own_bytes, (axes[0].kernel + axes[1].kernel + axes[2].kernel) * sizeof(Reach))
    plan.at.terms = carve(&plan.own_bytes, 2 * plan.taps * sizeof(Run))
