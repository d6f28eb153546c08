"""Plans the direct convolution: what goes in the lanes, the size of a block, and the scratch."""

from libc.stdint cimport uintptr_t

from convgrad._core.problem cimport BFLOAT16, Axis
from convgrad._cpu.conv.epilogue cimport is_plain
from convgrad._cpu.conv.gemm cimport borrow_layout, can_borrow, is_pointwise, panel_size
from convgrad._cpu.conv.plan cimport (
    CHANNEL_LANES, FOLD_RUNS, GROUP_LANES, PIXEL_LANES, RUN_TERMS, begin_blocks, block_extent, count_chunks, cut_sum,
    share_filter, share_image,
)
from convgrad._cpu.kernels.leaves cimport DOT, LANEWISE, Leaves, Term
from convgrad._cpu.runtime.integers cimport LINE, carve, ceil_div, clamp, even_size, gcd, odd_lines, round_up
from convgrad._cpu.runtime.processor cimport cache_size, dot_tile
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport lay_out_pack, leaves_gaps, phase_count, shape_pack, shape_plain_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, GROUPS_ADJACENT, OUT, PLANAR, WIDTH, Order, Strided,
    is_planar, lay_out, pixels_of, real_kind, vector_bytes,
)

cdef enum:
    CHUNK_CHANNELS = 256  # enough to pay for packing the other operand
    MOST_PHASES = 256  # up to which a block of dx holds each of them equally often
    MOST_PIXEL_PHASES = 1024  # pixel lanes hold a few lines of sums for each


cdef inline double filled_share(double count, int64_t lanes) noexcept nogil:
    return count / round_up(<int64_t>min(count, 1e9), lanes) if count < 1e9 else 1


cdef bint prefers_groups(const Plan* plan) noexcept nogil:
    cdef int64_t lanes = plan.leaves.lanes
    cdef int64_t groups = plan.job.geometry.groups
    return 2 * groups >= lanes and 0.8 * filled_share(groups, lanes) > filled_share(plan.outs, lanes)


cdef bint prefers_pixels(const Plan* plan) noexcept nogil:
    # Compares the shares of the lanes that do useful work, less what unaligned loads and transposing cost.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t lanes = plan.leaves.lanes
    cdef double terms = <double>plan.ins * plan.taps / (axes[0].stride if plan.pack.backward else 1)
    cdef double halo = <double>(axes[2].kernel - 1) * axes[2].dilation / axes[2].stride
    cdef double plane = axes[1].output * (axes[2].output + halo) - halo
    cdef double pixels = axes[2].output / (axes[2].output + halo) * filled_share(plane, lanes)
    cdef double channels = filled_share(plan.outs, lanes)
    cdef double phases = 1
    cdef int axis
    for axis in range(3 if plan.pack.backward else 0):
        phases *= min(axes[axis].kernel, axes[axis].stride)
    if phases > MOST_PIXEL_PHASES:
        return False
    if 2 * plan.outs < lanes:
        return True
    if not is_planar(&plan.job.sink.array):
        return False
    if plan.taps == 1:
        pixels = filled_share(plane * axes[0].output * plan.job.geometry.batch, lanes)
    else:
        pixels *= 0.9  # for loads that straddle lines
    if axes[0].stride * axes[1].stride > 1 or axes[2].stride > 1:
        pixels *= 0.9  # for splitting the phases
    return pixels > channels * terms / (terms + 8)


cdef double dot_gain(const Plan* plan) noexcept nogil:
    # How much faster the bfloat16 tile is than widening: it takes two terms at once, from the two halves
    # of the input channels or, for dw, of the batch. The fused unit's dy is wider than bfloat16.
    cdef int64_t summed = plan.job.geometry.batch if plan.for_filter else plan.ins
    if plan.job.kind != BFLOAT16 or not dot_tile() or plan.job.dy.norm or prefers_groups(plan):
        return 1
    return <double>summed / ceil_div(summed, 2)


cdef void choose_product(Plan* plan) noexcept nogil:
    if plan.algorithm == GROUP_LANES:
        plan.product, plan.tile = LANEWISE, plan.leaves.tile[<int>LANEWISE]
        plan.chunk_groups = plan.leaves.lanes
    elif dot_gain(plan) > 1.3:
        plan.product, plan.tile = DOT, dot_tile()


