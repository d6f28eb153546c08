"""Plans the direct convolution: the size of a block, what is used in place, and the scratch."""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.direct.lanes cimport dot_gain
from convgrad._cpu.conv.direct.state cimport (
    CHANNEL_LANES, GROUP_LANES, PIXEL_LANES, Direct, direct_of, outs_per_vector, summed_channels,
)
from convgrad._cpu.conv.direct.strips cimport choose_strips
from convgrad._cpu.conv.epilogue cimport is_plain
from convgrad._cpu.conv.gemm cimport can_read_in_place, is_pointwise, panel_size, view_source_as_pack
from convgrad._cpu.conv.plan cimport (
    MAX_RUN_TERMS, RUNS_PER_FLUSH, Sums, begin_blocks, block_extent, chunks_of, count_chunks, parallelize_dw,
    parallelize_image, split_sum, takes_pairs,
)
from convgrad._cpu.kernels.simd cimport Term
from convgrad._cpu.runtime.integers cimport (
    CACHE_LINE, add_buffer, balanced_size, ceil_div, clamp, gcd, padded_pitch, round_up,
)
from convgrad._cpu.runtime.processor cimport cache_size, dot_microkernel
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport lay_out_pack, leaves_gaps, phase_count, shape_pack, shape_plain_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, GROUPS_ADJACENT, OUT, PLANAR, WIDTH, Order, Strided,
    is_planar, lay_out, pixels_of, real_array, real_kind, vector_bytes,
)

cdef enum:
    MAX_PHASES = 256  # up to which a block of dx holds each of them equally often


cdef void choose_microkernel(Plan* plan) noexcept nogil:
    if plan.variant == GROUP_LANES:
        plan.microkernel, plan.chunk_groups = plan.simd.lanewise, plan.simd.lanes
    elif dot_gain(plan) > plan.tuning.least_dot_gain:
        plan.microkernel = dot_microkernel()


cdef int64_t choose_row_axes(Plan* plan, int64_t terms) noexcept nogil:
    # Under pixel lanes, makes rows of the innermost taps until the microkernel is tall, as long as that leaves
    # its sums long. Returns how many taps that is.
    cdef Direct* direct = direct_of(plan)
    cdef const Axis* conv
    cdef int64_t inner = 1
    cdef int64_t taps
    while plan.variant == PIXEL_LANES and direct.row_axes < 2 and plan.outs <= 2:
        conv = &plan.job.geometry.axis[2 - direct.row_axes]
        taps = ceil_div(conv.kernel, conv.stride)
        if (conv.dilation > 1 or conv.stride > (4 if plan.pack.backward else 1) or not 1 < taps <= 16
                or terms < 24 * inner * taps):
            break
        inner *= taps
        direct.row_axes += 1
        plan.remark = "taps as rows"
    return inner


cdef Order lane_order(const Plan* plan) noexcept nogil:
    if plan.variant == PIXEL_LANES:
        return PLANAR
    return GROUPS_ADJACENT if plan.variant == GROUP_LANES else CHANNELS_ADJACENT


cdef Order pack_order(const Plan* plan) noexcept nogil:
    # A pack that is only broadcast from keeps its source's order, so packing it transposes nothing.
    return PLANAR if plan.variant == CHANNEL_LANES and is_planar(&plan.source.array) else lane_order(plan)


cdef void place_pack(Plan* plan, const int64_t* extent) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef Order order = pack_order(plan)
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, plan.variant == PIXEL_LANES, extent)
    lay_out_pack(&plan.pack, &plan.block, order, extent, 1 if order == CHANNELS_ADJACENT else plan.simd.lanes)
    plan.pack.padded_lanes = plan.variant != CHANNEL_LANES
    if direct.reads_in_place:
        view_source_as_pack(&plan.pack, plan.source)
    plan.at.pack = add_buffer(&plan.local_bytes, plan.pack.size + 3 * CACHE_LINE)
    if takes_pairs(plan):
        direct.second_pack_at = add_buffer(&plan.local_bytes, plan.pack.size + CACHE_LINE)


