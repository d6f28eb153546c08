"""col[n][c][tap][o] = vol[n][c][o * stride - before + tap * dilation], or the padding.

Taps that read the same planes and rows, modulo the stride, form a class. With stride 2 and 5 taps down the height:

    class 0: taps 0, 2 and 4 read rows 0 2 4 6 ...
    class 1: taps 1 and 3 read rows 1 3 5 7 ...

A task packs one class's cells for a block of outputs, and then every tap of the class is a plain copy of rows.
"""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport STREAM, WRITE, Mode
from convgrad._cpu.ops.columns cimport (
    BYTES_PER_CYCLE, MOVE_CYCLES, ROW_AXIS, Columns, begin_columns, place_task, plan_tasks, tap_step,
)
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, ceil_div, clamp, gcd
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport (
    Team, close_team, init_team, keep_going, open_team, reserve, run_tasks, threads_for, useful_threads,
)
from convgrad._cpu.tensor.blocking cimport Footprint
from convgrad._cpu.tensor.pack cimport Pack, PackState, fill_pack, lay_out_pack, shape_pack, tap_offset
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, HEIGHT, PLANAR, UNPACK, WIDTH, Box, Strided, array_in, kind_to_copy, lay_out, move,
    offset_of, pixels_of,
)

cdef enum:
    # The most taps in a class, along one axis and in all. They bound the size of its pack.
    MAX_TAPS_ALONG = 64
    MAX_TAPS = 4096

    # Tuning values.
    STAGED_BYTES = 16384  # of the buffer in which rows are joined before they are streamed
    MIN_STAGED_ROWS = 8  # rows so long that fewer fit are streamed one by one
    SHORT_PLANE_PIXELS = 256  # below this, a tap is copied for all channels at once, to spread the cost of a call

cdef double CHUNK_SHARE = 0.25  # see plan_tasks; a tuning value

cdef struct Vol2col:
    const ColumnsProblem* problem
    Columns work
    int64_t period[3]  # taps from one of a class to the next
    int64_t taps[3]  # in a class, at most
    double task_cycles  # a generous guess at the longest task
    Pack pack  # of the first class, which is the largest; it starts a thread's scratch
    int64_t staged_at  # the byte offset in that scratch of the buffer for joining rows
    Mode mode  # for col


cdef int64_t class_axis(const Vol2col* args, int axis, int64_t index, Axis* conv) noexcept nogil:
    # Sets `conv` to the geometry of a filter that has only the taps of class `index`, and returns the first of those.
    # A residue with more than `args.taps` taps is several classes, whose indices lie `period` apart.
    cdef int64_t period = args.period[axis]
    cdef int64_t first = index // period * args.taps[axis] * period + index % period
    conv[0] = args.problem.geometry.axis[axis]
    conv.kernel = clamp(ceil_div(conv.kernel - first, period), 0, args.taps[axis])
    conv.before -= first * conv.dilation
    conv.dilation *= period
    return first


