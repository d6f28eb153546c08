"""Winograd's tiles: how a scheme fits a layer, what it costs, where a block's tiles lie, and their transforms.

One or two axes are transformed, each as one or more parts. The taps of the other axes are summed in the GEMMs.

    transformed source and results    [slot][batch][depth][height][width][channel], with the axes counted in tiles
    transformed filter                [position][in][summed tap][out]

All three stay float32 for 16-bit data, since bfloat16 would break the bound on the error. tiles.pxd draws the slots.
"""

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.plan cimport begin_blocks, block_extent
from convgrad._cpu.conv.roofline cimport vectors_for_outs
from convgrad._cpu.conv.winograd.decomposition cimport Part, decompose_axis
from convgrad._cpu.kernels.simd cimport FROM_FILTER, FROM_INPUT, FROM_OUTPUT, TO_FILTER, TO_OUTPUT, Transform
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, ceil_div, padded_pitch, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.pack cimport lay_out_pack, shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, HEIGHT, OUT, WIDTH, array_in, lay_out, real_array, vector_bytes,
)

cdef enum:
    MAX_SUMMED_TAPS = 32
    # In sizing blocks, a cell of halo along a transformed axis counts this many times less than others. It is only
    # copied into the pack, and makes no tile of its own.
    HALO_DISCOUNT = 8
    UNLIMITED_EXTENT = 1 << 20  # pixels; for so long a block, a pack holds each axis as a single segment

# What a term of a single vector costs, as measured. It is more than in the direct sum, whose runs are longer.
cdef double ONE_VECTOR_FMAS = 2.5


# ---- Schemes

cdef inline bint takes_axis(Scheme scheme, const Axis* conv) noexcept nogil:
    # Only two schemes decompose. Parts of F(4, r) would each need a way to be subdivided, and have too many positions
    # to be faster.
    if scheme == F2X2_3X3 or scheme == F2_5:
        return conv.kernel > conv.stride and (conv.stride == 1 or conv.dilation == 1)
    return conv.stride == 1 and conv.kernel == (5 if scheme == F2X2_5X5 else 3)


cdef bint fit_scheme(const Plan* plan, Scheme scheme) noexcept nogil:
    # Gives the scheme the innermost axes that it can take, and fills the first section of the Tiling. Returns False if
    # it finds too few, or if the other axes have a stride or too many taps.
    require(scheme < SCHEME_COUNT)
    cdef Tiling* tiling = tiling_of(plan)
    cdef bint backward = plan.pack.backward
    cdef int last_side = ACROSS if scheme == F4_3 or scheme == F2_5 else DOWN
    cdef int taps = 5 if scheme == F2X2_5X5 or scheme == F2_5 else 3  # the r of F(m, r)
    cdef int side = ACROSS  # the next one that needs an axis
    cdef const Axis* conv
    cdef int axis
    tiling.down_axis, tiling.across_axis, tiling.positions, tiling.summed_taps = -1, -1, 1, 1
    tiling.outputs = 4 if scheme == F4X4_3X3 or scheme == F4_3 else 2
    tiling.extra_slots = EXTRA_SLOTS if tiling.outputs == 4 and not plan.for_dw else 0
    # A side that gets no axis has one point, and one part with no taps.
    tiling.decomposed[DOWN].count = tiling.decomposed[DOWN].points = 1
    tiling.decomposed[DOWN].part[0] = Part(taps=0, first_tap=0, first_cell=0, first_output=0, first_point=0, adds=False)
    for axis in range(2, -1, -1):
        conv = &plan.job.geometry.axis[axis]
        tiling.result_size[axis] = tiling.source_advance[axis] = 1
        if (side >= last_side and takes_axis(scheme, conv)
                and decompose_axis(&tiling.decomposed[side], conv, backward, tiling.outputs, taps)):
            tiling.result_size[axis] = tiling.outputs * (conv.stride if backward else 1)
            tiling.source_advance[axis] = tiling.outputs * (1 if backward else conv.stride)
            tiling.positions *= tiling.decomposed[side].points
            if side == ACROSS:
                tiling.across_axis = axis
            else:
                tiling.down_axis = axis
            side -= 1
        elif conv.stride > 1:
            return False
        else:
            tiling.summed_taps *= conv.kernel
    return side < last_side and tiling.summed_taps <= MAX_SUMMED_TAPS


