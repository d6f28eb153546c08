"""Winograd's tiles: what a scheme costs, where the tiles of a block lie, and their transforms.

One or two axes are transformed; the taps of the others are summed between the transforms. Under dilation
d a tile takes every d-th pixel, so d tiles interleave. Transformed operands are
[slot][batch][depth][height][width][channel], counted in tiles, and stay float32 for 16-bit data.
"""

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.plan cimport begin_blocks, block_extent
from convgrad._cpu.kernels.leaves cimport F2X2_3X3, F2X2_5X5, F2_5, F4X4_3X3, F4_3, FROM_FILTER, TO_OUTPUT, Transform
from convgrad._cpu.runtime.integers cimport LINE, carve, ceil_div, odd_lines, round_up
from convgrad._cpu.tensor.pack cimport lay_out_pack, shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, HEIGHT, OUT, WIDTH, lay_out, packed_array,
)

cdef enum:
    MOST_SUMMED_TAPS = 32


cdef inline int64_t taps_of(Scheme scheme) noexcept nogil:
    return 5 if scheme == F2X2_5X5 or scheme == F2_5 else 3


cdef inline int64_t points_of(Scheme scheme) noexcept nogil:
    return 4 if scheme == F2X2_3X3 else 6


cdef bint fit_scheme(const Plan* plan, Scheme scheme) noexcept nogil:
    # Gives the scheme the innermost axes that have its number of taps.
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef bint flat = not (scheme == F4X4_3X3 or scheme == F2X2_3X3 or scheme == F2X2_5X5)
    cdef int axis
    tiling.down, tiling.across, tiling.positions, tiling.summed_taps = -1, -1, 1, 1
    tiling.points = points_of(scheme)
    tiling.slots = tiling.points + (2 if (scheme == F4X4_3X3 or scheme == F4_3) and not plan.for_filter else 0)
    for axis in range(2, -1, -1):
        tiling.size[axis] = 1
        if axes[axis].kernel == taps_of(scheme) and (tiling.across < 0 or (tiling.down < 0 and not flat)):
            tiling.size[axis] = points_of(scheme) - taps_of(scheme) + 1
            tiling.positions *= points_of(scheme)
            if tiling.across < 0:
                tiling.across = axis
            else:
                tiling.down = axis
        else:
            tiling.summed_taps *= axes[axis].kernel
    return tiling.across >= 0 and (flat or tiling.down >= 0) and tiling.summed_taps <= MOST_SUMMED_TAPS


cdef inline int64_t span_of(const Plan* plan, int axis) noexcept nogil:
    # The pixels that one set of interleaved tiles covers.
    return tiling_of(plan).size[axis] * plan.job.geometry.axis[axis].dilation if tiling_of(plan).size[axis] > 1 else 1


cdef double tile_count(const Plan* plan) noexcept nogil:
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double tiles = plan.job.geometry.batch
    cdef int axis
    for axis in range(3):
        tiles *= round_up(axes[axis].input if plan.pack.backward else axes[axis].output,
                          span_of(plan, axis)) // tiling_of(plan).size[axis]
    return tiles


cdef double scheme_cycles(const Plan* plan) noexcept nogil:
    # For a group, under the scheme that was fitted last.
    cdef double in_vectors = ceil_div(plan.ins, plan.leaves.lanes)
    cdef double out_vectors = ceil_div(plan.outs, plan.leaves.lanes)
    cdef double weights = plan.ins * out_vectors * tiling_of(plan).summed_taps
    cdef double per_tile = weights / 2 + plan.tuning.transform_cycles * (in_vectors + out_vectors)
    return plan.tuning.winograd_start_cycles + tiling_of(plan).positions * (
        tile_count(plan) * per_tile + plan.tuning.filter_transform_cycles * weights)


cdef void adopt_scheme(Plan* plan) noexcept nogil:
    fit_scheme(plan, <Scheme>plan.variant)
    plan.cycles = scheme_cycles(plan) * plan.job.geometry.groups