cdef void plan_classes(Vol2col* args) noexcept nogil:
    # Sets the period, the taps of a class and the number of classes along each axis.
    cdef int64_t taps_left = MAX_TAPS
    cdef const Axis* conv
    cdef int axis
    for axis in range(2, -1, -1):
        conv = &args.problem.geometry.axis[axis]
        if axis == ROW_AXIS:
            args.period[axis] = 1  # along a row the residues share cache lines, so they stay together
        else:
            args.period[axis] = min(conv.stride // gcd(conv.stride, conv.dilation), conv.kernel)
        args.taps[axis] = min(ceil_div(conv.kernel, args.period[axis]), <int64_t>MAX_TAPS_ALONG, taps_left)
        args.work.classes[axis] = args.period[axis] * ceil_div(conv.kernel, args.period[axis] * args.taps[axis])
        taps_left //= args.taps[axis]


cdef void plan_vol2col(Vol2col* args, const ColumnsProblem* problem, Team* team) noexcept nogil:
    cdef Columns* work = &args.work
    cdef int64_t outputs[3]
    cdef int64_t local_bytes = 0
    cdef double col_bytes = <double>problem.geometry.batch * problem.geometry.in_channels * problem.itemsize
    cdef const Axis* conv
    cdef Axis first_class[3]
    cdef Footprint footprint
    cdef int axis
    args.problem, footprint.per_source = problem, problem.itemsize
    plan_classes(args)
    for axis in range(3):
        conv = &problem.geometry.axis[axis]
        class_axis(args, axis, 0, &first_class[axis])
        outputs[axis], footprint.taps[axis] = conv.output, first_class[axis].kernel
        footprint.density[axis] = min(conv.stride, first_class[axis].kernel) if axis == ROW_AXIS else 1
        footprint.halo[axis] = (<double>(first_class[axis].kernel - 1) * first_class[axis].dilation / conv.stride
                                * footprint.density[axis])
        col_bytes *= <double>conv.kernel * conv.output
    begin_columns(work, problem, kind_to_copy(problem.itemsize), outputs)
    work.cycles = col_bytes / BYTES_PER_CYCLE
    plan_tasks(work, &footprint, CHUNK_SHARE, useful_threads(team, work.cycles))
    args.mode, work.blocks.extent[CHANNEL] = write_mode(col_bytes, False), work.chunk
    args.task_cycles = (<double>args.taps[0] * args.taps[1] * args.taps[2] * work.chunk
                        * (pixels_of(work.blocks.extent) * problem.itemsize + MOVE_CYCLES))
    shape_pack(&args.pack, first_class, backward=False, unit_steps=True, extent=work.blocks.extent)
    add_buffer(&local_bytes, lay_out_pack(&args.pack, &work.vol, PLANAR, work.blocks.extent, CACHE_LINE))
    args.staged_at = add_buffer(&local_bytes, STAGED_BYTES)
    reserve(team, 0, local_bytes)


cdef void write_tap(const Vol2col* args, const Strided* col, const Strided* cells, const int64_t* count,
                    char* staged) noexcept nogil:
    # Copies one tap's box from the pack to col. Only whole cache lines can be streamed. So short rows that follow each
    # other in col, and are not whole lines themselves, are first joined in `staged`.
    cdef int64_t row_bytes = count[WIDTH] * col.itemsize
    cdef bint rows_can_join = col.step[HEIGHT] == row_bytes and MIN_STAGED_ROWS * row_bytes <= STAGED_BYTES
    cdef bint rows_are_lines = row_bytes % CACHE_LINE == 0 and <uintptr_t>col.data % CACHE_LINE == 0
    if args.mode != STREAM or not rows_can_join or rows_are_lines:
        move(args.work.simd, col, cells, count, UNPACK, args.mode)
        return

    # Take as many layers of the outermost axis as fit. A layer that is too large by itself is divided in turn.
    cdef int axis = BATCH if count[BATCH] > 1 else DEPTH if count[DEPTH] > 1 else HEIGHT
    cdef int64_t layer_bytes = pixels_of(count) // count[axis] * col.itemsize
    cdef int64_t part[AXES]
    cdef Strided joined, source, target
    cdef int64_t first = 0
    memcpy(part, count, sizeof(part))
    while first < count[axis]:
        part[axis] = clamp(STAGED_BYTES // layer_bytes, 1, count[axis] - first)
        source = array_in(cells, cells.data + first * cells.step[axis])
        target = array_in(col, col.data + first * col.step[axis])
        if layer_bytes > STAGED_BYTES:
            write_tap(args, &target, &source, part, staged)
        else:
            joined = array_in(col, staged)
            lay_out(&joined, PLANAR, part, 1)
            move(args.work.simd, &joined, &source, part, UNPACK, WRITE)
            move(args.work.simd, &target, &joined, part, UNPACK, STREAM)
        first += part[axis]


cdef void write_taps(const Vol2col* args, const Pack* pack, const Box* box, const int64_t* first_tap, char* local,
                     Team* team, int thread) noexcept nogil:
    # Copies every tap of a class from its pack, which starts `local`, to col.
    cdef Box plane = box[0]
    cdef Strided col = args.work.col
    cdef Strided cells = pack.layout
    cdef int64_t tap[3]
    cdef int64_t channel, tap_depth, tap_height, tap_width
    cdef int axis
    cdef bint all_channels_at_once = args.mode != STREAM and pixels_of(box.count) < SHORT_PLANE_PIXELS
    plane.count[CHANNEL] = box.count[CHANNEL] if all_channels_at_once else 1
    for channel in range(box.count[CHANNEL] // plane.count[CHANNEL]):
        plane.start[CHANNEL] = box.start[CHANNEL] + channel
        for tap_depth in range(pack.axis[0].conv.kernel):
            for tap_height in range(pack.axis[1].conv.kernel):
                # Poll often: in a large new result, each tap may have to wait for a huge page of its own.
                if args.mode == STREAM and not keep_going(team, thread):
                    return
                for tap_width in range(pack.axis[2].conv.kernel):
                    tap[:] = [tap_depth, tap_height, tap_width]
                    col.data = args.work.col.data + offset_of(&args.work.col, plane.start)
                    cells.data = local + channel * cells.step[CHANNEL]
                    for axis in range(3):
                        col.data += (first_tap[axis] + tap[axis] * args.period[axis]) * tap_step(args.problem, axis)
                        cells.data += tap_offset(pack, axis, box.start[DEPTH + axis], tap[axis])
                    write_tap(args, &col, &cells, plane.count, local + args.staged_at)


cdef void vol2col_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Vol2col* args = <const Vol2col*>plan
    cdef Pack pack = args.pack
    cdef Source vol
    cdef int64_t classes[3]
    cdef int64_t first_tap[3]
    cdef PackState state
    cdef Box box
    cdef int axis
    place_task(&args.work, task, &box, classes)
    for axis in range(3):
        first_tap[axis] = class_axis(args, axis, classes[axis], &pack.axis[axis].conv)
    vol.array, vol.norm = args.work.vol, NULL
    vol.border = &args.problem.geometry.border if args.problem.geometry.border.mode else NULL
    state.known = pack.padded_lanes = pack.is_cleared = False
    fill_pack(args.work.simd, &pack, &vol, &box, local, &state)
    write_taps(args, &pack, &box, first_tap, local, team, thread)


cdef convgrad_status run_vol2col(convgrad_context* context, const ColumnsProblem* problem) noexcept nogil:
    cdef Vol2col args
    cdef Team team
    if problem.geometry.batch == 0 or problem.geometry.in_channels == 0:
        return CONVGRAD_OK
    init_team(&team, context)
    plan_vol2col(&args, problem, &team)
    if not open_team(&team):
        return team.status
    cdef int threads = threads_for(&team, args.work.tasks, args.work.cycles)
    run_tasks(&team, vol2col_task, &args, args.work.tasks, 1, threads, args.task_cycles)
    return close_team(&team)
