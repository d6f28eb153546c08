"""The packed, zero-padded part of an image that one block of outputs reads.

Forward, output o reads source o * stride - before + tap * dilation. Backward, output i reads source
(i + before - tap * dilation) / stride where that divides. Either way a tap becomes one offset into the
pack, so no kernel sees a border. Where taps lie further apart than a block is long, each gets a
segment of its own, which keeps a pack small at any stride or dilation.
"""

from libc.string cimport memcmp, memset

from convgrad._cpu.runtime.integers cimport ceil_div, clamp, gcd
from convgrad._cpu.tensor.prologue cimport fetch, fetch_padded, prefetch_source
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, WIDTH, array_in, lay_out


cdef inline int64_t length_along(const PackAxis* along, bint backward, int64_t outputs) noexcept nogil:
    if backward:
        return ceil_div(outputs, along.conv.stride) + along.halo
    return (outputs - 1) * along.out_step + 1 + along.halo


cdef PackAxis shape_axis(const Axis* conv, bint backward, bint unit_steps, int64_t outputs) noexcept nogil:
    cdef int64_t common = gcd(conv.stride, conv.dilation)
    cdef int64_t period = conv.stride // common
    cdef PackAxis joined, apart
    joined.conv, joined.sources = conv[0], conv.output if backward else conv.input
    joined.segments = joined.out_step = joined.phases = joined.tap_spacing = 1
    if backward:
        joined.spacing, joined.halo = 1, ceil_div((conv.kernel - 1) * conv.dilation, conv.stride)
        joined.phases, joined.tap_spacing = min(conv.kernel, period), period
    elif unit_steps:
        joined.spacing, joined.segments = conv.stride, min(conv.kernel, period)
        joined.halo = (conv.kernel - 1) // period * (conv.dilation // common)
    else:
        joined.spacing, joined.out_step, joined.halo = common, period, (conv.kernel - 1) * (conv.dilation // common)
    apart = joined
    apart.spacing, apart.segments, apart.out_step, apart.halo = 1 if backward else conv.stride, conv.kernel, 1, 0
    # Many short segments are slow to pack, so they must save a good deal.
    if 2.0 * apart.segments * length_along(&apart, backward, outputs) < \
            <double>joined.segments * length_along(&joined, backward, outputs):
        return apart
    return joined


cdef void shape_pack(Pack* pack, const Axis* axes, bint backward, bint unit_steps,
                     const int64_t* extent) noexcept nogil:
    # For blocks of this extent. `unit_steps` makes neighbouring outputs read neighbouring cells.
    cdef int axis
    pack.backward = backward
    for axis in range(3):
        pack.axis[axis] = shape_axis(&axes[axis], backward, unit_steps, extent[DEPTH + axis])


cdef void shape_plain_pack(Pack* pack, const Axis* axes) noexcept nogil:
    # A pack of the convolution's output that holds just the block.
    cdef Axis plain
    cdef int axis
    pack.backward = False
    for axis in range(3):
        plain = Axis(axes[axis].output, axes[axis].output, 1, 1, 1, 0)
        pack.axis[axis] = shape_axis(&plain, False, False, 1)


cdef int64_t pack_length(const Pack* pack, int axis, int64_t outputs) noexcept nogil:
    return length_along(&pack.axis[axis], pack.backward, outputs)


cdef int64_t lay_out_pack(Pack* pack, const Strided* like, Order order, const int64_t* extent,
                          int64_t lanes) noexcept nogil:
    # Segments are laid out like further images of the batch. Cells have the type of `like`.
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
    # What a tap reads for the first output of the block that it reaches.
    cdef const Axis* conv = &pack.axis[axis].conv
    if pack.backward:
        return ceil_div(first_output + conv.before - tap * conv.dilation, conv.stride)
    return first_output * conv.stride - conv.before + tap * conv.dilation


cdef inline int64_t segment_start(const Pack* pack, int axis, int64_t first_output, int64_t segment) noexcept nogil:
    if pack.backward and pack.axis[axis].segments == 1:
        segment = pack.axis[axis].conv.kernel - 1
    return first_source(pack, axis, first_output, segment)


cdef int64_t tap_offset(const Pack* pack, int axis, int64_t first_output, int64_t tap) noexcept nogil:
    cdef const PackAxis* along = &pack.axis[axis]
    cdef int64_t segment = tap % along.segments if along.segments > 1 else 0
    cdef int64_t start = segment_start(pack, axis, first_output, segment)
    cdef int64_t shift = first_source(pack, axis, first_output, tap) - start
    return segment * pack.segment_step[axis] + ceil_div(shift, along.spacing) * pack.layout.step[DEPTH + axis]


cdef inline void find_span(const Pack* pack, int axis, const Box* box, int64_t* low, int64_t* high) noexcept nogil:
    # The source's range under the whole pack, before clipping.
    cdef const PackAxis* along = &pack.axis[axis]
    cdef int64_t first = segment_start(pack, axis, box.start[DEPTH + axis], 0)
    cdef int64_t last = segment_start(pack, axis, box.start[DEPTH + axis], along.segments - 1)
    low[0] = min(first, last)
    high[0] = max(first, last) + (pack_length(pack, axis, box.count[DEPTH + axis]) - 1) * along.spacing + 1


cdef inline void space_out(Source* source, Box* read, int axis, int64_t spacing) noexcept nogil:
    # Makes a box of every spacing-th cell into a plain box of a sparser source.
    if spacing > 1:
        source.array.data += read.start[axis] * source.array.step[axis]
        source.array.step[axis] *= spacing if read.count[axis] > 1 else 1
        read.start[axis] = 0


cdef bint follows(const Box* box, const Box* last, int along) noexcept nogil:
    cdef int axis
    for axis in range(AXES):
        if box.start[axis] != last.start[axis] + (last.count[axis] if axis == along else 0):
            return False
    return True


cdef void prefetch_pack(PrefetchQueue* ahead, const Pack* pack, const Source* source, const Box* box,
                        const Box* last) noexcept nogil:
    # Queues what fill_pack will read, unless its segments lie far apart, less what it shares with `last`.
    cdef Box read = box[0]
    cdef Source spaced = source[0]
    cdef const PackAxis* along
    cdef int64_t offset[3]
    cdef int64_t low, high, unused
    cdef int axis
    for axis in range(3):
        along = &pack.axis[axis]
        if along.segments == 1 and along.spacing > 1:
            if source.border or not clip_segment(pack, axis, box, 0, &read, offset):
                return
            space_out(&spaced, &read, DEPTH + axis, along.spacing)
            continue
        find_span(pack, axis, box, &low, &high)
        if high - low > 2 * along.segments * pack_length(pack, axis, box.count[DEPTH + axis]):
            return
        if follows(box, last, DEPTH + axis):
            find_span(pack, axis, last, &unused, &low)
        low, high = max(low, 0), min(high, along.sources)
        read.start[DEPTH + axis], read.count[DEPTH + axis] = low, high - low
    prefetch_source(ahead, &spaced, &read)


cdef void clear_unfilled(const Pack* pack, const Box* box, char* buffer, PackState* filled) noexcept nogil:
    # Blocks that meet the border alike fill the same cells, so the zeros are written once for a run of them.
    cdef int64_t cells[12]
    cdef int64_t low, high
    cdef bint outside = False
    cdef int axis
    cells[9], cells[10], cells[11] = box.count[BATCH], box.count[GROUP], box.count[CHANNEL]
    for axis in range(3):
        find_span(pack, axis, box, &low, &high)
        cells[3 * axis], cells[3 * axis + 1] = min(low, 0), max(high - pack.axis[axis].sources, 0)
        cells[3 * axis + 2] = box.count[DEPTH + axis]
        outside |= cells[3 * axis] != 0 or cells[3 * axis + 1] != 0
        if pack.backward and pack.axis[axis].segments > 1 and outside:
            filled.known = False  # these segments shift against each other from block to block
    if filled.known and memcmp(cells, filled.cells, sizeof(cells)) == 0:
        return
    if outside or (pack.padded_lanes and not filled.known):
        memset(buffer, 0, pack.size + 64)
    filled.known, filled.cells = True, cells


cdef inline bint clip_segment(const Pack* pack, int axis, const Box* box, int64_t segment, Box* read,
                              int64_t* offset) noexcept nogil:
    # Sets the segment's part inside the source, and that part's offset in the pack.
    cdef const PackAxis* along = &pack.axis[axis]
    cdef int64_t start = segment_start(pack, axis, box.start[DEPTH + axis], segment)
    cdef int64_t length = pack_length(pack, axis, box.count[DEPTH + axis])
    cdef int64_t first = clamp(ceil_div(-start, along.spacing), 0, length)
    read.start[DEPTH + axis] = start + first * along.spacing
    read.count[DEPTH + axis] = min(ceil_div(along.sources - start, along.spacing), length) - first
    offset[axis] = segment * pack.segment_step[axis] + first * pack.layout.step[DEPTH + axis]
    return read.count[DEPTH + axis] > 0


cdef void fill_pack(const Simd* simd, const Pack* pack, const Source* source, const Box* box, char* buffer,
                    PackState* filled) noexcept nogil:
    # `box` has the source's channels and the outputs' pixels.
    cdef Box read = box[0]
    cdef Box spaced_read
    cdef Source spaced
    cdef Strided packed
    cdef int64_t offset[3]
    cdef int64_t[3] spacing = [pack.axis[0].spacing, pack.axis[1].spacing, pack.axis[2].spacing]
    cdef int64_t deep, down, across
    cdef int axis
    if not pack.is_cleared:
        clear_unfilled(pack, box, buffer, filled)
    for deep in range(pack.axis[0].segments):
        if not clip_segment(pack, 0, box, deep, &read, offset):
            continue
        for down in range(pack.axis[1].segments):
            if not clip_segment(pack, 1, box, down, &read, offset):
                continue
            for across in range(pack.axis[2].segments):
                if not clip_segment(pack, 2, box, across, &read, offset):
                    continue
                packed = array_in(&pack.layout, buffer + offset[0] + offset[1] + offset[2])
                if source.border:
                    fetch_padded(simd, source, &read, spacing, &packed)
                    continue
                spaced, spaced_read = source[0], read
                for axis in range(3):
                    space_out(&spaced, &spaced_read, DEPTH + axis, spacing[axis])
                fetch(simd, &spaced, &spaced_read, &packed, filled.stages)


cdef bint find_phase(const Pack* pack, const Box* box, int64_t index, Phase* phase) noexcept nogil:
    # Returns whether the phase has any output in the block.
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