cdef inline int64_t span_of(const Plan* plan, int axis) noexcept nogil:
    # The pixels that one set of interleaved tiles covers; see tile_corner.
    cdef const Tiling* tiling = tiling_of(plan)
    return tiling.result_size[axis] * plan.job.geometry.axis[axis].dilation if is_transformed(tiling, axis) else 1


cdef double tile_count(const Plan* plan) noexcept nogil:
    # In the whole image.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double tiles = plan.job.geometry.batch
    cdef int axis
    for axis in range(3):
        tiles *= round_up(axes[axis].input if plan.pack.backward else axes[axis].output,
                          span_of(plan, axis)) // tiling_of(plan).result_size[axis]
    return tiles


cdef double scheme_cycles(const Plan* plan) noexcept nogil:
    # For one group, under the scheme that was fitted last. The first terms are those of one position of one tile.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const Tuning* tuning = plan.tuning
    cdef double in_vectors = ceil_div(plan.ins, plan.simd.lanes)
    cdef double out_vectors = ceil_div(plan.outs, plan.simd.lanes)
    cdef double filter_vectors = plan.ins * out_vectors * tiling.summed_taps
    cdef double fmas = vectors_for_outs(plan) if out_vectors > 1 else ONE_VECTOR_FMAS
    cdef double product_cycles = plan.ins * tiling.summed_taps * fmas / FMAS_PER_CYCLE
    if tiling.positions * filter_vectors * vector_bytes(plan.simd) > cache_size(2):
        product_cycles /= tuning.far_filter_speed
    cdef double transform_cycles = tuning.transform_cycles
    if tiling.decomposed[DOWN].count > 1:
        transform_cycles = tuning.decomposed_transform_cycles
    cdef int axis
    for axis in range(3):
        if not is_transformed(tiling, axis) and plan.job.geometry.axis[axis].kernel > 1:
            in_vectors *= plan.job.geometry.axis[axis].dilation  # each block transforms that axis's halo again
    return tuning.winograd_start_cycles + tiling.positions * (
        tile_count(plan) * (product_cycles + transform_cycles * (in_vectors + out_vectors))
        + tuning.filter_transform_cycles * filter_vectors)


cdef void adopt_scheme(Plan* plan) noexcept nogil:
    # Starts a plan for the variant that was chosen.
    fit_scheme(plan, <Scheme>plan.variant)
    tiling_of(plan).gemm.microkernel = plan.simd.broadcast
    plan.cycles = scheme_cycles(plan) * plan.job.geometry.groups
    if is_decomposed(tiling_of(plan)):
        plan.remark = "in parts"


# ---- Blocks of tiles

cdef void begin_tiled_blocks(Plan* plan) noexcept nogil:
    # As begin_blocks, for blocks that start at a tile's corner. The caller gives the footprint its bytes per pixel of
    # the results, which already allow for the stride.
    cdef int64_t alignment[3]
    cdef int axis
    for axis in range(3):
        alignment[axis] = span_of(plan, axis)
    begin_blocks(plan, plan.pack.backward, alignment)
    for axis in range(3):
        if is_transformed(tiling_of(plan), axis):
            plan.footprint.halo[axis] /= HALO_DISCOUNT * plan.footprint.density[axis]
            plan.footprint.density[axis] = 1


cdef Box round_to_tiles(const Plan* plan, const Box* box) noexcept nogil:
    # The last tiles of an image may reach past its end. They are computed in full, and only part of them is stored.
    cdef Box rounded = box[0]
    cdef int axis
    for axis in range(3):
        rounded.count[DEPTH + axis] = round_up(box.count[DEPTH + axis], span_of(plan, axis))
    return rounded


