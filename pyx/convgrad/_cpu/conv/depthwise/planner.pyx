"""Plans the depthwise kernels: the size of a block, what is used in place, and the scratch."""

from libc.stdint cimport uintptr_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.depthwise.state cimport (
    PIXEL_LANES, ROW_LANES, Depthwise, TapRange, by_rows, depthwise_of, has_short_sums, lanes_per_pixel,
)
from convgrad._cpu.conv.in_place cimport can_read_in_place
from convgrad._cpu.conv.job cimport Output, can_stream_in_place, can_sum_in_place
from convgrad._cpu.conv.plan cimport begin_blocks, block_extent, orient
from convgrad._cpu.conv.roofline cimport has_near_images, unpadded_share
from convgrad._cpu.conv.tasks cimport LARGE_TEAM, parallelize_dw, parallelize_image, split_sum
from convgrad._cpu.kernels.simd cimport STENCIL_POSITIONS, STREAM, Run
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, ceil_div, padded_pitch
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport Footprint, block_bytes, divide_blocks, fit_blocks, forget_halo
from convgrad._cpu.tensor.pack cimport lay_out_pack, leaves_gaps, shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, GROUPS_ADJACENT, OUT, PLANAR, WIDTH, Order, Strided, is_planar, lay_out,
    pixels_of, real_array, real_kind, vector_bytes,
)

# The lengths of dw's sums, in terms of one lane.
cdef enum:
    MAX_BLOCK_TERMS = 2048
    TERMS_PER_FLUSH = 512
    PIXELS_PER_SPLIT = 512
    ROW_VECTORS_PER_SPLIT = 4096  # under row lanes a partial sum is dearer to merge
    MAX_SPLITS = 3 * LARGE_TEAM  # which most teams share evenly with no chunks, since part of a pixel is slow to read

cdef double BLOCK_DIVISOR = 1.3  # a small step, so that blocks end up just under their limit

# When a source is read in place, and when it is taken in bands. These were found by measurement.
cdef enum:
    FEW_TAPS = 3  # of a phase along a row, or rows under the kernel
    LONG_ROW_KERNELS = 16  # a row of so many kernels' lengths has ends that hardly count
    MIN_CELLS_PER_TAP = 8  # in a block's pack, so that it is not mostly halo
    MIN_VECTORS_IN_PLACE = 64  # of outputs in a block, to pay for listing the taps of each of its rectangles
cdef double SMALL_UNPADDED_SHARE = 0.45  # of the products


cdef bint is_in_lane_order(const Plan* plan, const Strided* array) noexcept nogil:
    # Whether the stencil can load or store the array's vectors as they lie.
    if array.kind != real_kind(plan.simd):
        return False
    if by_rows(plan) and plan.pack.backward and plan.job.geometry.axis[2].stride > 1:
        return False  # a phase takes only some of a row's pixels
    if by_rows(plan) and array.step[WIDTH] != lanes_per_pixel(plan) * array.itemsize:
        return False
    return plan.variant == ROW_LANES or array.step[GROUP] == array.itemsize


cdef bint has_whole_lines(const Plan* plan) noexcept nogil:
    # Whether the stencil's stores fill aligned lines, as streaming needs.
    cdef const Strided* result = &plan.job.output.array
    cdef int lane_axis = WIDTH if by_rows(plan) else GROUP
    cdef int64_t lanes = plan.blocks.extent[WIDTH] if by_rows(plan) else plan.chunk_groups
    cdef int axis
    for axis in range(AXES):
        if axis != lane_axis and (axis != CHANNEL or plan.outs > 1) and result.step[axis] % CACHE_LINE:
            return False
    return (<uintptr_t>result.data % CACHE_LINE == 0 and lanes * result.itemsize % CACHE_LINE == 0
            and vector_bytes(plan.simd) == CACHE_LINE and not (by_rows(plan) and plan.blocks.parts[WIDTH] > 1))


