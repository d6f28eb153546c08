"""The mean and variance of each group of channels, for a norm on its own. The fused unit takes them in its epilogue.

The elements are viewed in one of two ways, so that the SIMD kernels get full vectors:

    long runs: each row has one group         short runs: each column has one group

        a a a a a a a a                           a b c a b c
        b b b b b b b b                           a b c a b c
        c c c c c c c c                           a b c a b c

Either way a part that fits the cache is read twice, for its mean and for the deviations from that. The parts are merged
in float64 (moments.pxd). Each split of the norm's Sweep leaves its own Moments, and those are merged last.
"""

from libc.string cimport memset

from convgrad._cpu.elementwise.moments cimport Moments, Samples, merge_measured
from convgrad._cpu.elementwise.sweep cimport Sweep, element_count, repeats_to_fill_vectors
from convgrad._cpu.kernels.simd cimport WRITE, Simd
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, range_start
from convgrad._cpu.runtime.team cimport keep_going_at, reserve
from convgrad._cpu.tensor.linear cimport Linear, is_dense, move_range, read_range
from convgrad._cpu.tensor.strided cimport PACK, real_kind

cdef enum:
    MIN_ROW_ELEMENTS = 16  # shorter runs are measured as columns
    MAX_ROW_VECTORS = 256  # that are measured at a time, and so summed in reals

    # Columns are measured a block at a time.
    BLOCK_ROWS = 64
    BLOCK_COLUMNS = 256
    MAX_BLOCK_STRETCH = 4  # a block with few columns may have up to this many times the rows
    WIDE_PERIOD = 64  # elements; where the channels repeat sooner, a row of the matrix holds them several times


cdef inline int64_t group_count(const Normalize* norm) noexcept nogil:
    return norm.sweep.channels // norm.problem.group_size


cdef inline int64_t run_length(const Normalize* norm) noexcept nogil:
    # The adjacent elements that share their statistics.
    return norm.sweep.inner * norm.problem.group_size


cdef inline bint measures_rows(const Normalize* norm) noexcept nogil:
    if norm.sweep.inner >= MIN_ROW_ELEMENTS or group_count(norm) == 1:
        return True
    return norm.sweep.outer == 1 and run_length(norm) >= MIN_ROW_ELEMENTS  # each column would have a single value


cdef void measure_rows(const Normalize* norm, Team* team, int64_t split, Moments* moments, char* buffer,
                       int thread) noexcept nogil:
    # A row ends with its run, with the split, or after MAX_ROW_VECTORS.
    cdef const Simd* simd = norm.sweep.simd
    cdef int64_t total = element_count(&norm.sweep)
    cdef int64_t groups = group_count(norm)
    cdef int64_t run = total if groups == 1 else run_length(norm)
    cdef int64_t first = range_start(total, norm.sweep.splits, split)
    cdef int64_t end = range_start(total, norm.sweep.splits, split + 1)
    cdef int64_t group = first // run % groups
    cdef int64_t left_in_run = run - first % run
    cdef int64_t rows = 0
    cdef int64_t count
    cdef double mean, squares
    cdef const char* values
    while first < end and keep_going_at(team, thread, rows):
        count = min(left_in_run, end - first, MAX_ROW_VECTORS * simd.lanes)
        values = read_range(simd, &norm.x[0], first, count, buffer)
        simd.row_moments(&mean, &squares, values, count)
        merge_measured(simd, &moments[group], Samples(values, simd.real_bytes, count), mean, squares,
                       norm.problem.eps)
        first, left_in_run, rows = first + count, left_in_run - count, rows + 1
        if left_in_run == 0:
            group, left_in_run = group + 1 if group + 1 < groups else 0, run


cdef const char* read_block(const Simd* simd, const Linear* x, int64_t first, int64_t rows, int64_t columns,
                            int64_t* pitch, char* buffer) noexcept nogil:
    # Returns a block of the matrix as reals: in place if x holds such, and else in `buffer`. `pitch` is in elements,
    # from row to row. It comes as that of x, and is changed to that of what is returned.
    cdef int64_t row
    if columns == pitch[0] or (is_dense(x) and x.array.kind == real_kind(simd)):
        return read_range(simd, x, first, rows * columns, buffer)
    for row in range(rows):
        move_range(simd, x, first + row * pitch[0], columns, buffer + row * columns * simd.real_bytes, PACK, WRITE)
    pitch[0] = columns
    return buffer


