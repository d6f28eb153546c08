"""The statistics of an image that no convolution's store has measured.

Long runs of one channel are measured as rows. Otherwise the elements are taken as a matrix whose columns each belong
to one channel. Either way a part is read twice from the cache, and the parts are merged in float64.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.elementwise.moments cimport Samples, merge_measured, merge_splits
from convgrad._cpu.elementwise.sweep cimport Sweep, run_sweep
from convgrad._cpu.kernels.simd cimport WRITE, Simd
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, gcd, range_start
from convgrad._cpu.runtime.team cimport keep_going_at, reserve
from convgrad._cpu.tensor.linear cimport Linear, is_dense, move_range, read_range
from convgrad._cpu.tensor.strided cimport PACK, real_kind

cdef enum:
    SHORTEST_ROW = 16
    ROW_VECTORS = 256
    BLOCK_ROWS = 64
    BLOCK_COLUMNS = 256


cdef inline int64_t group_count(const Normalize* norm) noexcept nogil:
    return norm.sweep.channels // norm.problem.group_size


cdef inline int64_t run_length(const Normalize* norm) noexcept nogil:
    # Of the adjacent elements that share their statistics.
    return norm.sweep.inner * norm.problem.group_size


cdef inline int64_t element_count(const Sweep* sweep) noexcept nogil:
    return sweep.outer * sweep.channels * sweep.inner


cdef inline bint takes_rows(const Normalize* norm) noexcept nogil:
    return norm.sweep.inner >= SHORTEST_ROW or group_count(norm) == 1 or (
        norm.sweep.outer == 1 and run_length(norm) >= SHORTEST_ROW)


cdef void measure_rows(const Normalize* norm, Team* team, int64_t split, Moments* moments, char* spare,
                       int thread) noexcept nogil:
    cdef const Simd* simd = norm.sweep.simd
    cdef int64_t total = element_count(&norm.sweep)
    cdef int64_t groups = group_count(norm)
    cdef int64_t run = total if groups == 1 else run_length(norm)
    cdef int64_t first = range_start(total, norm.sweep.splits, split)
    cdef int64_t end = range_start(total, norm.sweep.splits, split + 1)
    cdef int64_t group = first // run % groups
    cdef int64_t left = run - first % run
    cdef int64_t rows = 0
    cdef int64_t count
    cdef double mean, squares
    cdef const char* values
    while first < end and keep_going_at(team, thread, rows):
        count = min(left, end - first, ROW_VECTORS * simd.lanes)
        values = read_range(simd, &norm.conv[0], first, count, spare)
        simd.row_moments(&mean, &squares, values, count)
        merge_measured(simd, &moments[group], Samples(values, simd.real_bytes, count), mean, squares,
                       norm.problem.eps)
        first, left, rows = first + count, left - count, rows + 1
        if left == 0:
            group, left = group + 1 if group + 1 < groups else 0, run


cdef const char* read_block(const Simd* simd, const Linear* x, int64_t first, int64_t rows, int64_t columns,
                            int64_t* pitch, char* spare) noexcept nogil:
    # `pitch` comes as x's, and goes as the block's, in elements.
    cdef int64_t row
    if columns == pitch[0] or (is_dense(x) and x.array.kind == real_kind(simd)):
        return read_range(simd, x, first, rows * columns, spare)
    for row in range(rows):
        move_range(simd, x, first + row * pitch[0], columns, spare + row * columns * simd.real_bytes, PACK, WRITE)
    pitch[0] = columns
    return spare


cdef void measure_block(const Normalize* norm, int64_t first, int64_t rows, int64_t width, Moments* moments,
                        char* local) noexcept nogil:
    cdef const Simd* simd = norm.sweep.simd
    cdef double* means = <double*>local
    cdef double* squares = means + BLOCK_COLUMNS
    cdef int64_t run = run_length(norm)
    cdef int64_t groups = group_count(norm)
    cdef int64_t group = 0
    cdef int64_t left = run
    cdef int64_t band, columns, column, pitch
    cdef const char* values
    for band in range(ceil_div(width, BLOCK_COLUMNS)):
        columns, pitch = min(<int64_t>BLOCK_COLUMNS, width - band * BLOCK_COLUMNS), width
        values = read_block(simd, &norm.conv[0], first + band * BLOCK_COLUMNS, rows, columns, &pitch,
                            <char*>(squares + BLOCK_COLUMNS))
        simd.column_moments(means, squares, values, pitch * simd.real_bytes, rows, columns)
        for column in range(columns):
            merge_measured(simd, &moments[group],
                           Samples(values + column * simd.real_bytes, pitch * simd.real_bytes, rows),
                           means[column], squares[column], norm.problem.eps)
            left -= 1
            if left == 0:
                group, left = group + 1 if group + 1 < groups else 0, run


cdef void measure_columns(const Normalize* norm, Team* team, int64_t split, Moments* moments, char* local,
                          int thread) noexcept nogil:
    cdef const Sweep* sweep = &norm.sweep
    cdef int64_t pattern = sweep.channels * sweep.inner
    cdef int64_t repeats = 1 if pattern >= 64 else 16 // gcd(pattern, 16)  # to fill the vectors
    cdef int64_t width = repeats * pattern
    cdef int64_t row = range_start(sweep.outer // repeats, sweep.splits, split)
    cdef int64_t end = range_start(sweep.outer // repeats, sweep.splits, split + 1)
    cdef int64_t most = BLOCK_ROWS * clamp(BLOCK_COLUMNS // width, 1, 4)
    cdef int64_t blocks = ceil_div(end - row, most)
    cdef int64_t block, rows
    for block in range(blocks):
        if not keep_going_at(team, thread, block):
            return
        rows = (end - row) // (blocks - block)
        measure_block(norm, row * width, rows, width, moments, local)
        row += rows
    if split == sweep.splits - 1 and sweep.outer % repeats:
        measure_block(norm, end * width, sweep.outer % repeats, pattern, moments, local)


cdef void measure_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Normalize* norm = <const Normalize*>plan
    cdef Moments* moments = <Moments*>team.shared + task * group_count(norm)
    memset(moments, 0, group_count(norm) * sizeof(Moments))
    if takes_rows(norm):
        measure_rows(norm, team, task, moments, local, thread)
    else:
        measure_columns(norm, team, task, moments, local, thread)


cdef void plan_measure(const Normalize* norm, Team* team) noexcept nogil:
    reserve(team, norm.sweep.splits * group_count(norm) * sizeof(Moments),
            BLOCK_COLUMNS * (2 * sizeof(double) + BLOCK_ROWS * norm.sweep.simd.real_bytes))


cdef Moments* run_measure(const Normalize* norm, Team* team) noexcept nogil:
    cdef Moments* moments = <Moments*>team.shared
    run_sweep(&norm.sweep, team, measure_task, norm)
    merge_splits(moments, norm.sweep.splits, group_count(norm))
    return moments