cdef int64_t choose_row_axes(Plan* plan, int64_t terms) noexcept nogil:
    # Under pixel lanes, makes rows of the innermost taps until the tile is tall, as long as that leaves
    # its sums long. Returns how many taps that is.
    cdef const Axis* conv
    cdef int64_t inner = 1
    cdef int64_t taps
    while plan.algorithm == PIXEL_LANES and plan.row_axes < 2 and plan.outs <= 2:
        conv = &plan.job.geometry.axis[2 - plan.row_axes]
        taps = ceil_div(conv.kernel, conv.stride)
        if (conv.dilation > 1 or conv.stride > (4 if plan.pack.backward else 1) or not 1 < taps <= 16
            or terms < 24 * inner * taps):
            break
        inner *= taps
        plan.row_axes += 1
    return inner


cdef Order lane_order(const Plan* plan) noexcept nogil:
    if plan.algorithm == PIXEL_LANES:
        return PLANAR
    return GROUPS_ADJACENT if plan.algorithm == GROUP_LANES else CHANNELS_ADJACENT


cdef Order pack_order(const Plan* plan) noexcept nogil:
    # A pack that is only broadcast from keeps its source's order, so packing it transposes nothing.
    return PLANAR if plan.algorithm == CHANNEL_LANES and is_planar(&plan.source.array) else lane_order(plan)


cdef void place_pack(Plan* plan, const int64_t* extent) noexcept nogil:
    cdef Order order = pack_order(plan)
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, plan.algorithm == PIXEL_LANES, extent)
    lay_out_pack(&plan.pack, &plan.block, order, extent, 1 if order == CHANNELS_ADJACENT else plan.leaves.lanes)
    plan.pack.padded_lanes = order == GROUPS_ADJACENT
    if plan.reads_in_place:
        borrow_layout(&plan.pack, plan.source)
    plan.at.pack = carve(&plan.own_bytes, plan.pack.size + 3 * LINE)
    if plan.product == DOT:
        plan.at.second_pack = carve(&plan.own_bytes, plan.pack.size + LINE)


cdef bint has_whole_rows(const Plan* plan, const Strided* array) noexcept nogil:
    # Whether a block of pixel lanes is a whole number of vectors that lie side by side in the array.
    cdef const int64_t* size = plan.blocks.size
    return (array.step[WIDTH] == array.itemsize and size[WIDTH] % plan.leaves.lanes == 0
            and pixels_of(plan.blocks.extent) == plan.blocks.extent[WIDTH] and plan.job.geometry.axis[2].stride == 1)


cdef inline bint crowds_sets(int64_t step) noexcept nogil:
    # Rows this far apart share a few of L2's sets.
    return step % 8192 == 0


cdef void choose_in_place(Plan* plan) noexcept nogil:
    cdef const Strided* source = &plan.source.array
    cdef const Strided* result = &plan.job.sink.array
    cdef int64_t vector = vector_bytes(plan.leaves)
    cdef int axis
    plan.reads_in_place = is_pointwise(plan) and can_borrow(plan, plan.source)
    plan.writes_in_place = (is_plain(&plan.job.sink) and result.kind == real_kind(plan.leaves)
                            and plan.pack_ins * plan.taps <= RUN_TERMS and plan.ins <= plan.pack_ins
                            and <uintptr_t>result.data % vector == 0)
    if plan.algorithm == PIXEL_LANES:
        plan.reads_in_place &= has_whole_rows(plan, source) and not crowds_sets(source.step[CHANNEL])
        plan.writes_in_place &= is_pointwise(plan) and has_whole_rows(plan, result)
    else:
        plan.reads_in_place &= plan.algorithm == CHANNEL_LANES and source.step[CHANNEL] == source.itemsize
        plan.writes_in_place &= (plan.algorithm == CHANNEL_LANES and result.step[CHANNEL] == result.itemsize
                                 and plan.outs % plan.leaves.lanes == 0)
    for axis in range(AXES):
        if axis != (WIDTH if plan.algorithm == PIXEL_LANES else CHANNEL) and result.step[axis] % vector:
            plan.writes_in_place = False


