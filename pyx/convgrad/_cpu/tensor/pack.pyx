"""The packed, zero-padded part of an image that one block of outputs reads.

Forward, output o reads source o * stride - before + tap * dilation. Backward, output i reads source
(i + before - tap * dilation) / stride where that divides. Either way a tap becomes one offset into the
window, so no kernel sees a border. Where taps lie further apart than a block is long, each gets a
segment of its own, which keeps a window small at any stride or dilation.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, WIDTH, Box, Field, Order, field_in, lay_out,
)
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, gcd
from convgrad._cpu.kernels.leaves cimport Leaves
from convgrad._cpu.tensor.prefetch cimport Lookahead
from convgrad._cpu.tensor.prologue cimport Source, expect_source, fetch


cdef inline int64_t length_along(const WindowAxis* along, bint backward, int64_t outputs) noexcept nogil:
    if backward:
        return ceil_div(outputs, along.conv.stride) + along.halo
    return (outputs - 1) * along.out_step + 1 + along.halo


cdef WindowAxis shape_axis(const Axis* conv, bint backward, bint unit_steps, int64_t outputs) noexcept nogil:
    cdef int64_t common = gcd(conv.stride, conv.dilation)
    cdef int64_t period = conv.stride // common
    cdef WindowAxis joined, apart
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


cdef void shape_window(Window* window, const Axis* axes, bint backward, bint unit_steps,
                       const int64_t* extent) noexcept nogil:
    # For blocks of this extent. `unit_steps` makes neighbouring outputs read neighbouring cells.
    cdef int axis
    window.backward = backward
    for axis in range(3):
        window.axis[axis] = shape_axis(&axes[axis], backward, unit_steps, extent[DEPTH + axis])


cdef void shape_plain_window(Window* window, const Axis* axes) noexcept nogil:
    # A window of the convolution's output that holds just the block.
    cdef Axis plain
    cdef int axis
    window.backward = False
    for axis in range(3):
        plain = Axis(axes[axis].output, axes[axis].output, 1, 1, 1, 0)
        window.axis[axis] = shape_axis(&plain, False, False, 1)


cdef int64_t window_length(const Window* window, int axis, int64_t outputs) noexcept nogil:
    return length_along(&window.axis[axis], window.backward, outputs)


cdef int64_t lay_out_window(Window* window, const Field* like, Order order, const int64_t* extent,
                            int64_t lanes) noexcept nogil:
    # Segments are laid out like further images of the batch. Cells have the type of `like`.
    cdef int64_t count[AXES]
    cdef int64_t images[3]
    cdef int axis
    count[BATCH], count[GROUP], count[CHANNEL] = extent[BATCH], extent[GROUP], extent[CHANNEL]
    for axis in range(2, -1, -1):
        count[DEPTH + axis] = window_length(window, axis, extent[DEPTH + axis])
        images[axis] = count[BATCH]
        count[BATCH] *= window.axis[axis].segments
    window.layout = like[0]
    window.size = lay_out(&window.layout, order, count, lanes)
    window.padded_lanes = lanes > 1
    for axis in range(3):
        window.segment_step[axis] = images[axis] * window.layout.step[BATCH]
    return window.size


cdef int64_t first_source(const Window* window, int axis, int64_t first_output, int64_t tap) noexcept nogil:
    # What a tap reads for the first output of the block that it reaches.
    cdef const Axis* conv = &window.axis[axis].conv
    if window.backward:
        return ceil_div(first_output + conv.before - tap * conv.dilation, conv.stride)
    return first_output * conv.stride - conv.before + tap * conv.dilation


cdef inline int64_t segment_start(const Window* window, int axis, int64_t first_output, int64_t segment) noexcept nogil:
    if window.backward and window.axis[axis].segments == 1:
        segment = window.axis[axis].conv.kernel - 1
    return first_source(window, axis, first_output, segment)


cdef int64_t tap_offset(const Window* window, int axis, int64_t first_output, int64_t tap) noexcept nogil:
    cdef const WindowAxis* along = &window.axis[axis]
    cdef int64_t segment = tap % along.segments if along.segments > 1 else 0
    cdef int64_t start = segment_start(window, axis, first_output, segment)
    cdef int64_t shift = first_source(window, axis, first_output, tap) - start
    return segment * window.segment_step[axis] + ceil_div(shift, along.spacing) * window.layout.step[DEPTH + axis]


cdef inline void find_span(const Window* window, int axis, const Box* box, int64_t* low, int64_t* high) noexcept nogil:
    # The source's range under the whole window, before clipping.
    cdef const WindowAxis* along = &window.axis[axis]
    cdef int64_t first = segment_start(window, axis, box.start[DEPTH + axis], 0)
    cdef int64_t last = segment_start(window, axis, box.start[DEPTH + axis], along.segments - 1)
    low[0] = min(first, last)
    high[0] = max(first, last) + (window_length(window, axis, box.count[DEPTH + axis]) - 1) * along.spacing + 1


cdef inline void space_out(Source* source, Box* read, int axis, int64_t spacing) noexcept nogil:
    # Makes a box of every spacing-th cell into a plain box of a sparser source.
    if spacing > 1:
        source.field.data += read.start[axis] * source.field.step[axis]
        source.field.step[axis] *= spacing if read.count[axis] > 1 else 1
        read.start[axis] = 0


cdef bint follows(const Box* box, const Box* last, int along) noexcept nogil:
    cdef int axis
    for axis in range(AXES):
        if box.start[axis] != last.start[axis] + (last.count[axis] if axis == along else 0):
            return False
    return True


cdef void expect_window(Lookahead* ahead, const Window* window, const Source* source, const Box* box,
                        const Box* last) noexcept nogil:
    # Queues what pack_window will read, unless its segments lie far apart, less what it shares with `last`.
    cdef Box read = box[0]
    cdef Source spaced = source[0]
    cdef const WindowAxis* along
    cdef int64_t offset[3]
    cdef int64_t low, high, unused
    cdef int axis
    for axis in range(3):
        along = &window.axis[axis]
        if along.segments == 1 and along.spacing > 1:
            if not clip_segment(window, axis, box, 0, &read, offset):
                return
            space_out(&spaced, &read, DEPTH + axis, along.spacing)
            continue
        find_span(window, axis, box, &low, &high)
        if high - low > 2 * along.segments * window_length(window, axis, box.count[DEPTH + axis]):
            return
        if follows(box, last, DEPTH + axis):
            find_span(window, axis, last, &unused, &low)
        low, high = max(low, 0), min(high, along.sources)
        read.start[DEPTH + axis], read.count[DEPTH + axis] = low, high - low
    expect_source(ahead, &spaced, &read)


cdef void clear_unfilled(const Window* window, const Box* box, char* buffer, Filled* filled) noexcept nogil:
    # Blocks that meet the border alike fill the same cells, so the zeros are written once for a run of them.
    cdef int64_t cells[12]
    cdef int64_t low, high
    cdef bint outside = False
    cdef int axis
    cells[9], cells[10], cells[11] = box.count[BATCH], box.count[GROUP], box.count[CHANNEL]
    for axis in range(3):
        find_span(window, axis, box, &low, &high)
        cells[3 * axis], cells[3 * axis + 1] = min(low, 0), max(high - window.axis[axis].sources, 0)
        cells[3 * axis + 2] = box.count[DEPTH + axis]
        outside |= cells[3 * axis] != 0 or cells[3 * axis + 1] != 0
        if window.backward and window.axis[axis].segments > 1 and outside:
            filled.known = False  # these segments shift against each other from block to block
    if filled.known and memcmp(cells, filled.cells, sizeof(cells)) == 0:
        return
    if outside or (window.padded_lanes and not filled.known):
        memset(buffer, 0, window.size + 64)
    filled.known, filled.cells = True, cells


cdef inline bint clip_segment(const Window* window, int axis, const Box* box, int64_t segment, Box* read,
                              int64_t* offset) noexcept nogil:
    # Sets the segment's part inside the source, and that part's offset in the window.
    cdef const WindowAxis* along = &window.axis[axis]
    cdef int64_t start = segment_start(window, axis, box.start[DEPTH + axis], segment)
    cdef int64_t length = window_length(window, axis, box.count[DEPTH + axis])
    cdef int64_t first = clamp(ceil_div(-start, along.spacing), 0, length)
    read.start[DEPTH + axis] = start + first * along.spacing
    read.count[DEPTH + axis] = min(ceil_div(along.sources - start, along.spacing), length) - first
    offset[axis] = segment * window.segment_step[axis] + first * window.layout.step[DEPTH + axis]
    return read.count[DEPTH + axis] > 0


cdef void pack_window(const Leaves* leaves, const Window* window, const Source* source, const Box* box, char* buffer,
                      Filled* filled) noexcept nogil:
    # `box` has the source's channels and the outputs' pixels.
    cdef Box read = box[0]
    cdef Box spaced_read
    cdef Source spaced
    cdef Field packed
    cdef int64_t offset[3]
    cdef int64_t deep, down, across
    cdef int axis
    clear_unfilled(window, box, buffer, filled)
    for deep in range(window.axis[0].segments):
        if not clip_segment(window, 0, box, deep, &read, offset):
            continue
        for down in range(window.axis[1].segments):
            if not clip_segment(window, 1, box, down, &read, offset):
                continue
            for across in range(window.axis[2].segments):
                if not clip_segment(window, 2, box, across, &read, offset):
                    continue
                spaced, spaced_read = source[0], read
                for axis in range(3):
                    space_out(&spaced, &spaced_read, DEPTH + axis, window.axis[axis].spacing)
                packed = field_in(&window.layout, buffer + offset[0] + offset[1] + offset[2])
                fetch(leaves, &spaced, &spaced_read, &packed, filled.strips)


cdef bint find_phase(const Window* window, const Box* box, int64_t index, Phase* phase) noexcept nogil:
    # Returns whether the phase has any output in the block.
    cdef const WindowAxis* along
    cdef int64_t tap, first
    cdef int axis
    phase.box = box[0]
    for axis in range(DEPTH):
        phase.box.start[axis] = 0
    for axis in range(2, -1, -1):
        along = &window.axis[axis]
        tap, first = 0, 0
        if along.phases > 1:
            tap, index = index % along.phases, index // along.phases
        phase.first_tap[axis], phase.taps[axis] = tap, ceil_div(along.conv.kernel - tap, along.tap_spacing)
        phase.spacing[axis] = along.conv.stride if window.backward else 1
        if window.backward:
            first = (first_source(window, axis, box.start[DEPTH + axis], tap) * along.conv.stride
                     - along.conv.before + tap * along.conv.dilation - box.start[DEPTH + axis])
        phase.box.start[DEPTH + axis] = first
        phase.box.count[DEPTH + axis] = ceil_div(box.count[DEPTH + axis] - first, phase.spacing[axis])
    return phase.box.count[DEPTH] > 0 and phase.box.count[HEIGHT] > 0 and phase.box.count[WIDTH] > 0


cdef Field phase_field(const Field* block, const Phase* phase) noexcept nogil:
    # The phase's outputs within a field that points at the block's corner.
    cdef Field field = block[0]
    cdef int axis
    for axis in range(DEPTH, AXES):
        field.data += phase.box.start[axis] * field.step[axis]
        if phase.box.count[axis] > 1:
            field.step[axis] *= phase.spacing[axis - DEPTH]
    return field
