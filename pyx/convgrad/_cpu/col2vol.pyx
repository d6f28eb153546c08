"""vol[n][c][i] = the sum of col[n][c][tap][o] over the taps and outputs with o * stride - before + tap * dilation = i.

Write i = cell * stride + residue. Each tap then feeds one residue, at cell = o + shift, so its entries are
added to the sums in whole rows. A piece owns a block of cells of one residue in depth and height and of
several along the row, and writes each of its entries of vol once. The sums are
[channel][residue][batch][depth][height][width], with the residues where a field has its groups.
"""

from cython.parallel cimport prange, threadid
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_OK, convgrad_context, convgrad_status
from convgrad._core.problem cimport Axis, ColumnsProblem
from convgrad._cpu.field cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, PACK, PLANAR, UNPACK, WIDTH, Box, Field, field_at, field_in,
    image_field, is_planar, lay_out, move, packed_field, pixels_of, set_real,
)
from convgrad._cpu.grid cimport Footprint, Grid, cut_grid, fit_grid, place_block, whole_grid
from convgrad._cpu.integers cimport LINE, carve, ceil_div, even_size, floor_div, gcd, round_up
from convgrad._cpu.leaves cimport ADD, STREAM, WRITE, Leaves, Mode
from convgrad._cpu.machine cimport cache_size, leaves_for, write_mode
from convgrad._cpu.team cimport (
    Team, begin_piece, close_team, end_piece, form_team, open_team, reserve, threads_for, useful_threads,
)


cdef extern from "never_gil.h":
    pass

cdef enum:
    MOST_RESIDUES = 16
    FOLD_TERMS = 512

cdef struct Folding:
    const ColumnsProblem* problem
    const Leaves* leaves
    Field vol, col, sums
    int64_t residues[3]  # that a piece takes along each axis
    int64_t classes[3]
    int64_t chunk, chunks, pieces
    Grid grid
    bint long_sums
    int64_t sums_bytes, totals_at
    Mode mode

# The taps of one axis that feed a residue.
cdef struct Taps:
    int64_t first, period, count


