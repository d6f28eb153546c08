"""col[n][c][tap][o] = vol[n][c][o * stride - before + tap * dilation], or 0 outside.

Taps that read the same planes and rows, modulo the stride, form a class. A piece packs one class's cells
for a block of outputs, and then every tap of the class is a plain copy of rows.
"""

from libc.stdint cimport int64_t, uintptr_t

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.leaves cimport STREAM, WRITE, Leaves, Mode
from convgrad._cpu.runtime.integers cimport LINE, carve, ceil_div, clamp, even_size, gcd
from convgrad._cpu.runtime.processor cimport cache_size, get_tuning, leaves_for, write_mode
from convgrad._cpu.runtime.team cimport (
    Team, close_team, form_team, keep_going, open_team, reserve, run_pieces, threads_for, useful_threads,
)
from convgrad._cpu.tensor.blocking cimport (
    Blocking, Footprint, block_bytes, cut_blocks, fit_blocks, place_block, whole_block,
)
from convgrad._cpu.tensor.pack cimport Filled, Pack, fill_pack, lay_out_pack, shape_pack, tap_offset
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, PLANAR, UNPACK, WIDTH, Box, Strided, array_in, image_array, is_planar,
    kind_to_copy, lay_out, move, offset_of, pixels_of,
)

cdef enum:
    STAGED_BYTES = 16384
    # Of a class, along one axis and in all. They bound its pack.
    MOST_TAPS_ALONG = 64
    MOST_TAPS = 4096
    MOVE_CYCLES = 200

cdef struct Unfolding:
    const ColumnsProblem* problem
    const Leaves* leaves
    Source vol
    Strided col  # without the taps
    int64_t period[3]  # between the taps of a class
    int64_t taps[3]  # of a class, at most
    int64_t classes[3]
    int64_t chunk, chunks, pieces
    double piece_cycles
    Blocking blocks
    Pack pack  # of the first class, which is the largest
    int64_t staged_at
    Mode mode


cdef int64_t class_axis(const Unfolding* task, int axis, int64_t index, Axis* conv) noexcept nogil:
    # Makes `conv` the geometry of a class alone, and returns the class's first tap.
    cdef int64_t period = task.period[axis]
    cdef int64_t first = index // period * task.taps[axis] * period + index % period
    conv[0] = task.problem.geometry.axis[axis]
    conv.kernel = clamp(ceil_div(conv.kernel - first, period), 0, task.taps[axis])
    conv.before -= first * conv.dilation
    conv.dilation *= period
    return first


