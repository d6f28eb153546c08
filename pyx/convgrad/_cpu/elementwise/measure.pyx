"""The statistics of an image that no convolution's store has measured.

Long runs of one channel are measured as rows. Otherwise the elements are taken as a matrix whose columns each belong
to one channel. Either way a part is read twice from the cache, and the parts are merged in float64.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.elementwise.moments cimport Samples, merge_cuts, merge_measured
from convgrad._cpu.elementwise.sweep cimport Sweep, run_sweep
from convgrad._cpu.kernels.simd cimport WRITE, Leaves
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, gcd, share_start
from convgrad._cpu.runtime.team cimport keep_going_at, reserve
from convgrad._cpu.tensor.linear cimport Linear, is_dense, move_range, read_range
from convgrad._cpu.tensor.strided cimport PACK, real_kind

cdef enum:
    SHORTEST_ROW = 16
    ROW_VECTORS = 256
    BLOCK_ROWS = 64
    BLOCK_COLUMNS = 256


cdef inline int64_t group_count(const Normalize* norm) noexcept nogil:
    return norm.sweep.channels // norm.problem.members


cdef inline int64_t run_length(const Normalize* norm) noexcept nogil:
    # Of the adjacent elements that share their statistics.
    return norm.sweep.inner * norm.problem.members


cdef inline int64_t element_count(const Sweep* sweep) noexcept nogil:
    return sweep.outer * sweep.channels * sweep.inner


cdef inline bint takes_rows(const Normalize* norm) noexcept nogil:
    return norm.sweep.inner >= SHORTEST_ROW or group_count(norm) == 1 or (
        norm.sweep.outer == 1 and run_length(norm) >= SHORTEST_ROW)


cdef void measure_rows(const Normalize* norm, Team* team, int64_t cut, Moments* moments, char* spare,
                       int thread) noexcept nogil:
    cdef const Leaves* leaves = norm.sweep.leaves
    cdef int64_t total = element_count(&norm.sweep)
    cdef int64_t groups = group_count(norm)
    cdef int64_t run = total if groups == 1 else run_length(norm)
    cdef int64_t first = share_start(total, norm.sweep.cuts, cut)
    cdef int64_t end = share_start(total, norm.sweep.cuts, cut + 1)
    cdef int64_t group = first // run % groups
    cdef int64_t left = run - first % run
    cdef int64_t rows = 0
    cdef int64_t count
    cdef double mean, squares
    cdef const char* values
    while first < end and keep_going_at(team, thread, rows):
        count = min(left, end - first, ROW_VECTORS * leaves.lanes)
        values = read_range(leaves, &norm.conv[0], first, count, spare)
        leaves.row_moments(&mean, &squares, values, count)
        merge_measured(leaves, &moments[group], Samples(values, leaves.real_bytes, count), mean, squares,
                       norm.problem.eps)
        first, left, rows = first + count, left - count, rows + 1
        if left == 0:
            group, left = group + 1 if group + 1 < groups else 0, run


cdef const char* read_block(const Leaves* leaves, const Linear* x, int64_t first, int64_t rows, int64_t columns,
                            int64_t* pitch, char* spare) noexcept nogil:
    # `pitch` comes as x's, and goes as the block's, in elements.
    cdef int64_t row
    if columns == pitch[0] or (is_dense(x) and x.array.kind == real_kind(leaves)):
        return read_range(leaves, x, first, rows * columns, spare)
    for row in range(rows):
        move_range(leaves, x, first + row * pitch[0], columns, spare + row * columns * leaves.real_bytes, PACK, WRITE)
    pitch[0] = columns
    return spare


cdef void measure_block(const Normalize* norm, int64_t first, int64_t rows, int64_t width, Moments* moments,
                        char* own) noexcept nogil:
    cdef const Leaves* leaves = norm.sweep.leaves
    cdef double* means = <double*>own
    cdef double* squares = means + BLOCK_COLUMNS
    cdef int64_t run = run_length(norm)
    cdef int64_t groups = group_count(norm)
    cdef int64_t group = 0
    cdef int64_t left = run
    cdef int64_t band, columns, column, pitch
    cdef const char* values
    for band in range(ceil_div(width, BLOCK_COLUMNS)):
        columns, pitch = min(<int64_t>BLOCK_COLUMNS, width - band * BLOCK_COLUMNS), width
        values = read_block(leaves, &norm.conv[0], first + band * BLOCK_COLUMNS, rows, columns, &pitch,
                            <char*>(squares + BLOCK_COLUMNS))
        leaves.column_moments(means, squares, values, pitch * leaves.real_bytes, rows, columns)
        for column in range(columns):
            merge_measured(leaves, &moments[group],
                           Samples(values + column * leaves.real_bytes, pitch * leaves.real_bytes, rows),
                           means[column], squares[column], norm.problem.eps)
            left -= 1
            if left == 0:
                group, left = group + 1 if group + 1 < groups else 0, run


cdef void measure_columns(const Normalize* norm, Team* team, int64_t cut, Moments* moments, char* own,
                          int thread) noexcept nogil:
    cdef const Sweep* sweep = &norm.sweep
    cdef int64_t pattern = sweep.channels * sweep.inner
    cdef int64_t repeats = 1 if pattern >= 64 else 16 // gcd(pattern, 16)  # to fill the vectors
    cdef int64_t width = repeats * pattern
    cdef int64_t row = share_start(sweep.outer // repeats, sweep.cuts, cut)
    cdef int64_t end = share_start(sweep.outer // repeats, sweep.cuts, cut + 1)
    cdef int64_t most = BLOCK_ROWS * clamp(BLOCK_COLUMNS // width, 1, 4)
    cdef int64_t blocks = ceil_div(end - row, most)
    cdef int64_t block, rows
    for block in range(blocks):
        if not keep_going_at(team, thread, block):
            return
        rows = (end - row) // (blocks - block)
        measure_block(norm, row * width, rows, width, moments, own)
        row += rows
    if cut == sweep.cuts - 1 and sweep.outer % repeats:
        measure_block(norm, end * width, sweep.outer % repeats, pattern, moments, own)


cdef void measure_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const Normalize* norm = <const Normalize*>plan
    cdef Moments* moments = <Moments*>team.shared + piece * group_count(norm)
    memset(moments, 0, group_count(norm) * sizeof(Moments))
    if takes_rows(norm):
        measure_rows(norm, team, piece, moments, own, thread)
    else:
        measure_columns(norm, team, piece, moments, own, thread)


cdef void plan_measure(const Normalize* norm, Team* team) noexcept nogil:
    reserve(team, norm.sweep.cuts * group_count(norm) * sizeof(Moments),
            BLOCK_COLUMNS * (2 * sizeof(double) + BLOCK_ROWS * norm.sweep.leaves.real_bytes))


cdef Moments* run_measure(const Normalize* norm, Team* team) noexcept nogil:
    cdef Moments* moments = <Moments*>team.shared
    run_sweep(&norm.sweep, team, measure_piece, norm)
    merge_cuts(moments, norm.sweep.cuts, group_count(norm))
    return moments