cdef void begin_tiled_blocks(Plan* plan) noexcept nogil:
    cdef int64_t quantum[3]
    cdef int axis
    for axis in range(3):
        quantum[axis] = span_of(plan, axis)
    begin_blocks(plan, plan.pack.backward, quantum)
    for axis in range(3):
        if tiling_of(plan).size[axis] > 1:
            plan.footprint.halo[axis] /= 8  # it is only copied; a summed axis's halo is transformed too


cdef Box whole_tiles(const Plan* plan, const Box* box) noexcept nogil:
    cdef Box rounded = box[0]
    cdef int axis
    for axis in range(3):
        rounded.count[DEPTH + axis] = round_up(box.count[DEPTH + axis], span_of(plan, axis))
    return rounded


cdef void count_tiles(const Plan* plan, const int64_t* pixels, bint with_halo, int64_t* tiles) noexcept nogil:
    # `pixels` are whole tiles. The source has a halo along the summed axes.
    cdef int axis
    for axis in range(AXES):
        tiles[axis] = pixels[axis]
    for axis in range(3):
        tiles[DEPTH + axis] //= tiling_of(plan).size[axis]
        if with_halo and tiling_of(plan).size[axis] == 1:
            tiles[DEPTH + axis] += plan.pack.axis[axis].halo


cdef void lay_out_tiles(Plan* plan, int64_t pack_channels, int64_t ins, int64_t outs) noexcept nogil:
    # Places the pack, and the transformed source and result of a block, with these many channels.
    cdef Tiling* tiling = tiling_of(plan)
    cdef int64_t lanes = plan.leaves.lanes
    cdef int64_t tiles[AXES]
    cdef int64_t endless[AXES]
    cdef Box box
    cdef int axis
    for axis in range(AXES):
        endless[axis] = 1 << 20  # so that each axis is one segment
    block_extent(plan, pack_channels, box.count)
    box = whole_tiles(plan, &box)
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, False, endless)
    plan.at.pack = carve(
        &plan.own_bytes, lay_out_pack(&plan.pack, &plan.block, CHANNELS_ADJACENT, box.count, lanes) + LINE)
    tiling.sources = tiling.results = packed_array(plan.leaves, NULL)
    box.count[CHANNEL] = ins
    count_tiles(plan, box.count, True, tiles)
    tiling.source_step = odd_lines(lay_out(&tiling.sources, CHANNELS_ADJACENT, tiles, lanes))
    box.count[CHANNEL] = outs
    count_tiles(plan, box.count, False, tiles)
    tiling.result_step = odd_lines(lay_out(&tiling.results, CHANNELS_ADJACENT, tiles, lanes))
    if tiling.slots > tiling.points and tiling.summed_taps > 1:
        # Whole and split tiles may then read the same source, so it is kept in both forms.
        tiling.split_sources = (slot_of(plan, tiling.positions - 1) + 1) * tiling.source_step
    tiling.sources_at = carve(&plan.own_bytes, tiling.split_sources + slot_count(tiling) * tiling.source_step)
    tiling.results_at = carve(&plan.own_bytes, slot_count(tiling) * tiling.result_step)


cdef inline void aim(Transform* task, bint transforms, int64_t down, int64_t across, int64_t slots,
                     int64_t position_step) noexcept nogil:
    # Sets the steps, for a task that goes into the transformed domain or out of it.
    cdef int64_t row_step = slots * position_step
    task.split = False
    if transforms:
        task.from_row, task.from_column, task.to_row, task.to_column = down, across, row_step, position_step
    else:
        task.from_row, task.from_column, task.to_row, task.to_column = row_step, position_step, down, across