cdef void measure_block(const Normalize* norm, int64_t first, int64_t rows, int64_t width, Moments* moments,
                        char* local) noexcept nogil:
    # Merges `rows` rows of `width` elements, from element `first` on, BLOCK_COLUMNS at a time. `local` holds the
    # columns' means, their squared deviations, and a buffer for the block.
    cdef const Simd* simd = norm.sweep.simd
    cdef double* means = <double*>local
    cdef double* squares = means + BLOCK_COLUMNS
    cdef int64_t run = run_length(norm)
    cdef int64_t groups = group_count(norm)
    cdef int64_t group = 0
    cdef int64_t left_in_run = run
    cdef int64_t band, columns, column, pitch
    cdef const char* values
    for band in range(ceil_div(width, BLOCK_COLUMNS)):
        columns, pitch = min(<int64_t>BLOCK_COLUMNS, width - band * BLOCK_COLUMNS), width
        values = read_block(simd, &norm.x[0], first + band * BLOCK_COLUMNS, rows, columns, &pitch,
                            <char*>(squares + BLOCK_COLUMNS))
        simd.column_moments(means, squares, values, pitch * simd.real_bytes, rows, columns)
        for column in range(columns):
            merge_measured(simd, &moments[group],
                           Samples(values + column * simd.real_bytes, pitch * simd.real_bytes, rows),
                           means[column], squares[column], norm.problem.eps)
            left_in_run -= 1
            if left_in_run == 0:
                group, left_in_run = group + 1 if group + 1 < groups else 0, run


cdef void measure_columns(const Normalize* norm, Team* team, int64_t split, Moments* moments, char* local,
                          int thread) noexcept nogil:
    # Divides the split's rows evenly into blocks. The last split also takes what is left over after the whole rows.
    cdef const Sweep* sweep = &norm.sweep
    cdef int64_t period = sweep.channels * sweep.inner
    cdef int64_t repeats = 1 if period >= WIDE_PERIOD else repeats_to_fill_vectors(period)
    cdef int64_t width = repeats * period
    cdef int64_t row = range_start(sweep.outer // repeats, sweep.splits, split)
    cdef int64_t end = range_start(sweep.outer // repeats, sweep.splits, split + 1)
    cdef int64_t max_rows = BLOCK_ROWS * clamp(BLOCK_COLUMNS // width, 1, MAX_BLOCK_STRETCH)
    cdef int64_t blocks = ceil_div(end - row, max_rows)
    cdef int64_t block, rows
    for block in range(blocks):
        if not keep_going_at(team, thread, block):
            return
        rows = (end - row) // (blocks - block)
        measure_block(norm, row * width, rows, width, moments, local)
        row += rows
    if split == sweep.splits - 1 and sweep.outer % repeats:
        measure_block(norm, end * width, sweep.outer % repeats, period, moments, local)


cdef void measure_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Normalize* norm = <const Normalize*>args
    cdef Moments* moments = <Moments*>team.shared + task * group_count(norm)
    memset(moments, 0, group_count(norm) * sizeof(Moments))
    if measures_rows(norm):
        measure_rows(norm, team, task, moments, local, thread)
    else:
        measure_columns(norm, team, task, moments, local, thread)


cdef void plan_measure(const Normalize* norm, Team* team) noexcept nogil:
    # Reserves the scratch. plan_normalize must have run.
    require(norm.problem.inputs == 1 and norm.sweep.chunks == 1 and norm.sweep.channels % norm.problem.group_size == 0)
    reserve(team, norm.sweep.splits * group_count(norm) * sizeof(Moments),
            BLOCK_COLUMNS * (2 * sizeof(double) + BLOCK_ROWS * norm.sweep.simd.real_bytes))
