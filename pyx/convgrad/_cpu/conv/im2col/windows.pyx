"""Moves between the columns and an image: from x into them, or from them into a block of dx.

A row of pixels is cut into segments whose windows lie inside the image with the same taps. For 3 taps, with a padding
of 1, over 6 pixels:

    pixel   0     1 2 3 4    5
    taps    1-2   0-2        0-1

Each segment is one nest of loops, over its pixels, the channels and those taps. Windows are added to a cell of dx in
the order of their pixels, wherever the blocks, tiles and segments end, so the bits do not depend on the threads.
"""

from libc.stdlib cimport llabs
from libc.string cimport memset

from convgrad._cpu.conv.gemm cimport output_array
from convgrad._cpu.conv.im2col.state cimport columns_of, im2col_of
from convgrad._cpu.conv.in_place cimport can_read_in_place, pack_in_place, reads_in_place, view_source_as_pack
from convgrad._cpu.conv.plan cimport block_extent
from convgrad._cpu.kernels.simd cimport ADD, MIN_VECTOR_RUN, WINDOW_LOOPS, WRITE, WindowLoop, WindowMove
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.tensor.pack cimport fill_pack, lay_out_pack, shape_pack, tap_offset
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, HEIGHT, PACK, PLANAR, WIDTH, is_planar, move, real_array,
)

cdef enum:
    LAST_LOOP = WINDOW_LOOPS - 1

# An image, as the windows of a tile see it.
cdef struct Windows:
    Strided corners  # of each pixel's window. It points at that of the tile's first, which may lie outside the image.
    int64_t tap_step[3]  # in bytes
    int64_t low[3]  # the cells that the image has, from these
    int64_t high[3]  # up to these
    bint is_added_to

# Some pixels of a row, from `first`, and along each axis the taps of theirs that lie inside the image.
cdef struct Segment:
    int64_t first
    int64_t pixels
    int64_t first_tap[3]
    int64_t taps[3]


cdef void place_x(Plan* plan) noexcept nogil:
    # For gather_windows. x is packed only where it has to be converted, or has a border.
    cdef int64_t extent[AXES]
    block_extent(plan, im2col_of(plan).gemm.pack_ins, extent)
    shape_pack(&plan.pack, plan.job.geometry.axis, False, False, extent)
    if can_read_in_place(plan, plan.source):
        view_source_as_pack(&plan.pack, plan.source)
    else:
        lay_out_pack(&plan.pack, &plan.block, PLANAR if is_planar(&plan.source.array) else CHANNELS_ADJACENT, extent, 1)
    plan.pack_at = add_buffer(&plan.local_bytes, plan.pack.size)


cdef inline void clip_taps(const Plan* plan, const Windows* windows, int axis, int64_t output,
                           Segment* segment) noexcept nogil:
    # Sets the segment's taps along one axis.
    cdef const Axis* conv = &plan.job.geometry.axis[axis]
    segment.first_tap[axis] = first_tap_from(conv, output, windows.low[axis])
    segment.taps[axis] = first_tap_from(conv, output, windows.high[axis]) - segment.first_tap[axis]


cdef inline int64_t same_taps_until(const Axis* conv, int64_t tap, int64_t cell, int64_t end) noexcept nogil:
    # `tap` is the first that reads from this cell on. That holds up to the output at which the one before it does too.
    return min(end, ceil_div(cell + conv.before - (tap - 1) * conv.dilation, conv.stride)) if tap else end


cdef inline void make_innermost(WindowLoop* loops, int place, int innermost) noexcept nogil:
    # Among the loops up to that one. The others keep their order.
    cdef WindowLoop moved = loops[place]
    cdef int later
    for later in range(place, innermost):
        loops[later] = loops[later + 1]
    loops[innermost] = moved


cdef inline void order_loops(WindowMove* args, int64_t size) noexcept nogil:
    # The loops come as pixels, channels and the taps along each axis. A planar x is gathered along its rows, as it lies
    # in memory. A row of dx is not added to in that way, since each window would wait for the one that it overlaps.
    cdef WindowLoop* loops = args.loops
    cdef WindowLoop* across = &loops[LAST_LOOP]
    cdef int longest = LAST_LOOP
    cdef int place
    if loops[1].count >= MIN_VECTOR_RUN and loops[1].to_step == loops[1].from_step == size:  # a single tap
        make_innermost(loops, 1, LAST_LOOP)
        return
    if args.mode == WRITE and (loops[1].count == 1 or llabs(loops[0].from_step) < llabs(loops[1].from_step)):
        make_innermost(loops, 0, LAST_LOOP - 1)
        if across.count < MIN_VECTOR_RUN and across.count < loops[LAST_LOOP - 1].count:
            make_innermost(loops, LAST_LOOP - 1, LAST_LOOP)
        if across.count >= MIN_VECTOR_RUN:
            return
    elif across.count >= MIN_VECTOR_RUN and across.to_step == across.from_step == size:
        return

    # Element by element, the longest loop goes innermost. If that is the pixels', then taps that run backward keep to
    # their order.
    args.to += (across.count - 1) * across.to_step
    args.source += (across.count - 1) * across.from_step
    across.to_step, across.from_step = -across.to_step, -across.from_step
    for place in range(LAST_LOOP):
        if loops[place].count > loops[longest].count:
            longest = place
    make_innermost(loops, longest, LAST_LOOP)