cdef void lay_out_filter(Plan* plan, int64_t ins) noexcept nogil:
    # Pixel lanes: [out][in][tap], one row for each of the tile's. Otherwise panels of [in][tap][out],
    # where an entry is a vector of groups under group lanes.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef Strided* filter = &plan.filter
    cdef int64_t size = filter.itemsize
    cdef int axis
    if plan.algorithm == GROUP_LANES:
        filter.step[GROUP] = size
        size *= plan.leaves.lanes
    if plan.algorithm != PIXEL_LANES:
        filter.step[OUT] = size
        size *= plan.panel
    for axis in range(2, -1, -1):
        filter.step[DEPTH + axis] = size
        size *= axes[axis].kernel
    filter.step[CHANNEL] = size
    size *= ins
    if plan.algorithm == PIXEL_LANES:
        filter.step[OUT] = odd_lines(size) if size > 8 * LINE else size
        size = filter.step[OUT] * plan.panel
    plan.panel_bytes = size
    cdef int64_t panels = plan.group_chunks * ceil_div(plan.outs, plan.panel)
    plan.filter_pieces = panels * ceil_div(ins, plan.pack_ins)
    plan.shared_bytes = panels * plan.panel_bytes + LINE


cdef int64_t phase_span(const Plan* plan, int64_t images) noexcept nogil:
    # The bytes of one channel's sums under pixel lanes. The last halo is needed only where taps are rows.
    cdef int64_t span = plan.phases.step[BATCH] * images
    cdef int axis
    for axis in range(3 - plan.row_axes):
        span -= plan.pack.axis[axis].halo * plan.phases.step[DEPTH + axis]
    return span