cdef void count_tiles(const Plan* plan, const int64_t* pixels, bint with_halo, int64_t* tiles) noexcept nogil:
    # Turns the extent of a box from round_to_tiles into `tiles`. The source's tiles are counted `with_halo`: the
    # further ones that the summed taps read.
    cdef int axis
    for axis in range(AXES):
        tiles[axis] = pixels[axis]
    for axis in range(3):
        tiles[DEPTH + axis] //= tiling_of(plan).result_size[axis]
        if with_halo and not is_transformed(tiling_of(plan), axis):
            tiles[DEPTH + axis] += plan.pack.axis[axis].halo


cdef void lay_out_tiles(Plan* plan, int64_t pack_channels, int64_t ins, int64_t outs) noexcept nogil:
    # Places a block's pack, its transformed source and its transformed results, with these many channels each.
    require(pack_channels > 0 and ins > 0 and outs > 0)
    cdef Tiling* tiling = tiling_of(plan)
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t tiles[AXES]
    cdef int64_t unlimited[AXES]
    cdef Box box
    cdef int axis
    for axis in range(AXES):
        unlimited[axis] = UNLIMITED_EXTENT
    block_extent(plan, pack_channels, box.count)
    box = round_to_tiles(plan, &box)
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, False, unlimited)
    plan.pack_at = add_buffer(
        &plan.local_bytes, lay_out_pack(&plan.pack, &plan.block, CHANNELS_ADJACENT, box.count, lanes) + CACHE_LINE)
    tiling.sources = tiling.results = real_array(plan.simd, NULL)
    box.count[CHANNEL] = ins
    count_tiles(plan, box.count, True, tiles)
    tiling.source_step = padded_pitch(lay_out(&tiling.sources, CHANNELS_ADJACENT, tiles, lanes))
    box.count[CHANNEL] = outs
    count_tiles(plan, box.count, False, tiles)
    tiling.result_step = padded_pitch(lay_out(&tiling.results, CHANNELS_ADJACENT, tiles, lanes))
    if tiling.extra_slots and tiling.summed_taps > 1:
        # A whole and a subdivided tile may then read the same tile of the source, so that is kept in both forms.
        tiling.subdivided_offset = (slot_of(plan, tiling.positions - 1) + 1) * tiling.source_step
    tiling.sources_at = add_buffer(&plan.local_bytes,
                                   tiling.subdivided_offset + slot_count(tiling) * tiling.source_step)
    tiling.results_at = add_buffer(&plan.local_bytes, slot_count(tiling) * tiling.result_step)


# ---- Transforms of the images

cdef inline void describe_tile(Transform* transform, const Tiling* tiling, const Part** parts, bint is_forward,
                               const int64_t* steps, int64_t slots_per_row, int64_t slot_step) noexcept nogil:
    # Sets the shape and the steps of a transform that goes into the slots if `is_forward`, and else out of them.
    # `steps` are those of the untransformed values. They and `parts` are [DOWN, ACROSS].
    # The SIMD kernel has no shape with more taps in its rows than in its columns, so such a tile is transposed.
    cdef int rows = ACROSS if parts[DOWN].taps > parts[ACROSS].taps else DOWN
    cdef int columns = 1 - rows
    cdef int64_t slot_steps[2]
    slot_steps[:] = [slots_per_row * slot_step, slot_step]
    cdef const int64_t* from_steps = steps if is_forward else &slot_steps[0]
    cdef const int64_t* to_steps = &slot_steps[0] if is_forward else steps
    transform.from_row, transform.from_column = from_steps[rows], from_steps[columns]
    transform.to_row, transform.to_column = to_steps[rows], to_steps[columns]
    transform.outputs, transform.row_taps, transform.column_taps = tiling.outputs, parts[rows].taps, parts[columns].taps
    transform.split, transform.adds = False, parts[DOWN].adds or parts[ACROSS].adds


cdef inline int part_pairs(const Tiling* tiling) noexcept nogil:
    # Each pair of a part down and a part across is a small transform of its own.
    return tiling.decomposed[DOWN].count * tiling.decomposed[ACROSS].count