cdef void choose_store(Plan* plan) noexcept nogil:
    cdef Depthwise* depthwise = depthwise_of(plan)
    cdef const Output* output = &plan.job.output
    depthwise.writes_in_place = (can_sum_in_place(output) and is_in_lane_order(plan, &output.array) and plan.ins == 1
                                 and not leaves_gaps(&plan.pack))
    if depthwise.writes_in_place and can_stream_in_place(output) and has_whole_lines(plan):
        plan.mode = STREAM
    elif output.mode == STREAM and by_rows(plan) and plan.for_dw:
        # Three images pass through the cache here, so a finished block of dx is better streamed out.
        plan.mode, depthwise.writes_in_place = STREAM, False


cdef bint can_afford_ends(const Plan* plan) noexcept nogil:
    # Without a pack the taps at the ends of a row share no loads. That does not matter if the ends are short, and is
    # worth it if most products would otherwise be with padding.
    cdef const Axis* across = &plan.job.geometry.axis[2]
    return (across.kernel <= FEW_TAPS * across.stride or LONG_ROW_KERNELS * across.kernel < across.input
            or (not plan.for_dw and not plan.pack.backward and unpadded_share(plan) < SMALL_UNPADDED_SHARE))


cdef bint can_skip_pack(const Plan* plan) noexcept nogil:
    cdef bint stays_inside = plan.simd.stencil_masks or plan.job.geometry.groups % plan.simd.lanes == 0
    return (not by_rows(plan) and can_read_in_place(plan, plan.source) and is_in_lane_order(plan, &plan.source.array)
            and stays_inside and can_afford_ends(plan))


cdef void lay_out_weights(Plan* plan) noexcept nogil:
    # And the sums of dw alike: [out][tap][group] under channel lanes, [group][out][tap][lane] under row lanes, and
    # [tap][pixel][group] under pixel lanes.
    cdef Depthwise* depthwise = depthwise_of(plan)
    cdef Strided* filter = &depthwise.filter
    filter[0] = real_array(plan.simd, NULL)
    cdef int64_t size = vector_bytes(plan.simd) if by_rows(plan) else padded_pitch(plan.chunk_groups * filter.itemsize)
    cdef int axis
    plan.sums.layout.step[WIDTH] = size
    for axis in range(2, -1, -1):
        filter.step[DEPTH + axis] = size
        size *= plan.job.geometry.axis[axis].kernel
    plan.sums.layout.step[OUT] = filter.step[OUT] = size
    size *= plan.job.geometry.out_channels
    plan.sums.layout.step[GROUP] = filter.step[GROUP] = size if plan.variant == ROW_LANES else filter.itemsize
    plan.sums.size = size * plan.chunk_groups if plan.variant == ROW_LANES else size
    depthwise.weights_at = add_buffer(&plan.local_bytes, plan.sums.size)
    plan.sums.at = add_buffer(&plan.local_bytes, plan.sums.size if plan.for_dw else 0)


cdef double min_block_bytes(const Plan* plan) noexcept nogil:
    # For one group, of a block that is worth packing: whole planes if they are transposed, else twice its halo.
    cdef const Footprint* footprint = &plan.footprint
    cdef double sources = plan.ins
    cdef double outputs = plan.outs
    cdef double extent
    cdef int axis
    for axis in range(3):
        extent = plan.blocks.size[DEPTH + axis]
        if not is_planar(&plan.source.array):
            extent = min(extent, 1 + 2 * footprint.halo[axis] / footprint.density[axis])
        sources, outputs = sources * (extent * footprint.density[axis] + footprint.halo[axis]), outputs * extent
    return (sources + outputs) * plan.simd.real_bytes