cdef void plan_direct(Plan* plan, int64_t threads, const int64_t* given_extent) noexcept nogil:
    # With `given_extent`, another pass will hand over blocks of at most that size, with all their channels.
    cdef const Leaves* leaves = plan.leaves
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t size = leaves.real_bytes
    cdef int64_t phase_taps = 1
    cdef int64_t quantum[3]
    cdef int64_t extent[AXES]
    cdef int axis
    plan.algorithm = GROUP_LANES if prefers_groups(plan) else PIXEL_LANES if prefers_pixels(plan) else CHANNEL_LANES
    choose_product(plan)
    cdef int64_t per_vector = leaves.lanes if plan.algorithm == CHANNEL_LANES else 1
    cdef int64_t ins = ceil_div(plan.ins, 2) if plan.product == DOT else plan.ins
    cdef bint few_phases = <double>axes[0].stride * axes[1].stride * axes[2].stride <= MOST_PHASES
    for axis in range(3):
        quantum[axis] = axes[axis].stride if plan.pack.backward and few_phases else 1
        phase_taps *= ceil_div(axes[axis].kernel, axes[axis].stride // gcd(axes[axis].stride, axes[axis].dilation)
                               if plan.pack.backward else 1)
    if plan.algorithm == PIXEL_LANES and plan.taps == 1:
        quantum[2] *= leaves.lanes * leaves.tile_vectors
    cdef int64_t inner_taps = choose_row_axes(plan, ins * phase_taps)
    phase_taps //= inner_taps
    # A pack takes one run's worth of channels, but a whole line of them while that is still small.
    cdef int64_t unit = LINE // size if plan.algorithm != GROUP_LANES and phase_taps <= 128 else 1
    cdef int64_t most = min(RUN_TERMS // phase_taps, 512)
    if plan.algorithm == PIXEL_LANES and (ins > 256 or axes[2].stride > 1):
        most = min(most, 128)  # a panel of the pack then stays in L1
    plan.pack_ins = min(ins, even_size(ins, most // unit * unit, unit))
    plan.long_sums = <double>ins * plan.taps > RUN_TERMS * FOLD_RUNS
    if not given_extent:
        plan.chunk_outs = even_size(plan.outs, CHUNK_CHANNELS * (2 if plan.algorithm == PIXEL_LANES else 1)
                                    // plan.chunk_groups, per_vector)

    begin_blocks(plan, plan.pack.backward, quantum)
    plan.footprint.per_source = plan.pack_ins * plan.chunk_groups * size * (2 if plan.product == DOT else 1)
    plan.footprint.per_output = plan.chunk_outs * plan.chunk_groups * size * inner_taps + sizeof(Term)
    if given_extent:
        for axis in range(AXES):
            plan.blocks.extent[axis] = given_extent[axis]
        count_chunks(plan)
    else:
        fit_blocks(&plan.blocks, &plan.footprint, 0.5 * cache_size(2))
        share_image(plan, threads, plan.chunk_groups, per_vector)
    if plan.algorithm == PIXEL_LANES:
        plan.panel = plan.chunk_outs
    else:
        plan.panel = panel_size(leaves, plan.chunk_outs, per_vector)
        plan.chunk_outs = round_up(plan.chunk_outs, plan.panel)
        count_chunks(plan)
    lay_out_filter(plan, ins)
    if not given_extent:
        choose_in_place(plan)

    block_extent(plan, plan.pack_ins, extent)
    place_pack(plan, extent)
    plan.writes_in_place &= not (leaves_gaps(&plan.pack) or plan.product == DOT)
    if plan.writes_in_place:
        plan.mode = plan.job.sink.mode
    extent[CHANNEL] = plan.chunk_outs
    plan.block_bytes = lay_out(&plan.block, lane_order(plan), extent, leaves.lanes)
    # Also when it goes unused, so that the scratch needed does not depend on the result's address.
    plan.at.block = carve(&plan.own_bytes, plan.block_bytes)
    cdef int64_t summed_bytes = plan.block_bytes
    cdef int64_t rows = pixels_of(extent)
    if plan.algorithm == PIXEL_LANES:
        # Each phase is summed at the pack's pitch, and its cells between the rows are thrown away.
        rows = plan.chunk_outs * inner_taps
        plan.phases = plan.block if plan.reads_in_place else plan.pack.layout
        plan.phases.step[CHANNEL] = odd_lines(phase_span(plan, extent[BATCH]) + 3 * LINE)
        plan.phases.step[GROUP] = plan.phase_bytes = plan.phases.step[CHANNEL] * plan.chunk_outs
        summed_bytes = plan.phase_bytes * phase_count(&plan.pack)
        plan.at.phases = carve(&plan.own_bytes, summed_bytes)
        plan.at.results = carve(&plan.own_bytes, rows * plan.phases.step[CHANNEL] if plan.row_axes else 0)
        plan.at.shifts = carve(&plan.own_bytes, inner_taps * sizeof(Term))
    plan.sums_bytes = summed_bytes
    if plan.long_sums:
        plan.at.totals = carve(&plan.own_bytes, summed_bytes // size * sizeof(double))
    plan.at.a_rows = carve(&plan.own_bytes, rows * sizeof(int64_t))
    plan.at.c_rows = carve(&plan.own_bytes, rows * sizeof(int64_t))
    plan.at.taps = carve(&plan.own_bytes, phase_taps * inner_taps * sizeof(Term))
    plan.at.terms = carve(&plan.own_bytes, min(plan.pack_ins * plan.taps, <int64_t>RUN_TERMS) * sizeof(Term))
    if plan.product == DOT:
        plan.at.filter = carve(&plan.own_bytes, plan.panel * plan.pack_ins * plan.taps * size)


cdef void plan_direct_filter(Plan* plan, int64_t threads) noexcept nogil:
    # The sums are [row][out], with the output channels or the groups in the lanes.
    cdef const Leaves* leaves = plan.leaves
    cdef const Strided* dy = &plan.job.dy.array
    cdef int64_t size = leaves.real_bytes
    cdef int64_t rows = plan.ins * plan.taps
    cdef int64_t quantum[3]
    cdef int64_t extent[AXES]
    quantum[:] = [1, 1, leaves.lanes if plan.taps == 1 else 1]
    plan.algorithm = GROUP_LANES if prefers_groups(plan) else CHANNEL_LANES
    choose_product(plan)
    cdef int64_t per_vector = leaves.lanes if plan.algorithm == CHANNEL_LANES else 1
    plan.chunk_outs = even_size(plan.outs, CHUNK_CHANNELS // plan.chunk_groups, per_vector)
    cdef int64_t row_bytes = plan.chunk_outs * plan.chunk_groups * size
    cdef int64_t most_rows = min(<int64_t>(0.3 * cache_size(2)) // row_bytes, CHUNK_CHANNELS * plan.taps)
    # Whole lines of channels if they fit, else whole channels, else some of one channel's taps.
    cdef int64_t row_unit = plan.taps * (LINE // size)
    if row_unit > 2 * most_rows or rows < 2 * row_unit:
        row_unit = plan.taps if plan.taps <= most_rows else 8
    plan.chunk_rows = min(rows, even_size(rows, most_rows, row_unit))

    begin_blocks(plan, False, quantum)
    if plan.product == DOT:
        plan.blocks.extent[BATCH] = plan.blocks.size[BATCH] = ceil_div(plan.blocks.size[BATCH], 2)
    cdef int64_t copies = 2 if plan.product == DOT else 1
    plan.footprint.per_source = ceil_div(plan.chunk_rows, plan.taps) * plan.chunk_groups * size * copies
    plan.footprint.per_output = row_bytes * copies + sizeof(Term)
    fit_blocks(&plan.blocks, &plan.footprint, 0.3 * cache_size(2))
    cut_sum(plan, <double>pixels_of(plan.blocks.size), ceil_div(plan.job.geometry.groups, plan.chunk_groups)
            * ceil_div(plan.outs, per_vector) * ceil_div(rows, row_unit))
    share_filter(plan, threads, plan.chunk_groups, per_vector, row_unit)
    plan.panel = panel_size(leaves, plan.chunk_outs, per_vector)
    plan.pack_ins = min(plan.ins, ceil_div(plan.chunk_rows, plan.taps) + (plan.chunk_rows % plan.taps != 0))
    plan.stretch = clamp(FOLD_RUNS * 256 // pixels_of(plan.blocks.extent), 1, FOLD_RUNS)

    cdef bint pointwise = is_pointwise(plan) and plan.algorithm == CHANNEL_LANES
    # Pixels a multiple of many lines apart crowd L1's sets, which packing avoids.
    plan.reads_in_place = (pointwise and can_borrow(plan, plan.source)
                           and plan.source.array.step[CHANNEL] == size and plan.source.array.step[WIDTH] % 1024 != 0)
    block_extent(plan, plan.pack_ins, extent)
    place_pack(plan, extent)
    extent[CHANNEL] = plan.chunk_outs
    shape_plain_pack(&plan.dy_pack, plan.job.geometry.axis)
    lay_out_pack(&plan.dy_pack, &plan.block, lane_order(plan), extent, leaves.lanes)
    if (plan.algorithm == CHANNEL_LANES and can_borrow(plan, &plan.job.dy) and dy.step[CHANNEL] == size
        and plan.outs % leaves.lanes == 0 and (dy.step[WIDTH] % 512 != 0 or rows <= 128)):
        borrow_layout(&plan.dy_pack, &plan.job.dy)
    plan.at.dy_pack = carve(&plan.own_bytes, plan.dy_pack.size + LINE)
    if plan.product == DOT:
        plan.at.second_dy_pack = carve(&plan.own_bytes, plan.dy_pack.size + LINE)
    plan.sums.step[GROUP] = size if plan.algorithm == GROUP_LANES else 0
    plan.sums.step[OUT] = size * plan.chunk_groups
    plan.sums.step[WIDTH] = odd_lines(plan.sums.step[OUT] * plan.chunk_outs)
    plan.sums_bytes = plan.sums.step[WIDTH] * plan.chunk_rows
    plan.at.sums = carve(&plan.own_bytes, plan.sums_bytes)
    plan.at.a_rows = carve(&plan.own_bytes, plan.chunk_rows * sizeof(int64_t))
    plan.at.c_rows = carve(&plan.own_bytes, plan.chunk_rows * sizeof(int64_t))
    plan.at.terms = carve(&plan.own_bytes, pixels_of(extent) * sizeof(Term))