cdef bint transform_tiles(const Plan* plan, Stage stage, const Strided* pixels, const Strided* tiles,
                          int64_t position_step, const int64_t* count, const Route* routes) noexcept nogil:
    # `count` is in tiles and channels. Without `routes` all are whole.
    # Returns False if a result of TO_OUTPUT is not finite.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int down = max(tiling.down, 0)
    cdef int across = tiling.across
    cdef bint finite = True
    cdef int64_t image, deep, row, column
    cdef char* pixel_row
    cdef char* tile_row
    cdef Route route
    cdef Transform task
    task.vectors = ceil_div(count[CHANNEL], plan.leaves.lanes)
    aim(&task, stage != TO_OUTPUT, pixels.step[DEPTH + down] * axes[down].dilation,
        pixels.step[DEPTH + across] * axes[across].dilation, tiling.slots, position_step)
    for image in range(count[BATCH]):
        for deep in range(count[DEPTH]):
            for row in range(count[HEIGHT]):
                pixel_row = (pixels.data + image * pixels.step[BATCH] + tile_corner(plan, 0, deep) * pixels.step[DEPTH]
                             + tile_corner(plan, 1, row) * pixels.step[HEIGHT])
                tile_row = tiles.data + image * tiles.step[BATCH] + deep * tiles.step[DEPTH] + row * tiles.step[HEIGHT]
                for column in range(count[WIDTH]):
                    task.source = pixel_row + tile_corner(plan, 2, column) * pixels.step[WIDTH]
                    task.to = tile_row + column * tiles.step[WIDTH]
                    if routes:
                        route, routes = routes[0], routes + 1
                        if route.way == SKIPPED:
                            continue
                        task.to, task.split = tiles.data + route.at, route.way == SPLIT
                    if stage == TO_OUTPUT:
                        task.source, task.to = task.to, <char*>task.source
                    finite &= plan.leaves.transform(&task, <Scheme>plan.variant, stage)
    return finite


cdef int64_t summed_offset(const Plan* plan, int64_t tap, const Strided* array, bint in_source) noexcept nogil:
    cdef const Axis* conv
    cdef int64_t offset = 0
    cdef int64_t index
    cdef int axis
    for axis in range(2, -1, -1):
        conv = &plan.job.geometry.axis[axis]
        if tiling_of(plan).size[axis] == 1 and conv.kernel > 1:
            index, tap = tap % conv.kernel, tap // conv.kernel
            if in_source:
                index = (conv.kernel - 1 - index if plan.pack.backward else index) * conv.dilation
            offset += index * array.step[DEPTH + axis]
    return offset


cdef int64_t summed_tap_offset(const Plan* plan, int64_t tap) noexcept nogil:
    # Where a summed tap reads in the transformed source.
    return summed_offset(plan, tap, &tiling_of(plan).sources, True)


cdef Strided taps_array(const Plan* plan, char* data, int64_t row_bytes) noexcept nogil:
    # An untransformed filter as [in][tap][out].
    cdef Strided array = packed_array(plan.leaves, data)
    cdef int axis
    array.step[OUT] = array.itemsize
    for axis in range(2, -1, -1):
        array.step[DEPTH + axis] = row_bytes
        row_bytes *= plan.job.geometry.axis[axis].kernel
    array.step[CHANNEL] = row_bytes
    return array


cdef void transform_taps(const Plan* plan, Stage stage, const Strided* taps, char* transformed, int64_t channels,
                         int64_t outs) noexcept nogil:
    # Between a taps_array and [position][in][summed tap][out] with the same rows. dx takes the filter mirrored.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t row_bytes = taps.step[WIDTH]
    cdef int64_t down = taps.step[DEPTH + tiling.down] if tiling.down >= 0 else 0
    cdef int64_t across = taps.step[DEPTH + tiling.across]
    cdef char* corner = taps.data
    cdef char* plain
    cdef int64_t channel, tap, offset
    cdef Transform task
    if plan.pack.backward:
        corner += (taps_of(<Scheme>plan.variant) - 1) * (down + across)
        down, across = -down, -across
    task.vectors = ceil_div(outs, plan.leaves.lanes)
    aim(&task, stage == FROM_FILTER, down, across, tiling.points, tiling.filter_step)
    for tap in range(tiling.summed_taps):
        offset = summed_offset(plan, tap, taps, False)
        for channel in range(channels):
            plain = corner + channel * taps.step[CHANNEL] + offset
            task.source, task.to = plain, transformed + (channel * tiling.summed_taps + tap) * row_bytes
            if stage != FROM_FILTER:
                task.source, task.to = task.to, plain
            plan.leaves.transform(&task, <Scheme>plan.variant, stage)
