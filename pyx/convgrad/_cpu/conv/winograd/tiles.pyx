"""Winograd's tiles: what a scheme costs, where the tiles of a block lie, and their transforms.

One or two axes are transformed, each as one or more parts; the taps of the others are summed between the transforms.
Under dilation d a tile takes every d-th pixel, so d tiles interleave. Transformed operands are
[slot][batch][depth][height][width][channel], counted in tiles, and stay float32 for 16-bit data.
"""

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.plan cimport begin_blocks, block_extent
from convgrad._cpu.conv.roofline cimport FMAS_PER_CYCLE, vectors_for_outs
from convgrad._cpu.conv.winograd.decomposition cimport Part, cut_axis
from convgrad._cpu.kernels.simd cimport FROM_FILTER, FROM_INPUT, TO_OUTPUT, Transform
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, ceil_div, padded_pitch, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.pack cimport lay_out_pack, shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, HEIGHT, OUT, WIDTH, array_in, lay_out, real_array, vector_bytes,
)

cdef enum:
    MAX_SUMMED_TAPS = 32


cdef inline bint takes_axis(Scheme scheme, const Axis* conv) noexcept nogil:
    # Parts of F(4, r) would each need a way to split, and have too many positions to be faster.
    if scheme == F2X2_3X3 or scheme == F2_5:
        return conv.kernel > conv.stride and (conv.stride == 1 or conv.dilation == 1)
    return conv.stride == 1 and conv.kernel == (5 if scheme == F2X2_5X5 else 3)


cdef bint fit_scheme(const Plan* plan, Scheme scheme) noexcept nogil:
    # Gives the scheme the innermost axes that it can take.
    cdef Tiling* tiling = tiling_of(plan)
    cdef bint flat = scheme == F4_3 or scheme == F2_5
    cdef int longest = 5 if scheme == F2X2_5X5 or scheme == F2_5 else 3
    cdef int side = 1
    cdef const Axis* conv
    cdef int axis
    tiling.down, tiling.across, tiling.positions, tiling.summed_taps = -1, -1, 1, 1
    tiling.outputs = 4 if scheme == F4X4_3X3 or scheme == F4_3 else 2
    tiling.twins = 2 if tiling.outputs == 4 and not plan.for_dw else 0
    tiling.parts[0].count, tiling.parts[0].points, tiling.parts[0].each[0] = 1, 1, Part(0, 0, 0, 0, 0, False)
    for axis in range(2, -1, -1):
        conv = &plan.job.geometry.axis[axis]
        tiling.size[axis] = tiling.advance[axis] = 1
        if (side >= flat and takes_axis(scheme, conv)
                and cut_axis(&tiling.parts[side], conv, plan.pack.backward, tiling.outputs, longest)):
            tiling.size[axis] = tiling.outputs * (conv.stride if plan.pack.backward else 1)
            tiling.advance[axis] = tiling.outputs * (1 if plan.pack.backward else conv.stride)
            tiling.positions *= tiling.parts[side].points
            if side:
                tiling.across = axis
            else:
                tiling.down = axis
            side -= 1
        elif conv.stride > 1:
            return False
        else:
            tiling.summed_taps *= conv.kernel
    return side < flat and tiling.summed_taps <= MAX_SUMMED_TAPS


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
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const Tuning* tuning = plan.tuning
    cdef double in_vectors = ceil_div(plan.ins, plan.simd.lanes)
    cdef double out_vectors = ceil_div(plan.outs, plan.simd.lanes)
    cdef double weights = plan.ins * out_vectors * tiling.summed_taps
    cdef bint is_far = tiling.positions * weights * vector_bytes(plan.simd) > cache_size(2)
    cdef double products = plan.ins * tiling.summed_taps * vectors_for_outs(plan) / FMAS_PER_CYCLE
    if is_far:
        products /= tuning.far_filter_speed
    cdef double transform = tuning.parted_transform_cycles if tiling.parts[0].count > 1 else tuning.transform_cycles
    cdef int axis
    for axis in range(3):
        if tiling.size[axis] == 1 and plan.job.geometry.axis[axis].kernel > 1:
            in_vectors *= plan.job.geometry.axis[axis].dilation  # each block transforms that axis's halo again
    return tuning.winograd_start_cycles + tiling.positions * (
        tile_count(plan) * (products + transform * (in_vectors + out_vectors))
        + tuning.filter_transform_cycles * weights)