cdef void plan_classes(Unfolding* task) noexcept nogil:
    cdef int64_t room = MOST_TAPS
    cdef const Axis* conv
    cdef int axis
    for axis in range(2, -1, -1):
        conv = &task.problem.geometry.axis[axis]
        # Along a row the classes share cache lines, so they stay together.
        task.period[axis] = 1 if axis == 2 else min(conv.stride // gcd(conv.stride, conv.dilation), conv.kernel)
        task.taps[axis] = min(ceil_div(conv.kernel, task.period[axis]), <int64_t>MOST_TAPS_ALONG, room)
        task.classes[axis] = task.period[axis] * ceil_div(conv.kernel, task.period[axis] * task.taps[axis])
        room //= task.taps[axis]


cdef void plan_unfolding(Unfolding* task, const ColumnsProblem* problem, Team* team) noexcept nogil:
    cdef int64_t channels = problem.geometry.in_channels
    cdef int64_t size = problem.itemsize
    cdef int64_t outputs[3]
    cdef int64_t quantum[3]
    cdef double total = <double>problem.geometry.batch * channels * size
    cdef const Axis* conv
    cdef Axis first_class[3]
    cdef Footprint footprint
    cdef int axis
    task.problem, task.vol.array, task.vol.norm = problem, image_array(&problem.vol, 1), NULL
    task.vol.array.kind, task.vol.array.itemsize = kind_to_copy(size), size
    task.leaves = leaves_for(task.vol.array.kind)
    task.col = array_in(&task.vol.array, problem.col)
    task.col.step[BATCH], task.col.step[CHANNEL] = problem.col_step[0], problem.col_step[1]
    plan_classes(task)
    for axis in range(3):
        conv = &problem.geometry.axis[axis]
        task.col.step[DEPTH + axis] = problem.col_step[5 + axis]
        class_axis(task, axis, 0, &first_class[axis])
        outputs[axis], quantum[axis] = conv.output, 1
        footprint.taps[axis] = first_class[axis].kernel
        footprint.density[axis] = min(conv.stride, first_class[axis].kernel) if axis == 2 else 1
        footprint.halo[axis] = (<double>(first_class[axis].kernel - 1) * first_class[axis].dilation / conv.stride
                                * footprint.density[axis])
        total *= <double>conv.kernel * conv.output
    task.mode = write_mode(total, False)

    whole_block(&task.blocks, problem.geometry.batch, outputs, quantum)
    cdef double budget = get_tuning().columns_block_l2 * cache_size(2)
    footprint.per_output, footprint.per_source = 0, size
    footprint.row_cost, footprint.cache_share = get_tuning().planar_row_pixels, 1
    task.chunk = <int64_t>(budget / 4 / block_bytes(&task.blocks, &footprint))
    task.chunk = even_size(channels, max(task.chunk, 1 if is_planar(&task.vol.array) else LINE // size), 1)
    task.chunks = ceil_div(channels, task.chunk)
    footprint.per_source *= task.chunk
    fit_blocks(&task.blocks, &footprint, budget)
    cdef int64_t per_block = task.chunks * task.classes[0] * task.classes[1] * task.classes[2]
    cdef int64_t wanted = useful_threads(team, total / 8)
    while wanted > 1 and task.blocks.count * per_block < 8 * wanted and cut_blocks(&task.blocks, &footprint, 2):
        pass
    task.pieces = task.blocks.count * per_block
    task.piece_cycles = (<double>task.taps[0] * task.taps[1] * task.taps[2] * task.chunk
                         * (pixels_of(task.blocks.extent) * size + MOVE_CYCLES))
    task.blocks.extent[CHANNEL] = task.chunk
    shape_pack(&task.pack, first_class, False, True, task.blocks.extent)
    cdef int64_t own_bytes = 0
    carve(&own_bytes, lay_out_pack(&task.pack, &task.vol.array, PLANAR, task.blocks.extent, LINE))
    task.staged_at = carve(&own_bytes, STAGED_BYTES)
    reserve(team, 0, own_bytes)


cdef void emit(const Unfolding* task, const Strided* col, const Strided* cells, const int64_t* count,
               char* staged) noexcept nogil:
    # Rows that are not whole lines are first joined, so that they can be streamed.
    cdef int64_t row_bytes = count[WIDTH] * col.itemsize
    cdef Box part
    cdef Strided joined, source, target
    cdef int axis = BATCH if count[BATCH] > 1 else DEPTH if count[DEPTH] > 1 else HEIGHT
    if (task.mode != STREAM or col.step[HEIGHT] != row_bytes or 8 * row_bytes > STAGED_BYTES
        or (row_bytes % LINE == 0 and <uintptr_t>col.data % LINE == 0)):
        move(task.leaves, col, cells, count, UNPACK, task.mode)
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
            emit(task, &target, &source, part.count, staged)
        else:
            joined = array_in(col, staged)
            lay_out(&joined, PLANAR, part.count, 1)
            move(task.leaves, &joined, &source, part.count, UNPACK, WRITE)
            move(task.leaves, &target, &joined, part.count, UNPACK, STREAM)
        first += part.count[axis]


cdef void emit_taps(const Unfolding* task, const Pack* pack, const Box* box, const int64_t* first_tap,
                    char* own, Team* team, int thread) noexcept nogil:
    cdef const int64_t* tap_step = &task.problem.col_step[2]
    cdef Box plane = box[0]
    cdef Strided col = task.col
    cdef Strided cells = pack.layout
    cdef int64_t tap[3]
    cdef int64_t channel, deep, down, across
    cdef int axis
    # Short planes go all channels at once, to spread the cost of a call.
    plane.count[CHANNEL] = box.count[CHANNEL] if task.mode != STREAM and pixels_of(box.count) < 256 else 1
    for channel in range(box.count[CHANNEL] // plane.count[CHANNEL]):
        plane.start[CHANNEL] = box.start[CHANNEL] + channel
        for deep in range(pack.axis[0].conv.kernel):
            for down in range(pack.axis[1].conv.kernel):
                # In a large new result, each tap may have to wait for a huge page of its own.
                if task.mode == STREAM and not keep_going(team, thread):
                    return
                for across in range(pack.axis[2].conv.kernel):
                    tap[:] = [deep, down, across]
                    col.data = task.col.data + offset_of(&task.col, plane.start)
                    cells.data = own + channel * cells.step[CHANNEL]
                    for axis in range(3):
                        col.data += (first_tap[axis] + tap[axis] * task.period[axis]) * tap_step[axis]
                        cells.data += tap_offset(pack, axis, box.start[DEPTH + axis], tap[axis])
                    emit(task, &col, &cells, plane.count, own + task.staged_at)


cdef void unfold_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const Unfolding* task = <const Unfolding*>plan
    cdef Pack pack = task.pack
    cdef int64_t first_tap[3]
    cdef Filled filled
    cdef Box box
    cdef int axis
    box.start[GROUP], box.count[GROUP] = 0, 1
    box.start[CHANNEL], piece = piece % task.chunks * task.chunk, piece // task.chunks
    box.count[CHANNEL] = min(task.chunk, task.problem.geometry.in_channels - box.start[CHANNEL])
    for axis in range(2, -1, -1):
        first_tap[axis] = class_axis(task, axis, piece % task.classes[axis], &pack.axis[axis].conv)
        piece //= task.classes[axis]
    place_block(&task.blocks, piece, &box)
    filled.known = pack.padded_lanes = False
    fill_pack(task.leaves, &pack, &task.vol, &box, own, &filled)
    emit_taps(task, &pack, &box, first_tap, own, team, thread)


cdef convgrad_status run_vol2col(convgrad_context* context, const ColumnsProblem* problem) noexcept nogil:
    cdef Unfolding task
    cdef Team team
    if problem.geometry.batch == 0 or problem.geometry.in_channels == 0:
        return CONVGRAD_OK
    form_team(&team, context)
    plan_unfolding(&task, problem, &team)
    if not open_team(&team):
        return team.status
    run_pieces(&team, unfold_piece, &task, task.pieces, 1, threads_for(&team, task.pieces), task.piece_cycles)
    return close_team(&team)
