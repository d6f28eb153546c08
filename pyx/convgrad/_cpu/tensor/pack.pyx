"""The packed, zero-padded part of an image that one block of outputs reads.

Forward, output o reads source o * stride - before + tap * dilation. Backward, output i reads source
(i + before - tap * dilation) / stride, where that divides. Either way a tap becomes one offset into the pack, so no
kernel sees a border. The axes are independent. These are the cells that a pack holds for 4 outputs and 3 taps:

    stride 2                    0 1 2 3 4 5 6 7 8                   one segment, with out_step 2
    stride 2 and `unit_steps`   0 2 4 6 8 | 1 3 5 7 9               a segment for each residue: taps 0 and 2, and tap 1
    dilation 50                 0 1 2 3 | 50 51 52 53 | 100 ...     a segment for each tap

The last form keeps a pack small at any stride or dilation.

Backward, a stride divides the outputs into phases, each a convolution of stride 1 with some of the taps. With stride 2,
3 taps and no padding, taps 0 and 2 reach the even outputs, and tap 1 the odd ones.

A planner calls shape_pack and then lay_out_pack. For each block, fill_pack copies the cells; tap_offset finds a tap.
"""

from libc.string cimport memcmp, memset

from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div, clamp, gcd
from convgrad._cpu.tensor.prologue cimport fetch, fetch_padded, prefetch_source
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, WIDTH, array_in, lay_out

# Many short segments are slow to pack, so a segment for each tap must make the pack smaller by more than this factor.
# Footprint's bound on the cells of a block, in blocking.pxd, has the same 2.
cdef double MIN_PER_TAP_SAVING = 2

# A pack is prefetched only if it reads this share of the cells that it spans along each axis. The second share applies
# where a cell is a cache line or more, since fetching a skipped one is then pure waste.
cdef double MIN_SHARE = 0.5, MIN_SHARE_OF_LINES = 0.8


cdef inline int64_t length_along(const PackAxis* along, bint backward, int64_t outputs) noexcept nogil:
    # The places in one segment, for a block of this many outputs.
    if backward:
        return ceil_div(outputs, along.conv.stride) + along.halo
    return (outputs - 1) * along.out_step + 1 + along.halo