cdef void adopt_scheme(Plan* plan) noexcept nogil:
    fit_scheme(plan, <Scheme>plan.variant)
    tiling_of(plan).gemm.microkernel = plan.simd.broadcast
    plan.cycles = scheme_cycles(plan) * plan.job.geometry.groups
    if is_parted(tiling_of(plan)):
        plan.remark = "in parts"


cdef void begin_tiled_blocks(Plan* plan) noexcept nogil:
    cdef int64_t alignment[3]
    cdef int axis
    for axis in range(3):
        alignment[axis] = span_of(plan, axis)
    begin_blocks(plan, plan.pack.backward, alignment)
    for axis in range(3):
        if tiling_of(plan).size[axis] > 1:
            plan.footprint.halo[axis] /= 8 * plan.footprint.density[axis]  # it is only copied, not transformed
            plan.footprint.density[axis] = 1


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
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t tiles[AXES]
    cdef int64_t endless[AXES]
    cdef Box box
    cdef int axis
    for axis in range(AXES):
        endless[axis] = 1 << 20  # so that each axis is one segment
    block_extent(plan, pack_channels, box.count)
    box = whole_tiles(plan, &box)
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, False, endless)
    plan.pack_at = add_buffer(
        &plan.local_bytes, lay_out_pack(&plan.pack, &plan.block, CHANNELS_ADJACENT, box.count, lanes) + CACHE_LINE)
    tiling.sources = tiling.results = real_array(plan.simd, NULL)
    box.count[CHANNEL] = ins
    count_tiles(plan, box.count, True, tiles)
    tiling.source_step = padded_pitch(lay_out(&tiling.sources, CHANNELS_ADJACENT, tiles, lanes))
    box.count[CHANNEL] = outs
    count_tiles(plan, box.count, False, tiles)
    tiling.result_step = padded_pitch(lay_out(&tiling.results, CHANNELS_ADJACENT, tiles, lanes))
    if tiling.twins and tiling.summed_taps > 1:
        # Whole and split tiles may then read the same source, so it is kept in both forms.
        tiling.split_sources = (slot_of(plan, tiling.positions - 1) + 1) * tiling.source_step
    tiling.sources_at = add_buffer(&plan.local_bytes, tiling.split_sources + slot_count(tiling) * tiling.source_step)
    tiling.results_at = add_buffer(&plan.local_bytes, slot_count(tiling) * tiling.result_step)


cdef inline void aim(Transform* args, const Tiling* tiling, const Part** parts, bint transforms, const int64_t* steps,
                     int64_t slots, int64_t position_step) noexcept nogil:
    # For a task that goes into the transformed domain or out of it. `parts` and `steps` are down and across.
    cdef int64_t slot_steps[2]
    cdef int row = parts[0].taps > parts[1].taps
    slot_steps[:] = [slots * position_step, position_step]
    cdef const int64_t* source = steps if transforms else &slot_steps[0]
    cdef const int64_t* to = &slot_steps[0] if transforms else steps
    args.from_row, args.from_column, args.to_row, args.to_column = source[row], source[1 - row], to[row], to[1 - row]
    args.outputs, args.row_taps, args.column_taps = tiling.outputs, parts[row].taps, parts[1 - row].taps
    args.split, args.adds = False, parts[0].adds or parts[1].adds