cdef inline void pick_parts(const Tiling* tiling, int pair, const Part** parts) noexcept nogil:
    cdef int parts_across = tiling.decomposed[ACROSS].count
    parts[DOWN] = &tiling.decomposed[DOWN].part[pair // parts_across]
    parts[ACROSS] = &tiling.decomposed[ACROSS].part[pair % parts_across]


cdef inline int axis_of(const Tiling* tiling, int side) noexcept nogil:
    # A side that has no axis has a single point, so its step is never taken and any axis will do.
    return tiling.across_axis if side == ACROSS else max(tiling.down_axis, 0)


cdef inline int64_t first_slot(const Part** parts, int64_t slots_per_row) noexcept nogil:
    return parts[DOWN].first_point * slots_per_row + parts[ACROSS].first_point


cdef bint transform_each_tile(const Plan* plan, Stage stage, Transform transform, const Strided* pixels,
                              const Strided* tiles, const int64_t* count, const TileChoice* choices) noexcept nogil:
    # For one pair of parts. The two pointers are set for going into the slots, and exchanged for coming out.
    cdef bint in_source = stage == FROM_INPUT
    cdef bint finite = True
    cdef int64_t image, deep, row, column
    cdef char* pixel_row
    cdef char* tile_row
    cdef TileChoice choice
    for image in range(count[BATCH]):
        for deep in range(count[DEPTH]):
            for row in range(count[HEIGHT]):
                pixel_row = (pixels.data + image * pixels.step[BATCH]
                             + tile_corner(plan, 0, deep, in_source) * pixels.step[DEPTH]
                             + tile_corner(plan, 1, row, in_source) * pixels.step[HEIGHT])
                tile_row = tiles.data + image * tiles.step[BATCH] + deep * tiles.step[DEPTH] + row * tiles.step[HEIGHT]
                for column in range(count[WIDTH]):
                    transform.source = pixel_row + tile_corner(plan, 2, column, in_source) * pixels.step[WIDTH]
                    transform.to = tile_row + column * tiles.step[WIDTH]
                    if choices:
                        choice, choices = choices[0], choices + 1
                        if choice.method == SKIPPED:
                            continue
                        transform.to, transform.split = tiles.data + choice.at, choice.method == SUBDIVIDED
                    if stage == TO_OUTPUT:
                        transform.source, transform.to = transform.to, <char*>transform.source
                    finite &= plan.simd.transform(&transform, stage)
    return finite


cdef bint transform_tiles(const Plan* plan, Stage stage, const Strided* pixels, const Strided* tiles, int64_t slot_step,
                          const int64_t* count, const TileChoice* choices) noexcept nogil:
    # Transforms `pixels` into the slots, of which `tiles` is the first, or for TO_OUTPUT back out of them. `count` is
    # in tiles and channels. Without `choices` all tiles are whole. Returns False if a result of TO_OUTPUT is not
    # finite.
    require(stage == FROM_INPUT or stage == FROM_OUTPUT or stage == TO_OUTPUT)
    require(pixels.step[CHANNEL] == tiles.step[CHANNEL] == plan.simd.real_bytes)
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const int64_t* sizes = &tiling.source_advance[0] if stage == FROM_INPUT else &tiling.result_size[0]
    cdef const Part* parts[2]
    cdef int64_t steps[2]
    cdef Strided part_pixels, part_tiles
    cdef bint finite = True
    cdef int pair, side, axis
    cdef Transform transform
    transform.vectors = ceil_div(count[CHANNEL], plan.simd.lanes)
    for pair in range(part_pairs(tiling)):
        pick_parts(tiling, pair, parts)
        part_pixels = pixels[0]
        part_tiles = array_in(tiles, tiles.data + first_slot(parts, row_slots(tiling)) * slot_step)
        for side in range(2):
            axis = axis_of(tiling, side)
            steps[side] = pixels.step[DEPTH + axis] * plan.job.geometry.axis[axis].dilation
            part_pixels.data += steps[side] * (
                parts[side].first_cell if stage == FROM_INPUT else parts[side].first_output)
            steps[side] *= sizes[axis] // tiling.outputs  # the stride in x and dx, and 1 in y and dy
        describe_tile(&transform, tiling, parts, stage != TO_OUTPUT, steps, row_slots(tiling), slot_step)
        finite &= transform_each_tile(plan, stage, transform, &part_pixels, &part_tiles, count, choices)
    return finite


# ---- Transforms of the filter

cdef int64_t summed_offset(const Plan* plan, int64_t tap, const Strided* array, bint in_source) noexcept nogil:
    # The offset of the n-th summed tap, in C order: in a filter, or `in_source` that of the cell which it reads.
    cdef const Axis* conv
    cdef int64_t offset = 0
    cdef int64_t index
    cdef int axis
    for axis in range(2, -1, -1):
        conv = &plan.job.geometry.axis[axis]
        if not is_transformed(tiling_of(plan), axis) and conv.kernel > 1:
            index, tap = tap % conv.kernel, tap // conv.kernel
            if in_source:
                index = (conv.kernel - 1 - index if plan.pack.backward else index) * conv.dilation
            offset += index * array.step[DEPTH + axis]
    return offset


cdef int64_t summed_tap_offset(const Plan* plan, int64_t tap) noexcept nogil:
    # In bytes, from a tile of the transformed source to the one that a summed tap reads.
    require(0 <= tap < tiling_of(plan).summed_taps)
    return summed_offset(plan, tap, &tiling_of(plan).sources, True)


cdef Strided taps_array(const Plan* plan, char* data, int64_t row_bytes) noexcept nogil:
    # An untransformed filter as [in][tap][out], with `row_bytes` for the output channels of each tap.
    cdef Strided array = real_array(plan.simd, data)
    cdef int axis
    array.step[OUT] = array.itemsize
    for axis in range(2, -1, -1):
        array.step[DEPTH + axis] = row_bytes
        row_bytes *= plan.job.geometry.axis[axis].kernel
    array.step[CHANNEL] = row_bytes
    return array


cdef void transform_each_channel(const Plan* plan, Stage stage, Transform transform, const Strided* taps,
                                 char* transformed, int64_t channels) noexcept nogil:
    # For one pair of parts: each summed tap of each input channel is one tile, with output channels in the lanes.
    cdef int64_t summed_taps = tiling_of(plan).summed_taps
    cdef int64_t channel, tap
    cdef char* weights
    for tap in range(summed_taps):
        weights = taps.data + summed_offset(plan, tap, taps, False)
        for channel in range(channels):
            transform.source = weights + channel * taps.step[CHANNEL]
            transform.to = transformed + (channel * summed_taps + tap) * taps.step[WIDTH]
            if stage != FROM_FILTER:
                transform.source, transform.to = transform.to, <char*>transform.source
            plan.simd.transform(&transform, stage)


cdef void transform_taps(const Plan* plan, Stage stage, const Strided* taps, char* transformed, int64_t channels,
                         int64_t outs) noexcept nogil:
    # Transforms a taps_array into [position][in][summed tap][out], with rows as long as its own, or for TO_FILTER back.
    require(stage == FROM_FILTER or stage == TO_FILTER)
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t points = tiling.decomposed[ACROSS].points
    cdef const Part* parts[2]
    cdef int64_t steps[2]
    cdef Strided part_taps
    cdef int pair, side, axis
    cdef Transform transform
    transform.vectors = ceil_div(outs, plan.simd.lanes)
    for pair in range(part_pairs(tiling)):
        pick_parts(tiling, pair, parts)
        part_taps = taps[0]
        for side in range(2):
            axis = axis_of(tiling, side)
            part_taps.data += parts[side].first_tap * taps.step[DEPTH + axis]
            steps[side] = taps.step[DEPTH + axis] * plan.job.geometry.axis[axis].stride
            steps[side] *= -1 if plan.pack.backward else 1  # dx takes the filter mirrored
        describe_tile(&transform, tiling, parts, stage == FROM_FILTER, steps, points, tiling.filter_step)
        transform_each_channel(plan, stage, transform, &part_taps,
                               transformed + first_slot(parts, points) * tiling.filter_step, channels)