cdef void plan_folding(Folding* task, const ColumnsProblem* problem, Team* team) noexcept nogil:
    cdef int64_t channels = problem.geometry.in_channels
    cdef int64_t cells[3]
    cdef int64_t quantum[3]
    cdef int64_t extent[AXES]
    cdef double written = <double>problem.geometry.batch * channels * problem.itemsize
    cdef double read = written
    cdef double overlaps = 1
    cdef const Axis* conv
    cdef Footprint footprint
    cdef int axis
    task.problem, task.leaves, task.vol = problem, leaves_for(problem.vol.kind), image_field(&problem.vol, 1)
    task.col = field_in(&task.vol, problem.col)
    task.col.step[BATCH], task.col.step[CHANNEL] = problem.col_step[0], problem.col_step[1]
    for axis in range(3):
        conv = &problem.geometry.axis[axis]
        task.col.step[DEPTH + axis] = problem.col_step[5 + axis]
        task.residues[axis] = min(conv.stride, conv.input, <int64_t>MOST_RESIDUES) if axis == 2 else 1
        task.classes[axis] = ceil_div(min(conv.stride, conv.input), task.residues[axis])
        cells[axis], quantum[axis] = ceil_div(conv.input, conv.stride), 1
        footprint.density[axis], footprint.halo[axis], footprint.taps[axis] = 1, 0, 1
        written *= conv.input
        read *= <double>conv.kernel * conv.output
        overlaps *= ceil_div(conv.kernel, conv.stride // gcd(conv.stride, conv.dilation))
    task.mode, task.long_sums = write_mode(written, problem.accumulate), overlaps > FOLD_TERMS
    if task.mode == STREAM and is_planar(&task.vol) and (<uintptr_t>task.vol.data | task.vol.step[HEIGHT]) % LINE:
        task.mode = WRITE  # a piece's rows are short, and few of their lines would be whole

    whole_grid(&task.grid, problem.geometry.batch, cells, quantum)
    cdef double budget = 0.6 * cache_size(2)
    cdef int64_t cell_bytes = task.residues[2] * task.leaves.real_bytes
    task.chunk = <int64_t>(budget / 8 / cell_bytes / pixels_of(task.grid.size))
    task.chunk = even_size(channels, max(task.chunk, 1 if is_planar(&task.vol) else LINE // problem.itemsize), 1)
    task.chunks = ceil_div(channels, task.chunk)
    footprint.per_output, footprint.per_source, footprint.row_cost = 0, cell_bytes * task.chunk, 64
    fit_grid(&task.grid, &footprint, budget)
    cdef int64_t per_block = task.chunks * task.classes[0] * task.classes[1] * task.classes[2]
    cdef int64_t wanted = useful_threads(team, (read + written) / 8)
    while wanted > 1 and task.grid.blocks * per_block < 8 * wanted and cut_grid(&task.grid, &footprint, 2):
        pass
    task.pieces = task.grid.blocks * per_block

    extent = task.grid.extent
    extent[GROUP], extent[CHANNEL] = task.residues[2], task.chunk
    if extent[WIDTH] > task.leaves.lanes // 2:
        # A row's last vector would otherwise overlap the next row's first, which then waits for its store.
        extent[WIDTH] = round_up(extent[WIDTH], task.leaves.lanes)
    task.sums = packed_field(task.leaves, NULL)
    task.sums_bytes = lay_out(&task.sums, PLANAR, extent, task.leaves.lanes)
    cdef int64_t own_bytes = 0
    carve(&own_bytes, task.sums_bytes)
    task.totals_at = carve(&own_bytes, 2 * task.sums_bytes if task.long_sums else 0)
    reserve(team, 0, own_bytes)


cdef Taps taps_for(const Axis* conv, int64_t residue) noexcept nogil:
    cdef Taps taps = Taps(0, conv.stride // gcd(conv.stride, conv.dilation), 0)
    cdef int64_t tap
    for tap in range(min(conv.kernel, taps.period)):
        if (tap * conv.dilation - conv.before - residue) % conv.stride == 0:
            taps.first, taps.count = tap, ceil_div(conv.kernel - tap, taps.period)
            break
    return taps


cdef void add_tap(const Folding* task, const Box* box, const int64_t* tap, int64_t next_tap,
                  char* sums) noexcept nogil:
    # `next_tap` is the distance in col to the tap that follows, which is prefetched meanwhile.
    cdef const Axis* conv
    cdef Field target = field_in(&task.sums, sums)
    cdef Field col = task.col
    cdef Box part = box[0]
    cdef int64_t first
    cdef int axis
    for axis in range(DEPTH, AXES):
        conv = &task.problem.geometry.axis[axis - DEPTH]
        first = box.start[axis] - floor_div(tap[axis - DEPTH] * conv.dilation - conv.before, conv.stride)
        part.start[axis] = max(first, 0)
        part.count[axis] = min(first + box.count[axis], conv.output) - part.start[axis]
        if part.count[axis] <= 0:
            return
        target.data += (part.start[axis] - first) * target.step[axis]
        col.data += tap[axis - DEPTH] * task.problem.col_step[2 + axis - DEPTH]
    col = field_at(&col, part.start)
    col.ahead = next_tap
    move(task.leaves, &col, &target, part.count, PACK, ADD)


cdef int64_t find_tap(const Folding* task, const Taps* taps, int64_t term, int64_t* tap) noexcept nogil:
    # Sets the tap of a term, and returns its offset in col.
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(2, -1, -1):
        tap[axis], term = taps[axis].first + term % taps[axis].count * taps[axis].period, term // taps[axis].count
        offset += tap[axis] * task.problem.col_step[2 + axis]
    return offset


cdef void add_taps(const Folding* task, const Box* box, const Taps* taps, char* own, int64_t offset) noexcept nogil:
    # Sums one residue of the row, which lies at `offset` in the sums.
    cdef int64_t size = task.leaves.real_bytes
    cdef int64_t cells = task.sums.step[GROUP] // size
    cdef double* totals = <double*>(own + task.totals_at) + offset // size
    cdef int64_t total = taps[0].count * taps[1].count * taps[2].count
    cdef int64_t tap[3]
    cdef int64_t term, next_tap
    for term in range(total):
        # After the last term comes the first of the next residue, most often one tap further along the row.
        next_tap = find_tap(task, taps, term + 1, tap) + (task.problem.col_step[4] if term + 1 == total else 0)
        next_tap -= find_tap(task, taps, term, tap)
        add_tap(task, box, tap, next_tap, own + offset)
        if task.long_sums and ((term + 1) % FOLD_TERMS == 0 or term + 1 == total):
            task.leaves.fold(totals, own + offset, cells)
    for term in range(cells if task.long_sums else 0):
        set_real(task.leaves, own + offset, term, totals[term])


cdef void store_sums(const Folding* task, const Box* box, const int64_t* residue, int64_t residues,
                     char* own) noexcept nogil:
    # The last cell of a row may hold only its first few residues.
    cdef const Axis* axes = task.problem.geometry.axis
    cdef Field vol = task.vol
    cdef Field sums = field_in(&task.sums, own)
    cdef Box part = box[0]
    cdef int axis
    vol.step[GROUP] = vol.step[WIDTH]
    for axis in range(3):
        vol.data += residue[axis] * vol.step[DEPTH + axis]
        vol.step[DEPTH + axis] *= min(axes[axis].stride, axes[axis].input)
        part.count[DEPTH + axis] = min(box.count[DEPTH + axis], ceil_div(
            axes[axis].input - residue[axis], axes[axis].stride) - box.start[DEPTH + axis])
    vol = field_at(&vol, box.start)
    vol.ahead = 8 * vol.step[HEIGHT]
    cdef int64_t last_cell = box.start[WIDTH] + part.count[WIDTH] - 1
    part.count[GROUP] = min(residues, axes[2].input - residue[2] - last_cell * axes[2].stride)
    move(task.leaves, &vol, &sums, part.count, UNPACK, task.mode)
    vol.data += part.count[GROUP] * vol.step[GROUP]
    sums.data += part.count[GROUP] * sums.step[GROUP]
    part.count[GROUP], part.count[WIDTH] = residues - part.count[GROUP], part.count[WIDTH] - 1
    move(task.leaves, &vol, &sums, part.count, UNPACK, task.mode)


cdef void fold_piece(const Folding* task, Team* team, int64_t piece, int thread) noexcept nogil:
    cdef char* own = begin_piece(team, thread)
    cdef const Axis* axes = task.problem.geometry.axis
    cdef int64_t residue[3]
    cdef Taps taps[3]
    cdef int64_t index
    cdef Box box
    cdef int axis
    if not own:
        return
    box.start[GROUP], box.count[GROUP] = 0, 1
    box.start[CHANNEL], piece = piece % task.chunks * task.chunk, piece // task.chunks
    box.count[CHANNEL] = min(task.chunk, task.problem.geometry.in_channels - box.start[CHANNEL])
    for axis in range(2, -1, -1):
        residue[axis], piece = piece % task.classes[axis] * task.residues[axis], piece // task.classes[axis]
        taps[axis] = taps_for(&axes[axis], residue[axis])
    place_block(&task.grid, piece, &box)
    memset(own, 0, task.totals_at + 2 * task.sums_bytes if task.long_sums else task.sums_bytes)
    cdef int64_t residues = min(task.residues[2], min(axes[2].stride, axes[2].input) - residue[2])
    for index in range(residues):
        taps[2] = taps_for(&axes[2], residue[2] + index)
        add_taps(task, &box, taps, own, index * task.sums.step[GROUP])
    store_sums(task, &box, residue, residues, own)
    end_piece(team, thread)


cdef convgrad_status run_col2vol(convgrad_context* context, const ColumnsProblem* problem) noexcept nogil:
    cdef Folding task
    cdef Team team
    cdef int64_t piece
    cdef int axis
    for axis in range(5):
        if problem.vol.shape[axis] == 0:
            return CONVGRAD_OK
    form_team(&team, context)
    plan_folding(&task, problem, &team)
    if not open_team(&team):
        return team.status
    cdef int threads = threads_for(&team, task.pieces)
    for piece in prange(task.pieces, num_threads=threads, schedule="dynamic"):
        fold_piece(&task, &team, piece, threadid())
    return close_team(&team)