cdef bint has_whole_rows(const Plan* plan, const Strided* array) noexcept nogil:
    # Whether a block of pixel lanes is a whole number of vectors that lie side by side in the array.
    cdef const int64_t* size = plan.blocks.size
    return (array.step[WIDTH] == array.itemsize and size[WIDTH] % plan.simd.lanes == 0
            and pixels_of(plan.blocks.extent) == plan.blocks.extent[WIDTH] and plan.job.geometry.axis[2].stride == 1)


cdef inline bint crowds_sets(int64_t step) noexcept nogil:
    # Rows this far apart share a few of L2's sets.
    return step % 8192 == 0


cdef void choose_in_place(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef const Strided* source = &plan.source.array
    cdef const Strided* result = &plan.job.output.array
    cdef int64_t vector = vector_bytes(plan.simd)
    cdef int axis
    direct.reads_in_place = is_pointwise(plan) and can_read_in_place(plan, plan.source)
    direct.writes_in_place = (is_plain(&plan.job.output) and result.kind == real_kind(plan.simd)
                              and plan.pack_ins * plan.taps <= MAX_RUN_TERMS and plan.ins <= plan.pack_ins
                              and <uintptr_t>result.data % vector == 0)
    if plan.variant == PIXEL_LANES:
        direct.reads_in_place &= has_whole_rows(plan, source) and not crowds_sets(source.step[CHANNEL])
        direct.writes_in_place &= is_pointwise(plan) and has_whole_rows(plan, result)
    else:
        direct.reads_in_place &= plan.variant == CHANNEL_LANES and source.step[CHANNEL] == source.itemsize
        direct.writes_in_place &= (plan.variant == CHANNEL_LANES and result.step[CHANNEL] == result.itemsize
                                   and plan.outs % plan.simd.lanes == 0)
    for axis in range(AXES):
        if axis != (WIDTH if plan.variant == PIXEL_LANES else CHANNEL) and result.step[axis] % vector:
            direct.writes_in_place = False


cdef void lay_out_filter(Plan* plan) noexcept nogil:
    # Pixel lanes: [out][in][tap], one row for each of the microkernel's. Otherwise panels of [in][tap][out],
    # where an entry is a vector of groups under group lanes.
    cdef Direct* direct = direct_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t ins = summed_channels(plan)
    cdef int64_t size = plan.simd.real_bytes
    cdef Strided* filter = &direct.filter
    cdef int axis
    filter[0] = real_array(plan.simd, NULL)
    if plan.variant == GROUP_LANES:
        filter.step[GROUP] = size
        size *= plan.simd.lanes
    if plan.variant != PIXEL_LANES:
        filter.step[OUT] = size
        size *= plan.panel
    for axis in range(2, -1, -1):
        filter.step[DEPTH + axis] = size
        size *= axes[axis].kernel
    filter.step[CHANNEL] = size
    size *= ins
    if plan.variant == PIXEL_LANES:
        filter.step[OUT] = padded_pitch(size) if size > 8 * CACHE_LINE else size
        size = filter.step[OUT] * plan.panel
    direct.panel_bytes = size
    cdef int64_t panels = plan.group_chunks * ceil_div(plan.outs, plan.panel)
    plan.filter_tasks = panels * ceil_div(ins, plan.pack_ins)
    plan.shared_bytes = panels * direct.panel_bytes + CACHE_LINE


cdef int64_t phase_span(const Plan* plan, int64_t images) noexcept nogil:
    # The bytes of one channel's sums under pixel lanes. The last halo is needed only where taps are rows.
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t span = direct.phases.step[BATCH] * images
    cdef int axis
    for axis in range(3 - direct.row_axes):
        span -= plan.pack.axis[axis].halo * direct.phases.step[DEPTH + axis]
    return span


cdef int64_t taps_per_phase(const Plan* plan) noexcept nogil:
    cdef const Axis* conv
    cdef int64_t taps = 1
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        taps *= ceil_div(conv.kernel, conv.stride // gcd(conv.stride, conv.dilation) if plan.pack.backward else 1)
    return taps


cdef void begin_image(Plan* plan) noexcept nogil:
    # Settles all that does not depend on the size of a block.
    cdef Direct* direct = direct_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef bint few_phases = <double>axes[0].stride * axes[1].stride * axes[2].stride <= MAX_PHASES
    cdef int64_t alignment[3]
    cdef int axis
    choose_microkernel(plan)
    if plan.variant != PIXEL_LANES and choose_strips(plan, &direct.cut_axes) < 1:
        plan.remark = "in strips"
    cdef int64_t ins = summed_channels(plan)
    direct.inner_taps = choose_row_axes(plan, ins * taps_per_phase(plan))
    cdef int64_t terms = taps_per_phase(plan) // direct.inner_taps
    # A pack takes one run's worth of channels, but a whole line of them while that is still small.
    cdef int64_t unit = CACHE_LINE // plan.simd.real_bytes if plan.variant != GROUP_LANES and terms <= 128 else 1
    cdef int64_t most = min(MAX_RUN_TERMS // terms, plan.tuning.direct_pack_channels)
    if plan.variant == PIXEL_LANES and (ins > 2 * plan.tuning.pixel_pack_channels or axes[2].stride > 1):
        most = min(most, plan.tuning.pixel_pack_channels)
    plan.pack_ins = min(ins, balanced_size(ins, most // unit * unit, unit))
    plan.sums.is_long = <double>ins * plan.taps > MAX_RUN_TERMS * RUNS_PER_FLUSH
    for axis in range(3):
        alignment[axis] = axes[axis].stride if plan.pack.backward and few_phases else 1
    if plan.variant == PIXEL_LANES and plan.taps == 1:
        alignment[2] *= plan.simd.lanes * plan.microkernel.vectors
    begin_blocks(plan, plan.pack.backward, alignment)


cdef void lay_out_panels(Plan* plan) noexcept nogil:
    plan.panel = plan.chunk_outs
    if plan.variant != PIXEL_LANES:
        plan.panel = panel_size(plan, plan.chunk_outs, outs_per_vector(plan))
        plan.chunk_outs = round_up(plan.chunk_outs, plan.panel)
    count_chunks(plan)
    lay_out_filter(plan)


cdef void lay_out_phases(Plan* plan, int64_t images) noexcept nogil:
    # Each phase is summed at the pack's pitch, and its cells between the rows are thrown away.
    cdef Direct* direct = direct_of(plan)
    cdef int64_t rows = plan.chunk_outs * direct.inner_taps
    direct.phases = plan.block if direct.reads_in_place else plan.pack.layout
    direct.phases.step[CHANNEL] = padded_pitch(phase_span(plan, images) + 3 * CACHE_LINE)
    direct.phases.step[GROUP] = direct.phase_bytes = direct.phases.step[CHANNEL] * plan.chunk_outs
    plan.sums.size = direct.phase_bytes * phase_count(&plan.pack)
    plan.sums.at = add_buffer(&plan.local_bytes, plan.sums.size)
    direct.partials_at = add_buffer(&plan.local_bytes, rows * direct.phases.step[CHANNEL] if direct.row_axes else 0)
    direct.shifts_at = add_buffer(&plan.local_bytes, direct.inner_taps * sizeof(Term))


cdef void carve_image_scratch(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t extent[AXES]
    block_extent(plan, plan.pack_ins, extent)
    place_pack(plan, extent)
    direct.writes_in_place &= not (leaves_gaps(&plan.pack) or takes_pairs(plan))
    if direct.writes_in_place:
        plan.mode = plan.job.output.mode
    extent[CHANNEL] = plan.chunk_outs
    plan.sums.size = plan.block_bytes = lay_out(&plan.block, lane_order(plan), extent, plan.simd.lanes)
    # Also when it goes unused, so that the scratch needed does not depend on the result's address.
    plan.sums.at = plan.at.block = add_buffer(&plan.local_bytes, plan.block_bytes)
    cdef int64_t rows = pixels_of(extent)
    if plan.variant == PIXEL_LANES:
        rows = plan.chunk_outs * direct.inner_taps
        lay_out_phases(plan, extent[BATCH])
    if plan.sums.is_long:
        plan.sums.totals_at = add_buffer(&plan.local_bytes, plan.sums.size // size * sizeof(double))
    plan.at.a_rows = add_buffer(&plan.local_bytes, rows * sizeof(int64_t))
    plan.at.c_rows = add_buffer(&plan.local_bytes, rows * sizeof(int64_t))
    plan.at.taps = add_buffer(&plan.local_bytes, taps_per_phase(plan) * sizeof(Term))
    plan.at.terms = add_buffer(&plan.local_bytes, min(plan.pack_ins * plan.taps, <int64_t>MAX_RUN_TERMS) * sizeof(Term))
    if takes_pairs(plan):
        direct.spare_filter_at = add_buffer(&plan.local_bytes, plan.panel * plan.pack_ins * plan.taps * size)


cdef void plan_direct(Plan* plan, int64_t threads) noexcept nogil:
    begin_image(plan)
    cdef int64_t cell_bytes = plan.chunk_groups * plan.simd.real_bytes
    cdef int64_t max_outs = plan.tuning.direct_chunk_channels * (2 if plan.variant == PIXEL_LANES else 1)
    plan.chunk_outs = balanced_size(plan.outs, max_outs // plan.chunk_groups, outs_per_vector(plan))
    plan.footprint.per_source = plan.pack_ins * cell_bytes * (2 if takes_pairs(plan) else 1)
    plan.footprint.per_output = plan.chunk_outs * cell_bytes * direct_of(plan).inner_taps + sizeof(Term)
    fit_blocks(&plan.blocks, &plan.footprint, plan.tuning.direct_block_l2 * cache_size(2))
    parallelize_image(plan, threads, plan.chunk_groups, outs_per_vector(plan))
    lay_out_panels(plan)
    choose_in_place(plan)
    carve_image_scratch(plan)


cdef void plan_direct_fused_dx(Plan* plan, const int64_t* extent) noexcept nogil:
    begin_image(plan)
    memcpy(plan.blocks.extent, extent, sizeof(plan.blocks.extent))
    count_chunks(plan)
    lay_out_panels(plan)
    carve_image_scratch(plan)


cdef void cut_filter(Plan* plan, int64_t threads) noexcept nogil:
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t rows = plan.ins * plan.taps
    cdef int64_t per_vector = outs_per_vector(plan)
    cdef int64_t copies = 2 if takes_pairs(plan) else 1
    cdef int64_t alignment[3]
    plan.chunk_outs = balanced_size(plan.outs, tuning.direct_chunk_channels // plan.chunk_groups, per_vector)
    cdef int64_t row_bytes = plan.chunk_outs * plan.chunk_groups * size
    cdef int64_t max_rows = min(<int64_t>(tuning.direct_dw_sums_l2 * cache_size(2)) // row_bytes,
                                 tuning.direct_chunk_channels * plan.taps)
    # Whole lines of channels if they fit, else whole channels, else some of one channel's taps.
    cdef int64_t row_unit = plan.taps * (CACHE_LINE // size)
    if row_unit > 2 * max_rows or rows < 2 * row_unit:
        row_unit = plan.taps if plan.taps <= max_rows else 8
    plan.chunk_rows = min(rows, balanced_size(rows, max_rows, row_unit))

    alignment[:] = [1, 1, plan.simd.lanes if plan.taps == 1 else 1]
    begin_blocks(plan, False, alignment)
    plan.blocks.extent[BATCH] = plan.blocks.size[BATCH] = ceil_div(plan.blocks.size[BATCH], copies)
    plan.footprint.per_source = ceil_div(plan.chunk_rows, plan.taps) * plan.chunk_groups * size * copies
    plan.footprint.per_output = row_bytes * copies + sizeof(Term)
    fit_blocks(&plan.blocks, &plan.footprint, tuning.direct_dw_block_l2 * cache_size(2))
    split_sum(plan, <double>pixels_of(plan.blocks.size), ceil_div(plan.job.geometry.groups, plan.chunk_groups)
            * ceil_div(plan.outs, per_vector) * ceil_div(rows, row_unit))
    parallelize_dw(plan, threads, plan.chunk_groups, per_vector, row_unit)
    plan.panel = panel_size(plan, plan.chunk_outs, per_vector)
    plan.pack_ins = min(plan.ins, ceil_div(plan.chunk_rows, plan.taps) + (plan.chunk_rows % plan.taps != 0))


cdef void place_dy(Plan* plan, const int64_t* extent) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef const Strided* dy = &plan.job.dy.array
    shape_plain_pack(&direct.dy_pack, plan.job.geometry.axis)
    lay_out_pack(&direct.dy_pack, &plan.block, lane_order(plan), extent, plan.simd.lanes)
    if (plan.variant == CHANNEL_LANES and can_read_in_place(plan, &plan.job.dy) and dy.step[CHANNEL] == dy.itemsize
            and plan.outs % plan.simd.lanes == 0 and (dy.step[WIDTH] % 512 != 0 or plan.ins * plan.taps <= 128)):
        view_source_as_pack(&direct.dy_pack, &plan.job.dy)
    direct.dy_pack_at = add_buffer(&plan.local_bytes, direct.dy_pack.size + CACHE_LINE)
    if takes_pairs(plan):
        direct.second_dy_pack_at = add_buffer(&plan.local_bytes, direct.dy_pack.size + CACHE_LINE)


cdef void plan_direct_dw(Plan* plan, int64_t threads) noexcept nogil:
    # The sums are [row][out], with the output channels or the groups in the lanes.
    cdef const Strided* x = &plan.source.array
    cdef Sums* sums = &plan.sums
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t extent[AXES]
    choose_microkernel(plan)
    cut_filter(plan, threads)
    plan.is_memory_bound = (plan.variant == CHANNEL_LANES and not takes_pairs(plan) and chunks_of(plan) == 1
                       and plan.ins * plan.taps <= plan.tuning.memory_bound_products)
    # Pixels a multiple of many lines apart crowd L1's sets, which packing avoids.
    direct_of(plan).reads_in_place = (is_pointwise(plan) and plan.variant == CHANNEL_LANES
                                      and can_read_in_place(plan, plan.source) and x.step[CHANNEL] == size
                                      and x.step[WIDTH] % 1024 != 0)
    block_extent(plan, plan.pack_ins, extent)
    place_pack(plan, extent)
    extent[CHANNEL] = plan.chunk_outs
    place_dy(plan, extent)
    sums.blocks_per_flush = clamp(RUNS_PER_FLUSH * 256 // pixels_of(plan.blocks.extent), 1, RUNS_PER_FLUSH)
    sums.layout.step[GROUP] = size if plan.variant == GROUP_LANES else 0
    sums.layout.step[OUT] = size * plan.chunk_groups
    sums.layout.step[WIDTH] = padded_pitch(sums.layout.step[OUT] * plan.chunk_outs)
    sums.size = sums.layout.step[WIDTH] * plan.chunk_rows
    sums.at = add_buffer(&plan.local_bytes, sums.size)
    plan.at.a_rows = add_buffer(&plan.local_bytes, plan.chunk_rows * sizeof(int64_t))
    plan.at.c_rows = add_buffer(&plan.local_bytes, plan.chunk_rows * sizeof(int64_t))
    plan.at.terms = add_buffer(&plan.local_bytes, pixels_of(extent) * sizeof(Term))
