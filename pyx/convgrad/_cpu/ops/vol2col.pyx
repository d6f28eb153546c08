"""col[n][c][tap][o] = vol[n][c][o * stride - before + tap * dilation], or the padding.

Taps that read the same planes and rows, modulo the stride, form a class. A task packs one class's cells
for a block of outputs, and then every tap of the class is a plain copy of rows.
"""

from libc.stdint cimport int64_t, uintptr_t

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport STREAM, WRITE, Mode
from convgrad._cpu.ops.columns cimport Columns, begin_columns, cut_columns, place_task
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, ceil_div, clamp, gcd
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport (
    Team, close_team, form_team, keep_going, open_team, reserve, run_tasks, threads_for, useful_threads,
)
from convgrad._cpu.tensor.blocking cimport Footprint
from convgrad._cpu.tensor.pack cimport Pack, PackState, fill_pack, lay_out_pack, shape_pack, tap_offset
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, HEIGHT, PLANAR, UNPACK, WIDTH, Box, Strided, array_in, kind_to_copy, lay_out, move,
    offset_of, pixels_of,
)

cdef enum:
    STAGED_BYTES = 16384
    # Of a class, along one axis and in all. They bound its pack.
    MAX_TAPS_ALONG = 64
    MAX_TAPS = 4096
    MOVE_CYCLES = 200

cdef struct Unfolding:
    const ColumnsProblem* problem
    Columns work
    int64_t period[3]  # between the taps of a class
    int64_t taps[3]  # of a class, at most
    double task_cycles
    Pack pack  # of the first class, which is the largest
    int64_t staged_at
    Mode mode


cdef int64_t class_axis(const Unfolding* args, int axis, int64_t index, Axis* conv) noexcept nogil:
    # Makes `conv` the geometry of a class alone, and returns the class's first tap.
    cdef int64_t period = args.period[axis]
    cdef int64_t first = index // period * args.taps[axis] * period + index % period
    conv[0] = args.problem.geometry.axis[axis]
    conv.kernel = clamp(ceil_div(conv.kernel - first, period), 0, args.taps[axis])
    conv.before -= first * conv.dilation
    conv.dilation *= period
    return first


