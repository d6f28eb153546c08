"""Elementwise passes with coefficients and sums per channel, in the operands' memory order.

Where a channel's elements lie in long runs, each run is one row with one set of coefficients. Where they
do not, a row takes them from a table. Sums move to float64 every few hundred terms.
"""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from convgrad._cpu.kernels.simd cimport STREAM, WRITE
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div, clamp, gcd, padded_pitch, range_start, round_up
from convgrad._cpu.runtime.team cimport run_tasks, threads_for
from convgrad._cpu.tensor.linear cimport is_dense, move_range
from convgrad._cpu.tensor.strided cimport UNPACK, get_real, real_kind, set_real

cdef enum:
    SHORT_RUN = 32
    MIN_TABLE_USES = 8
    LARGEST_TABLE = 32768
    LARGEST_CHUNK = 8192
    PARTIAL_SUMS = 1 << 19  # per cut and channel, of each kind
    FOLD_TERMS = 256
    TABLES = COEFFICIENTS + 3


cdef int64_t table_size(const Sweep* sweep, int64_t channels) noexcept nogil:
    # Repeats a short pattern to a whole number of lines, and to rows long enough to pay for a call.
    cdef int64_t pattern = channels * sweep.inner
    if not sweep.each:
        return channels
    if sweep.chunks > 1 or pattern > STRIP // 2:
        return pattern
    pattern *= 16 // gcd(pattern, 16)
    return min(round_up(STRIP // 2, pattern), max(sweep.outer, 1) * channels * sweep.inner)


cdef void plan_sweep(Sweep* sweep, const Simd* simd, int64_t outer, int64_t channels, int64_t inner,
                     bint may_chunk) noexcept nogil:
    # `channels` and `inner` are at least 1. Without `may_chunk` a task has every channel, and starts on a
    # multiple of 64 elements.
    if channels == 1:
        outer, inner = min(outer, 1), max(outer, 1) * inner
    sweep.simd, sweep.outer, sweep.channels, sweep.inner = simd, outer, channels, inner
    sweep.chunk = max(LARGEST_CHUNK // inner, 1) if may_chunk and channels > LARGEST_CHUNK else channels
    sweep.chunks = ceil_div(channels, sweep.chunk)
    sweep.each = inner == 1 or (
        inner < SHORT_RUN and sweep.chunk * inner <= LARGEST_TABLE and outer >= MIN_TABLE_USES)
    sweep.table = table_size(sweep, sweep.chunk)
    cdef int64_t elements = outer * sweep.chunk * inner
    sweep.splits = clamp(elements // max(<int64_t>TASK_ELEMENTS, 32 * sweep.table), 1,
                       clamp(PARTIAL_SUMS // channels, 1, max(256, elements >> 24)))
    if sweep.chunks > 1:
        sweep.splits = clamp(outer, 1, sweep.splits)
    sweep.tasks = sweep.splits * sweep.chunks
    sweep.spare_bytes = SPARE_STRIPS * padded_pitch(STRIP * simd.real_bytes)
    sweep.tally_bytes = TABLES * table_bytes(sweep) + 3 * round_up(sweep.table * sizeof(double), CACHE_LINE)


cdef inline int64_t table_bytes(const Sweep* sweep) noexcept nogil:
    return padded_pitch(sweep.table * sweep.simd.real_bytes) if sweep.each else 0


cdef void run_sweep(const Sweep* sweep, Team* team, TaskFunction run, const void* args) noexcept nogil:
    cdef int64_t elements = sweep.outer * sweep.channels * sweep.inner
    cdef int threads = threads_for(team, min(sweep.tasks, elements // TASK_ELEMENTS))
    run_tasks(team, run, args, sweep.tasks, 1, threads, 4.0 * elements / sweep.tasks)


cdef Span span_of(const Sweep* sweep, int64_t task) noexcept nogil:
    cdef int64_t split = task // sweep.chunks
    cdef int64_t channel = task % sweep.chunks * sweep.chunk
    cdef int64_t period = sweep.channels * sweep.inner
    cdef int64_t total = sweep.outer * period
    cdef int64_t first
    if sweep.chunks == 1:
        first = range_start(ceil_div(total, 64), sweep.splits, split) * 64
        return Span(first, min(range_start(ceil_div(total, 64), sweep.splits, split + 1) * 64, total) - first, 0, 1)
    first = range_start(sweep.outer, sweep.splits, split)
    return Span(first * period + channel * sweep.inner, min(sweep.chunk, sweep.channels - channel) * sweep.inner,
                period, range_start(sweep.outer, sweep.splits, split + 1) - first)


cdef void begin_tally(Tally* tally, const Sweep* sweep, int64_t task, char* memory, int sum_count) noexcept nogil:
    # `memory` has tally_bytes: the tables of coefficients, three of sums, and their totals.
    cdef int which
    tally.sweep, tally.first_channel = sweep, task % sweep.chunks * sweep.chunk
    tally.channels = min(sweep.chunk, sweep.channels - tally.first_channel)
    tally.table = table_size(sweep, tally.channels)
    tally.coefficient_count, tally.sum_count, tally.unfolded = 0, sum_count, 0
    for which in range(sum_count):
        tally.sums[which] = memory + (COEFFICIENTS + which) * table_bytes(sweep)
        tally.totals[which] = <double*>(memory + TABLES * table_bytes(sweep)) + which * sweep.table
        memset(tally.sums[which], 0, table_bytes(sweep))
        memset(tally.totals[which], 0, sweep.table * sizeof(double))


cdef void add_coefficient(Tally* tally, char* memory, const char* per_channel) noexcept nogil:
    # `per_channel` has the task's channels, as reals.
    cdef int64_t size = tally.sweep.simd.real_bytes
    cdef int64_t inner = tally.sweep.inner
    cdef int64_t pattern = tally.channels * inner
    cdef char* table = memory + tally.coefficient_count * table_bytes(tally.sweep)
    cdef int64_t channel, entry
    cdef double value
    tally.coefficients[tally.coefficient_count] = per_channel if tally.table == tally.channels else table
    tally.coefficient_count += 1
    if tally.table == tally.channels:
        return
    if inner == 1:
        memcpy(table, per_channel, pattern * size)
    for channel in range(tally.channels if inner > 1 else 0):
        value = get_real(tally.sweep.simd, per_channel, channel)
        for entry in range(channel * inner, (channel + 1) * inner):
            set_real(tally.sweep.simd, table, entry, value)
    for entry in range(1, tally.table // pattern):
        memcpy(table + entry * pattern * size, table, pattern * size)


cdef void fold_tables(Tally* tally) noexcept nogil:
    cdef int which
    for which in range(tally.sum_count):
        tally.sweep.simd.flush_sums(tally.totals[which], tally.sums[which], tally.table)
    tally.unfolded = 0


cdef void run_strip(Tally* tally, RowKernel kernel, const Row* strip, int64_t first) noexcept nogil:
    # `strip` has the operands from element `first` on, and their count.
    cdef const Sweep* sweep = tally.sweep
    cdef int64_t size = sweep.simd.real_bytes
    cdef int64_t left = strip.count
    cdef int64_t entry, within, done
    cdef Row row = strip[0]
    cdef int which
    if sweep.chunks > 1:
        first = first % (sweep.channels * sweep.inner) - tally.first_channel * sweep.inner
    if sweep.each:
        entry, within = first % tally.table, 0
    else:
        entry, within = first // sweep.inner % tally.channels, first % sweep.inner
    row.each, row.sums[0] = sweep.each, NULL
    for which in range(tally.coefficient_count, COEFFICIENTS):
        row.coefficients[which] = NULL
    while left > 0:
        row.count = min(left, tally.table - entry if sweep.each else sweep.inner - within)
        for which in range(tally.coefficient_count):
            row.coefficients[which] = tally.coefficients[which] + entry * size
        row.more = 0 if sweep.each or within else min(left // row.count, tally.channels - entry) - 1
        for which in range(tally.sum_count):
            row.sums[which] = tally.sums[which] + entry * size if sweep.each else <char*>&tally.totals[which][entry]
        kernel(&row)
        done = row.count * (row.more + 1)
        entry, within = 0 if sweep.each or entry + row.more + 1 == tally.channels else entry + row.more + 1, 0
        left -= done
        row.first_bit += done
        row.x += done * size
        if row.dy:
            row.dy += done * size
        if row.residual:
            row.residual += done * size
        if row.out:
            row.out += done * size
    tally.unfolded += strip.count if tally.sum_count else 0
    if sweep.each and tally.unfolded >= FOLD_TERMS * tally.table:
        fold_tables(tally)


cdef void end_tally(Tally* tally) noexcept nogil:
    # Leaves each channel's sums at the start of the totals.
    cdef int64_t inner = tally.sweep.inner
    cdef int64_t channel, repeat, entry
    cdef double total
    cdef int which
    if not tally.sweep.each:
        return
    fold_tables(tally)
    cdef int64_t repeats = tally.table // (tally.channels * inner)
    for which in range(tally.sum_count if tally.table > tally.channels else 0):
        for channel in range(tally.channels):
            total = 0
            for repeat in range(repeats):
                for entry in range(inner):
                    total += tally.totals[which][(repeat * tally.channels + channel) * inner + entry]
            tally.totals[which][channel] = total


cdef void aim_strip(const Sweep* sweep, Row* strip, const Linear* result, int64_t first, Mode mode,
                    char* spare) noexcept nogil:
    # Points the strip's output at the result where the leaves can write there, else at `spare`.
    cdef char* place = result.array.data + first * result.array.itemsize
    cdef int64_t row_bytes = (sweep.table if sweep.each else sweep.inner) * result.array.itemsize
    strip.out, strip.mode = spare, WRITE
    if is_dense(result) and result.array.kind == real_kind(sweep.simd) and (
            mode != STREAM or (<uintptr_t>place % CACHE_LINE == 0 and row_bytes % CACHE_LINE == 0)):
        strip.out, strip.mode = place, mode


cdef void land_strip(const Sweep* sweep, const Row* strip, const Linear* result, int64_t first, Mode mode,
                     char* spare) noexcept nogil:
    if strip.out == spare:
        move_range(sweep.simd, result, first, strip.count, spare, UNPACK, mode)