cdef PackAxis shape_axis(const Axis* conv, bint backward, bint unit_steps, int64_t outputs) noexcept nogil:
    # Chooses between segments that taps share and a segment for each tap. Taps that lie `period` apart read the same
    # residue of the stride, and only every `divisor`-th cell is read at all.
    require(conv.kernel > 0 and conv.stride > 0 and conv.dilation > 0)
    cdef int64_t divisor = gcd(conv.stride, conv.dilation)
    cdef int64_t period = conv.stride // divisor
    cdef PackAxis shared, per_tap
    shared.conv, shared.sources = conv[0], conv.output if backward else conv.input
    shared.segments = shared.out_step = shared.phases = shared.tap_spacing = 1
    if backward:
        shared.spacing, shared.halo = 1, ceil_div((conv.kernel - 1) * conv.dilation, conv.stride)
        shared.phases, shared.tap_spacing = min(conv.kernel, period), period
    elif unit_steps:
        shared.spacing, shared.segments = conv.stride, min(conv.kernel, period)
        shared.halo = (conv.kernel - 1) // period * (conv.dilation // divisor)
    else:
        shared.spacing, shared.out_step = divisor, period
        shared.halo = (conv.kernel - 1) * (conv.dilation // divisor)
    per_tap = shared
    per_tap.spacing = 1 if backward else conv.stride
    per_tap.segments, per_tap.out_step, per_tap.halo = conv.kernel, 1, 0
    cdef double shared_places = <double>shared.segments * length_along(&shared, backward, outputs)
    cdef double per_tap_places = <double>per_tap.segments * length_along(&per_tap, backward, outputs)
    return per_tap if MIN_PER_TAP_SAVING * per_tap_places < shared_places else shared


cdef void shape_pack(Pack* pack, const Axis* axes, bint backward, bint unit_steps,
                     const int64_t* extent) noexcept nogil:
    # Chooses the segments, for blocks of at most `extent`. With `unit_steps`, neighbouring outputs read neighbouring
    # places, as a kernel with pixels in its lanes needs.
    cdef int axis
    pack.backward = backward
    for axis in range(3):
        pack.axis[axis] = shape_axis(&axes[axis], backward, unit_steps, extent[DEPTH + axis])


cdef void shape_plain_pack(Pack* pack, const Axis* axes) noexcept nogil:
    # The same for a pack of the convolution's output that holds just the block, as if for a filter of one tap.
    cdef Axis plain
    cdef int axis
    pack.backward = False
    for axis in range(3):
        plain = Axis(input=axes[axis].output, output=axes[axis].output, kernel=1, stride=1, dilation=1, before=0)
        pack.axis[axis] = shape_axis(&plain, False, False, 1)


cdef int64_t pack_length(const Pack* pack, int axis, int64_t outputs) noexcept nogil:
    return length_along(&pack.axis[axis], pack.backward, outputs)


cdef int64_t lay_out_pack(Pack* pack, const Strided* like, Order order, const int64_t* extent,
                          int64_t lanes) noexcept nogil:
    # Sets the pack's steps, and returns its size in bytes. Segments are laid out like further images of the batch.
    # Cells have the type of `like`; `order` and `lanes` are as in lay_out.
    cdef int64_t count[AXES]
    cdef int64_t images[3]
    cdef int axis
    count[BATCH], count[GROUP], count[CHANNEL] = extent[BATCH], extent[GROUP], extent[CHANNEL]
    for axis in range(2, -1, -1):
        count[DEPTH + axis] = pack_length(pack, axis, extent[DEPTH + axis])
        images[axis] = count[BATCH]
        count[BATCH] *= pack.axis[axis].segments
    pack.layout = like[0]
    pack.size = lay_out(&pack.layout, order, count, lanes)
    pack.padded_lanes = lanes > 1
    for axis in range(3):
        pack.segment_step[axis] = images[axis] * pack.layout.step[BATCH]
    return pack.size


cdef int64_t first_source(const Pack* pack, int axis, int64_t first_output, int64_t tap) noexcept nogil:
    # The cell that a tap reads for the first output that it reaches, in a block that starts at `first_output`. It may
    # lie outside the source.
    cdef const Axis* conv = &pack.axis[axis].conv
    if pack.backward:
        return ceil_div(first_output + conv.before - tap * conv.dilation, conv.stride)
    return first_output * conv.stride - conv.before + tap * conv.dilation


cdef inline int64_t segment_start(const Pack* pack, int axis, int64_t first_output, int64_t segment) noexcept nogil:
    # The cell at a segment's first place. That is what its first tap reads, but backward the taps run the other way, so
    # a segment that they all share starts with the last.
    if pack.backward and pack.axis[axis].segments == 1:
        segment = pack.axis[axis].conv.kernel - 1
    return first_source(pack, axis, first_output, segment)


cdef int64_t tap_offset(const Pack* pack, int axis, int64_t first_output, int64_t tap) noexcept nogil:
    # Bytes along one axis from the start of the pack to the cell that first_source gives.
    cdef const PackAxis* along = &pack.axis[axis]
    cdef int64_t segment = tap % along.segments if along.segments > 1 else 0
    cdef int64_t start = segment_start(pack, axis, first_output, segment)
    cdef int64_t shift = first_source(pack, axis, first_output, tap) - start
    return segment * pack.segment_step[axis] + ceil_div(shift, along.spacing) * pack.layout.step[DEPTH + axis]


cdef inline void find_span(const Pack* pack, int axis, const Box* box, int64_t* low, int64_t* high) noexcept nogil:
    # Sets [low, high) to the cells that the pack spans along an axis, which may reach outside the source.
    cdef const PackAxis* along = &pack.axis[axis]
    cdef int64_t first = segment_start(pack, axis, box.start[DEPTH + axis], 0)
    cdef int64_t last = segment_start(pack, axis, box.start[DEPTH + axis], along.segments - 1)
    low[0] = min(first, last)
    high[0] = max(first, last) + (pack_length(pack, axis, box.count[DEPTH + axis]) - 1) * along.spacing + 1


cdef inline void subsample(Source* source, Box* read, int axis, int64_t spacing) noexcept nogil:
    # Changes `source` to have only every spacing-th cell from the start of `read`, and `read` to count in those.
    if spacing > 1:
        source.array.data += read.start[axis] * source.array.step[axis]
        source.array.step[axis] *= spacing if read.count[axis] > 1 else 1
        read.start[axis] = 0


cdef bint directly_follows(const Box* box, const Box* previous, int along) noexcept nogil:
    # Whether `box` starts where `previous` ends along this axis, and where `previous` starts along all the others.
    cdef int axis
    for axis in range(AXES):
        if box.start[axis] != previous.start[axis] + (previous.count[axis] if axis == along else 0):
            return False
    return True


cdef void prefetch_pack(PrefetchQueue* queue, const Pack* pack, const Source* source, const Box* box,
                        const Box* previous) noexcept nogil:
    # Queues what fill_pack will read for `box`, less what the `previous` block has brought into the cache.
    cdef Box read = box[0]
    cdef Source spaced = source[0]
    cdef const PackAxis* along
    cdef int64_t offset[3]
    cdef int64_t low, high, places, unused
    cdef int axis
    for axis in range(3):
        along = &pack.axis[axis]
        if along.segments == 1 and along.spacing > 1:
            if source.border or not clip_segment(pack, axis, box, 0, &read, offset):
                return
            subsample(&spaced, &read, DEPTH + axis, along.spacing)
            continue
        find_span(pack, axis, box, &low, &high)
        places = along.segments * pack_length(pack, axis, box.count[DEPTH + axis])
        if places < (high - low) * (MIN_SHARE_OF_LINES if source.array.step[DEPTH + axis] >= CACHE_LINE else MIN_SHARE):
            return  # the segments leave too much of the span unread
        if directly_follows(box, previous, DEPTH + axis):
            find_span(pack, axis, previous, &unused, &low)
        low, high = max(low, 0), min(high, along.sources)
        read.start[DEPTH + axis], read.count[DEPTH + axis] = low, high - low
    prefetch_source(queue, &spaced, &read)


cdef void clear_unfilled(const Pack* pack, const Box* box, char* buffer, PackState* state) noexcept nogil:
    # Makes sure that the places which fill_pack will not write hold zeros. Blocks that meet the border alike fill the
    # same places, so the zeros are written once for a run of them.
    cdef Outline outline
    cdef int64_t low, high
    cdef bint has_padding = False
    cdef int axis
    outline.count = box.count
    for axis in range(3):
        find_span(pack, axis, box, &low, &high)
        outline.before[axis], outline.after[axis] = max(-low, 0), max(high - pack.axis[axis].sources, 0)
        has_padding |= outline.before[axis] != 0 or outline.after[axis] != 0
        if pack.backward and pack.axis[axis].segments > 1 and has_padding:
            state.known = False  # these segments shift against each other from block to block
    if state.known and memcmp(&outline, &state.outline, sizeof(Outline)) == 0:
        return
    if has_padding or (pack.padded_lanes and not state.known):
        memset(buffer, 0, pack.size + CACHE_LINE)  # with add_buffer's spare line, which a last vector may read
    state.known, state.outline = True, outline


cdef inline bint clip_segment(const Pack* pack, int axis, const Box* box, int64_t segment, Box* read,
                              int64_t* offset) noexcept nogil:
    # Sets `read` along this axis to the segment's cells that lie inside the source, and offset[axis] to the first one's
    # place in the pack, in bytes. Returns whether there are any.
    cdef const PackAxis* along = &pack.axis[axis]
    cdef int64_t start = segment_start(pack, axis, box.start[DEPTH + axis], segment)
    cdef int64_t length = pack_length(pack, axis, box.count[DEPTH + axis])
    cdef int64_t first = clamp(ceil_div(-start, along.spacing), 0, length)
    read.start[DEPTH + axis] = start + first * along.spacing
    read.count[DEPTH + axis] = min(ceil_div(along.sources - start, along.spacing), length) - first
    offset[axis] = segment * pack.segment_step[axis] + first * pack.layout.step[DEPTH + axis]
    return read.count[DEPTH + axis] > 0


cdef void fill_pack(const Simd* simd, const Pack* pack, const Source* source, const Box* box, char* buffer,
                    PackState* state) noexcept nogil:
    # Copies into `buffer` what a block reads. `box` has the source's channels and the outputs' pixels. The buffer comes
    # from add_buffer, and `state` must go with it from call to call.
    require(buffer != NULL and state != NULL)
    cdef Box read = box[0]
    cdef Box spaced_read
    cdef Source spaced
    cdef Strided packed
    cdef int64_t offset[3]
    cdef int64_t[3] spacing = [pack.axis[0].spacing, pack.axis[1].spacing, pack.axis[2].spacing]
    cdef int64_t depth_segment, height_segment, width_segment
    cdef int axis
    if not pack.is_cleared:
        clear_unfilled(pack, box, buffer, state)
    for depth_segment in range(pack.axis[0].segments):
        if not clip_segment(pack, 0, box, depth_segment, &read, offset):
            continue
        for height_segment in range(pack.axis[1].segments):
            if not clip_segment(pack, 1, box, height_segment, &read, offset):
                continue
            for width_segment in range(pack.axis[2].segments):
                if not clip_segment(pack, 2, box, width_segment, &read, offset):
                    continue
                packed = array_in(&pack.layout, buffer + offset[0] + offset[1] + offset[2])
                if source.border:
                    fetch_padded(simd, source, &read, spacing, &packed)
                    continue
                spaced, spaced_read = source[0], read
                for axis in range(3):
                    subsample(&spaced, &spaced_read, DEPTH + axis, spacing[axis])
                fetch(simd, &spaced, &spaced_read, &packed, state.stages)


cdef bint find_phase(const Pack* pack, const Box* box, int64_t index, Phase* phase) noexcept nogil:
    # Fills in the block's phase of this index, below phase_count. Returns whether it has any output in the block.
    require(index >= 0)
    cdef const PackAxis* along
    cdef int64_t tap, first
    cdef int axis
    phase.box = box[0]
    for axis in range(DEPTH):
        phase.box.start[axis] = 0
    for axis in range(2, -1, -1):
        along = &pack.axis[axis]
        tap, first = 0, 0
        if along.phases > 1:
            tap, index = index % along.phases, index // along.phases
        phase.first_tap[axis], phase.taps[axis] = tap, ceil_div(along.conv.kernel - tap, along.tap_spacing)
        phase.spacing[axis] = along.conv.stride if pack.backward else 1
        if pack.backward:
            first = (first_source(pack, axis, box.start[DEPTH + axis], tap) * along.conv.stride
                     - along.conv.before + tap * along.conv.dilation - box.start[DEPTH + axis])
        phase.box.start[DEPTH + axis] = first
        phase.box.count[DEPTH + axis] = ceil_div(box.count[DEPTH + axis] - first, phase.spacing[axis])
    return phase.box.count[DEPTH] > 0 and phase.box.count[HEIGHT] > 0 and phase.box.count[WIDTH] > 0


cdef Strided phase_array(const Strided* block, const Phase* phase) noexcept nogil:
    # The phase's outputs within an array that points at the block's corner.
    cdef Strided array = block[0]
    cdef int axis
    for axis in range(DEPTH, AXES):
        array.data += phase.box.start[axis] * array.step[axis]
        if phase.box.count[axis] > 1:
            array.step[axis] *= phase.spacing[axis - DEPTH]
    return array


cdef Box inside_pack(const Pack* pack, const Box* box) noexcept nogil:
    # The places that fill_pack takes from the source, in a pack of one segment.
    cdef Box inside = box[0]
    cdef int64_t offset[3]
    cdef int axis
    for axis in range(3):
        if not clip_segment(pack, axis, box, 0, &inside, offset):
            inside.count[DEPTH + axis] = 0
        inside.start[DEPTH + axis] = offset[axis] // pack.layout.step[DEPTH + axis]
    return inside