cdef void transpose_windows(const Plan* plan, const WindowMove* args) noexcept nogil:
    # The same gathering as a `move`, which takes a square of channels and taps at a time.
    cdef Strided cells = real_array(plan.simd, <char*>args.source)
    cdef Strided columns = real_array(plan.simd, args.to)
    cdef int64_t count[AXES]
    cdef int place, axis
    count[GROUP] = 1
    for place in range(WINDOW_LOOPS):
        axis = place + 1 if place else BATCH
        count[axis] = args.loops[place].count
        cells.step[axis], columns.step[axis] = args.loops[place].from_step, args.loops[place].to_step
    move(plan.simd, &cells, &columns, count, PACK, WRITE)


cdef void move_segment(const Plan* plan, const Windows* windows, const Segment* segment, int64_t channels, char* corner,
                       char* columns) noexcept nogil:
    # `corner` and `columns` are those of the row's first pixel. The loops are set up for gathering, and then turned.
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t pitch = im2col_of(plan).column_pitch
    cdef int64_t column_step = size
    cdef WindowMove args
    cdef int axis, place
    corner += segment.first * windows.corners.step[WIDTH]
    columns += segment.first * pitch
    for axis in range(2, -1, -1):
        corner += segment.first_tap[axis] * windows.tap_step[axis]
        columns += segment.first_tap[axis] * column_step
        args.loops[2 + axis] = WindowLoop(segment.taps[axis], column_step, windows.tap_step[axis])
        column_step *= plan.job.geometry.axis[axis].kernel
    args.loops[0] = WindowLoop(segment.pixels, pitch, windows.corners.step[WIDTH])
    args.loops[1] = WindowLoop(channels, column_step, windows.corners.step[CHANNEL])
    args.to, args.source, args.mode = columns, corner, WRITE
    if windows.is_added_to:
        args.to, args.source, args.mode = corner, columns, ADD
        for place in range(WINDOW_LOOPS):
            args.loops[place].to_step, args.loops[place].from_step = (
                args.loops[place].from_step, args.loops[place].to_step)
    elif windows.corners.step[CHANNEL] == size and pays_to_transpose(plan, channels, segment.taps[2]):
        transpose_windows(plan, &args)
        return
    order_loops(&args, size)
    plan.simd.move_windows(&args)


cdef void move_row(const Plan* plan, const Windows* windows, const Box* tile, Segment* segment, char* corner,
                   char* columns) noexcept nogil:
    # The segment has the row's taps along the depth and the height.
    cdef const Axis* conv = &plan.job.geometry.axis[2]
    cdef int64_t pitch = im2col_of(plan).column_pitch
    cdef int64_t output = tile.start[WIDTH]
    cdef int64_t end, taps
    while output < tile.start[WIDTH] + tile.count[WIDTH]:
        clip_taps(plan, windows, 2, output, segment)
        end = same_taps_until(conv, segment.first_tap[2], windows.low[2], tile.start[WIDTH] + tile.count[WIDTH])
        end = same_taps_until(conv, segment.first_tap[2] + segment.taps[2], windows.high[2], end)
        segment.first, segment.pixels = output - tile.start[WIDTH], end - output
        taps = segment.taps[0] * segment.taps[1] * segment.taps[2]
        if taps < plan.taps and not windows.is_added_to:
            memset(columns + segment.first * pitch, 0, segment.pixels * pitch)
        if taps:
            move_segment(plan, windows, segment, tile.count[CHANNEL], corner, columns)
        output = end


cdef void move_tile(Worker* worker, const Windows* windows, const Box* tile) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const int64_t* step = windows.corners.step
    cdef char* columns = columns_of(worker)
    cdef int64_t image, deep, down
    cdef Segment segment
    for image in range(tile.count[BATCH]):
        for deep in range(tile.count[DEPTH]):
            clip_taps(plan, windows, 0, tile.start[DEPTH] + deep, &segment)
            for down in range(tile.count[HEIGHT]):
                clip_taps(plan, windows, 1, tile.start[HEIGHT] + down, &segment)
                move_row(plan, windows, tile, &segment,
                         windows.corners.data + image * step[BATCH] + deep * step[DEPTH] + down * step[HEIGHT], columns)
                columns += tile.count[WIDTH] * im2col_of(plan).column_pitch


cdef void gather_windows(Worker* worker, const Box* tile) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Axis* conv
    cdef Windows windows
    cdef int axis
    windows.corners, windows.is_added_to = output_array(&plan.pack), False
    if reads_in_place(&plan.pack):
        windows.corners.data = <char*>pack_in_place(&plan.pack, plan.source, tile)
    else:
        windows.corners.data = worker.local + plan.pack_at
        fill_pack(plan.simd, &plan.pack, plan.source, tile, windows.corners.data, worker.packs)
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        windows.tap_step[axis] = tap_offset(&plan.pack, axis, 0, 1) if conv.kernel > 1 else 0
        windows.low[axis], windows.high[axis] = 0, conv.input
    move_tile(worker, &windows, tile)


cdef void add_windows(Worker* worker, const Box* tile, const Box* box, const Strided* block) noexcept nogil:
    # `block` holds that box of dx, which has the tile's channels, and all of its images.
    cdef const Axis* conv
    cdef Windows windows
    cdef int axis
    windows.corners, windows.is_added_to = block[0], True
    windows.corners.data += (tile.start[BATCH] - box.start[BATCH]) * block.step[BATCH]
    for axis in range(3):
        conv = &worker.plan.job.geometry.axis[axis]
        windows.low[axis] = box.start[DEPTH + axis]
        windows.high[axis] = box.start[DEPTH + axis] + box.count[DEPTH + axis]
        windows.corners.data += (
            (tile.start[DEPTH + axis] * conv.stride - conv.before - windows.low[axis]) * block.step[DEPTH + axis])
        windows.corners.step[DEPTH + axis] *= conv.stride
        windows.tap_step[axis] = conv.dilation * block.step[DEPTH + axis]
    move_tile(worker, &windows, tile)