cdef void size_blocks(Plan* plan, int64_t group_unit) noexcept nogil:
    # Small planes go a few at a time, for L1; anything larger is cut to a share of L2.
    cdef const Tuning* tuning = plan.tuning
    cdef bint rows = by_rows(plan)
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t weight_bytes = plan.taps * plan.job.geometry.out_channels * (vector_bytes(plan.simd) if rows else size)
    cdef double budget = cache_size(2) * (tuning.depthwise_rows_l2 if rows else tuning.depthwise_block_l2)
    cdef double plane_bytes
    cdef int64_t max_groups = <int64_t>(tuning.depthwise_weights_l2 * cache_size(2)) // weight_bytes
    if rows:
        plan.footprint.per_source, plan.footprint.per_output = plan.ins * size, plan.outs * size
        plane_bytes = block_bytes(&plan.blocks, &plan.footprint) / plan.blocks.size[BATCH]
        max_groups = min(max_groups, <int64_t>(budget / plane_bytes))
    if depthwise_of(plan).reads_in_place:
        # No halo is copied, so a block is a few whole rows, which are the best to prefetch. Its pixels stay whole too:
        # the hardware would fetch the channels beside a chunk as well. Without prefetches it can be larger.
        forget_halo(&plan.footprint)
        budget *= 2 if has_near_images(plan) else 0.5
    else:
        max_groups = min(max_groups, tuning.depthwise_chunk_channels)
        if not rows:
            max_groups = min(max_groups, <int64_t>(budget / min_block_bytes(plan)) // group_unit * group_unit)
    plan.chunk_groups = balanced_size(plan.job.geometry.groups, max_groups, group_unit)
    plan.footprint.per_source = min(plan.chunk_groups, plan.job.geometry.groups) * plan.ins * size
    plan.footprint.per_output = plan.chunk_groups * plan.outs * size
    if rows and plan.chunk_groups <= group_unit:
        budget = max(budget, tuning.depthwise_plane_l2 * cache_size(2))
    cdef int64_t min_pixels = MIN_CELLS_PER_TAP
    if depthwise_of(plan).reads_in_place:
        min_pixels = max(min_pixels, MIN_VECTORS_IN_PLACE * plan.simd.lanes // plan.chunk_groups)
    fit_blocks(&plan.blocks, &plan.footprint, max(budget, plan.footprint.per_source * plan.taps * min_pixels))


cdef void divide_dw(Plan* plan, int64_t threads, int64_t group_unit) noexcept nogil:
    # One lane of a sum takes a term from each pixel, or from each vector of a row.
    cdef int64_t lanes = plan.simd.lanes if by_rows(plan) else 1
    while pixels_of(plan.blocks.extent) > MAX_BLOCK_TERMS * max(lanes // 2, 1):  # rows may fill only half
        if not divide_blocks(&plan.blocks, &plan.footprint, BLOCK_DIVISOR):
            break  # only large strides align a block so coarsely, and they leave few terms
    cdef int64_t split_pixels = ROW_VECTORS_PER_SPLIT * lanes if by_rows(plan) else <int64_t>PIXELS_PER_SPLIT
    split_sum(plan, <double>pixels_of(plan.blocks.size) / split_pixels, MAX_SPLITS,
              ceil_div(plan.job.geometry.groups, group_unit))
    if by_rows(plan):
        # These read across a plane's edge, so whether a sum is finite depends on the chunk. So that the bits do not
        # follow the team, the chunks are those for the largest team that the pass could use.
        threads = max(<int64_t>min(plan.cycles / plan.tuning.split_cycles, <double>LARGE_TEAM), 1)
    parallelize_dw(plan, threads, group_unit, plan.outs, plan.chunk_rows)
    plan.sums.lanes = lanes
    plan.sums.blocks_per_flush = max(1, lanes * TERMS_PER_FLUSH // pixels_of(plan.blocks.extent))


cdef void place_buffers(Plan* plan) noexcept nogil:
    cdef Depthwise* depthwise = depthwise_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef Order order = PLANAR if plan.variant == ROW_LANES else GROUPS_ADJACENT
    cdef int64_t extent[AXES]
    cdef int axis
    block_extent(plan, plan.ins, extent)
    shape_pack(&plan.pack, axes, plan.pack.backward, True, extent)
    if depthwise.reads_in_place:
        plan.pack.layout = plan.source.array
    else:
        lay_out_pack(&plan.pack, &plan.block, order, extent, 1 if plan.variant == PIXEL_LANES else plan.simd.lanes)
        plan.pack_at, plan.pack.padded_lanes = add_buffer(&plan.local_bytes, plan.pack.size + CACHE_LINE), True
    extent[CHANNEL] = plan.outs
    plan.block_bytes = lay_out(&plan.block, order, extent, 1 if by_rows(plan) else plan.simd.lanes)
    plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)
    depthwise.x_at = add_buffer(&plan.local_bytes, plan.block_bytes if plan.for_dw else 0)
    if by_rows(plan) and plan.pack.backward and axes[2].stride > 1:
        for axis in range(3):
            extent[DEPTH + axis] = ceil_div(extent[DEPTH + axis], axes[axis].stride)
        depthwise.phase = plan.block
        depthwise.phase_bytes = lay_out(&depthwise.phase, order, extent, 1)
        depthwise.phase_at = add_buffer(&plan.local_bytes, depthwise.phase_bytes)


cdef int64_t band_size(const Plan* plan, int64_t group_unit) noexcept nogil:
    # With many rows under the kernel, a band of channels keeps them in L1 from one line to the next.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t kernel_rows = plan.taps // axes[2].kernel // (axes[0].stride * axes[1].stride)
    if by_rows(plan) or depthwise_of(plan).reads_in_place or kernel_rows <= FEW_TAPS:
        return plan.chunk_groups
    # For one group: those rows, its weights and its sums.
    cdef int64_t group_bytes = plan.simd.real_bytes * (kernel_rows * plan.blocks.extent[WIDTH] + 2 * plan.taps)
    cdef int64_t max_groups = <int64_t>(plan.tuning.depthwise_band_l1 * cache_size(1)) // group_bytes
    return balanced_size(plan.chunk_groups, max_groups // group_unit * group_unit, group_unit)


cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil:
    cdef Depthwise* depthwise = depthwise_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t group_unit = CACHE_LINE // plan.simd.real_bytes
    cdef int64_t alignment[3]
    cdef int axis
    if plan.for_dw:  # both gradients come from one pack of dy
        orient(plan, True)
        plan.writes_image = plan.job.wants_image and not plan.job.output.border and has_short_sums(plan)
    if plan.variant == PIXEL_LANES:
        group_unit = plan.job.geometry.groups
    elif plan.variant == ROW_LANES:  # channels that share their lines are read and written together
        group_unit = 1 if is_planar(&plan.source.array) else min(group_unit, plan.job.geometry.groups)
    for axis in range(3):
        alignment[axis] = axes[axis].stride if plan.pack.backward else 1
    if by_rows(plan) and axes[1].kernel == 1:  # with no halo, blocks would end up too low for the stencil's tiles
        alignment[1] *= STENCIL_POSITIONS
    begin_blocks(plan, plan.pack.backward, alignment)
    depthwise.reads_in_place = can_skip_pack(plan)
    depthwise.reads_x_in_place = plan.for_dw and is_in_lane_order(plan, &plan.job.x.array)
    size_blocks(plan, group_unit)
    if plan.for_dw:
        divide_dw(plan, threads, group_unit)
    else:
        parallelize_image(plan, threads, group_unit, plan.outs)
    place_buffers(plan)
    if plan.writes_image:
        choose_store(plan)
    lay_out_weights(plan)
    plan.panel = band_size(plan, group_unit)
    cdef int64_t axis_taps = axes[0].kernel + axes[1].kernel + axes[2].kernel
    depthwise.tap_ranges_at = add_buffer(&plan.local_bytes, axis_taps * sizeof(TapRange))
    depthwise.runs_at = add_buffer(&plan.local_bytes, 2 * plan.taps * sizeof(Run))