cdef void plan_classes(Unfolding* args) noexcept nogil:
    cdef int64_t room = MAX_TAPS
    cdef const Axis* conv
    cdef int axis
    for axis in range(2, -1, -1):
        conv = &args.problem.geometry.axis[axis]
        # Along a row the classes share cache lines, so they stay together.
        args.period[axis] = 1 if axis == 2 else min(conv.stride // gcd(conv.stride, conv.dilation), conv.kernel)
        args.taps[axis] = min(ceil_div(conv.kernel, args.period[axis]), <int64_t>MAX_TAPS_ALONG, room)
        args.work.classes[axis] = args.period[axis] * ceil_div(conv.kernel, args.period[axis] * args.taps[axis])
        room //= args.taps[axis]


cdef void plan_unfolding(Unfolding* args, const ColumnsProblem* problem, Team* team) noexcept nogil:
    cdef Columns* work = &args.work
    cdef int64_t outputs[3]
    cdef int64_t local_bytes = 0
    cdef double total = <double>problem.geometry.batch * problem.geometry.in_channels * problem.itemsize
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
        footprint.density[axis] = min(conv.stride, first_class[axis].kernel) if axis == 2 else 1
        footprint.halo[axis] = (<double>(first_class[axis].kernel - 1) * first_class[axis].dilation / conv.stride
                                * footprint.density[axis])
        total *= <double>conv.kernel * conv.output
    begin_columns(work, problem, kind_to_copy(problem.itemsize), outputs)
    cut_columns(work, &footprint, 0.25, useful_threads(team, total / 8))
    args.mode, work.blocks.extent[CHANNEL] = write_mode(total, False), work.chunk
    args.task_cycles = (<double>args.taps[0] * args.taps[1] * args.taps[2] * work.chunk
                         * (pixels_of(work.blocks.extent) * problem.itemsize + MOVE_CYCLES))
    shape_pack(&args.pack, first_class, False, True, work.blocks.extent)
    add_buffer(&local_bytes, lay_out_pack(&args.pack, &work.vol, PLANAR, work.blocks.extent, CACHE_LINE))
    args.staged_at = add_buffer(&local_bytes, STAGED_BYTES)
    reserve(team, 0, local_bytes)


cdef void emit(const Unfolding* args, const Strided* col, const Strided* cells, const int64_t* count,
               char* staged) noexcept nogil:
    # Rows that are not whole lines are first joined, so that they can be streamed.
    cdef int64_t row_bytes = count[WIDTH] * col.itemsize
    cdef Box part
    cdef Strided joined, source, target
    cdef int axis = BATCH if count[BATCH] > 1 else DEPTH if count[DEPTH] > 1 else HEIGHT
    if (args.mode != STREAM or col.step[HEIGHT] != row_bytes or 8 * row_bytes > STAGED_BYTES
            or (row_bytes % CACHE_LINE == 0 and <uintptr_t>col.data % CACHE_LINE == 0)):
        move(args.work.simd, col, cells, count, UNPACK, args.mode)
        return
    cdef int64_t layer_bytes = pixels_of(count) // count[axis] * col.itemsize
    cdef int64_t first = 0
    for first in range(AXES):
        part.count[first] = count[first]
    first = 0
    while first < count[axis]:
        part.count[axis] = clamp(STAGED_BYTES // layer_bytes, 1, count[axis] - first)
        source = array_in(cells, cells.data + first * cells.step[axis])
        target = array_in(col, col.data + first * col.step[axis])
        if layer_bytes > STAGED_BYTES:
            emit(args, &target, &source, part.count, staged)
        else:
            joined = array_in(col, staged)
            lay_out(&joined, PLANAR, part.count, 1)
            move(args.work.simd, &joined, &source, part.count, UNPACK, WRITE)
            move(args.work.simd, &target, &joined, part.count, UNPACK, STREAM)
        first += part.count[axis]


cdef void emit_taps(const Unfolding* args, const Pack* pack, const Box* box, const int64_t* first_tap, char* local,
                    Team* team, int thread) noexcept nogil:
    cdef const int64_t* tap_step = &args.problem.col_step[2]
    cdef Box plane = box[0]
    cdef Strided col = args.work.col
    cdef Strided cells = pack.layout
    cdef int64_t tap[3]
    cdef int64_t channel, deep, down, across
    cdef int axis
    # Short planes go all channels at once, to spread the cost of a call.
    plane.count[CHANNEL] = box.count[CHANNEL] if args.mode != STREAM and pixels_of(box.count) < 256 else 1
    for channel in range(box.count[CHANNEL] // plane.count[CHANNEL]):
        plane.start[CHANNEL] = box.start[CHANNEL] + channel
        for deep in range(pack.axis[0].conv.kernel):
            for down in range(pack.axis[1].conv.kernel):
                # In a large new result, each tap may have to wait for a huge page of its own.
                if args.mode == STREAM and not keep_going(team, thread):
                    return
                for across in range(pack.axis[2].conv.kernel):
                    tap[:] = [deep, down, across]
                    col.data = args.work.col.data + offset_of(&args.work.col, plane.start)
                    cells.data = local + channel * cells.step[CHANNEL]
                    for axis in range(3):
                        col.data += (first_tap[axis] + tap[axis] * args.period[axis]) * tap_step[axis]
                        cells.data += tap_offset(pack, axis, box.start[DEPTH + axis], tap[axis])
                    emit(args, &col, &cells, plane.count, local + args.staged_at)


cdef void unfold_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Unfolding* args = <const Unfolding*>plan
    cdef Pack pack = args.pack
    cdef Source vol
    cdef int64_t first_tap[3]
    cdef PackState filled
    cdef Box box
    cdef int axis
    place_task(&args.work, task, &box, first_tap)
    for axis in range(3):
        first_tap[axis] = class_axis(args, axis, first_tap[axis], &pack.axis[axis].conv)
    vol.array, vol.norm = args.work.vol, NULL
    vol.border = &args.problem.geometry.border if args.problem.geometry.border.mode else NULL
    filled.known = pack.padded_lanes = pack.is_cleared = False
    fill_pack(args.work.simd, &pack, &vol, &box, local, &filled)
    emit_taps(args, &pack, &box, first_tap, local, team, thread)


cdef convgrad_status run_vol2col(convgrad_context* context, const ColumnsProblem* problem) noexcept nogil:
    cdef Unfolding args
    cdef Team team
    if problem.geometry.batch == 0 or problem.geometry.in_channels == 0:
        return CONVGRAD_OK
    form_team(&team, context)
    plan_unfolding(&args, problem, &team)
    if not open_team(&team):
        return team.status
    run_tasks(&team, unfold_task, &args, args.work.tasks, 1, threads_for(&team, args.work.tasks), args.task_cycles)
    return close_team(&team)