cdef inline int pick_parts(const Tiling* tiling, int index, const Part** parts) noexcept nogil:
    # One of the pairs of a part down and a part across. Returns how many there are.
    cdef int across = tiling.parts[1].count
    parts[0], parts[1] = &tiling.parts[0].each[index // across], &tiling.parts[1].each[index % across]
    return tiling.parts[0].count * across


cdef bint sweep_tiles(const Plan* plan, Stage stage, Transform args, const Strided* pixels, const Strided* tiles,
                      const int64_t* count, const Route* routes) noexcept nogil:
    cdef bint in_source = stage == FROM_INPUT
    cdef bint finite = True
    cdef int64_t image, deep, row, column
    cdef char* pixel_row
    cdef char* tile_row
    cdef Route route
    for image in range(count[BATCH]):
        for deep in range(count[DEPTH]):
            for row in range(count[HEIGHT]):
                pixel_row = (pixels.data + image * pixels.step[BATCH]
                             + tile_corner(plan, 0, deep, in_source) * pixels.step[DEPTH]
                             + tile_corner(plan, 1, row, in_source) * pixels.step[HEIGHT])
                tile_row = tiles.data + image * tiles.step[BATCH] + deep * tiles.step[DEPTH] + row * tiles.step[HEIGHT]
                for column in range(count[WIDTH]):
                    args.source = pixel_row + tile_corner(plan, 2, column, in_source) * pixels.step[WIDTH]
                    args.to = tile_row + column * tiles.step[WIDTH]
                    if routes:
                        route, routes = routes[0], routes + 1
                        if route.method == SKIPPED:
                            continue
                        args.to, args.split = tiles.data + route.at, route.method == SPLIT
                    if stage == TO_OUTPUT:
                        args.source, args.to = args.to, <char*>args.source
                    finite &= plan.simd.transform(&args, stage)
    return finite


cdef bint transform_tiles(const Plan* plan, Stage stage, const Strided* pixels, const Strided* tiles,
                          int64_t position_step, const int64_t* count, const Route* routes) noexcept nogil:
    # `count` is in tiles and channels. Without `routes` all are whole.
    # Returns False if a result of TO_OUTPUT is not finite.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const int64_t* spans = &tiling.advance[0] if stage == FROM_INPUT else &tiling.size[0]
    cdef const Part* parts[2]
    cdef int64_t steps[2]
    cdef Strided part_pixels, part_tiles
    cdef bint finite = True
    cdef int index, side, axis
    cdef Transform args
    args.vectors = ceil_div(count[CHANNEL], plan.simd.lanes)
    for index in range(pick_parts(tiling, 0, parts)):
        pick_parts(tiling, index, parts)
        part_pixels = pixels[0]
        part_tiles = array_in(tiles, tiles.data + (parts[0].point * row_slots(tiling) + parts[1].point) * position_step)
        for side in range(2):
            axis = tiling.across if side else max(tiling.down, 0)
            steps[side] = pixels.step[DEPTH + axis] * plan.job.geometry.axis[axis].dilation
            part_pixels.data += steps[side] * (parts[side].cell if stage == FROM_INPUT else parts[side].output)
            steps[side] *= spans[axis] // tiling.outputs
        aim(&args, tiling, parts, stage != TO_OUTPUT, steps, row_slots(tiling), position_step)
        finite &= sweep_tiles(plan, stage, args, &part_pixels, &part_tiles, count, routes)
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
    cdef Strided array = real_array(plan.simd, data)
    cdef int axis
    array.step[OUT] = array.itemsize
    for axis in range(2, -1, -1):
        array.step[DEPTH + axis] = row_bytes
        row_bytes *= plan.job.geometry.axis[axis].kernel
    array.step[CHANNEL] = row_bytes
    return array


cdef void sweep_taps(const Plan* plan, Stage stage, Transform args, const Strided* taps, char* transformed,
                     int64_t channels) noexcept nogil:
    cdef int64_t summed_taps = tiling_of(plan).summed_taps
    cdef int64_t channel, tap
    cdef char* plain
    for tap in range(summed_taps):
        plain = taps.data + summed_offset(plan, tap, taps, False)
        for channel in range(channels):
            args.source = plain + channel * taps.step[CHANNEL]
            args.to = transformed + (channel * summed_taps + tap) * taps.step[WIDTH]
            if stage != FROM_FILTER:
                args.source, args.to = args.to, <char*>args.source
            plan.simd.transform(&args, stage)


cdef void transform_taps(const Plan* plan, Stage stage, const Strided* taps, char* transformed, int64_t channels,
                         int64_t outs) noexcept nogil:
    # Between a taps_array and [position][in][summed tap][out] with the same rows. dx takes the filter mirrored.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t points = tiling.parts[1].points
    cdef const Part* parts[2]
    cdef int64_t steps[2]
    cdef Strided part_taps
    cdef int index, side, axis
    cdef Transform args
    args.vectors = ceil_div(outs, plan.simd.lanes)
    for index in range(pick_parts(tiling, 0, parts)):
        pick_parts(tiling, index, parts)
        part_taps = taps[0]
        for side in range(2):
            axis = tiling.across if side else max(tiling.down, 0)
            part_taps.data += parts[side].tap * taps.step[DEPTH + axis]
            steps[side] = taps.step[DEPTH + axis] * plan.job.geometry.axis[axis].stride
            steps[side] *= -1 if plan.pack.backward else 1
        aim(&args, tiling, parts, stage == FROM_FILTER, steps, points, tiling.filter_step)
        sweep_taps(plan, stage, args, &part_taps,
                   transformed + (parts[0].point * points + parts[1].point) * tiling.filter_step, channels)
