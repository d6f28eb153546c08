"""Elementwise passes with coefficients and sums for each channel, in the operands' memory order.

PReLU and the norms share this. A task goes through its elements a segment at a time, and hands each to a SIMD kernel of
kernels/rows.h. Where a channel's runs are long, the kernel keeps one channel's coefficients and sums in registers:

    elements    a a a a a a a a b b b b b b b b c c c c c c c c a a a a ...
    table       A               B               C

Where they are short, as in a channels-last image, a vector holds several channels. The tables then have an entry per
element, and are read by the vector too. They repeat the channels until they are long enough to pay for a call:

    elements    a b c a b c a b c a b c|a b c a b c a b c a b c|a b c a ...
    table       A B C A B C A B C A B C

Sums in such a table are reals, which are flushed into float64 totals every few hundred terms. At the end each channel's
entries are added up.
"""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from convgrad._cpu.kernels.simd cimport STREAM, WRITE
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, padded_pitch, range_start, round_up
from convgrad._cpu.runtime.team cimport run_tasks, threads_for
from convgrad._cpu.tensor.linear cimport is_dense, move_range
from convgrad._cpu.tensor.strided cimport UNPACK, get_real, real_kind, set_real

# When the tables have an entry per element.
cdef enum:
    SHORT_RUN = 32  # elements; longer runs pay for loading their coefficients, and for adding up their lanes
    MIN_TABLE_USES = 8  # that pay for filling it
    MAX_TABLE_LENGTH = 32768  # entries, unless each is a channel
    REPEATED_LENGTH = SEGMENT_ELEMENTS // 2  # entries, up to which the channels are repeated

cdef enum:
    MAX_CHUNK_ELEMENTS = 8192  # in one run of each of a chunk's channels, if there are more channels than this
    GRABS_PER_THREAD = 8  # of tasks, at least, so that the threads still end together
    MIN_SPLIT_ELEMENTS = 32768  # with half as many, merging the splits costs two threads 5%
    MIN_WRITTEN_ELEMENTS = 4096  # in a task that takes no sums
    SPLIT_UNIT = USUAL_MAX_SPLITS // 4  # more splits than this come in multiples of it
    TABLE_USES_PER_SPLIT = 32  # at least, to pay for filling the tables and merging their sums
    LONG_SPLIT_ELEMENTS = 1 << 24  # splits may be more than usual, to keep them about this short
    # Splits start at multiples of this, so that no two share a byte of the mask, nor a cache line of an aligned result.
    SPLIT_ALIGNMENT = 64
    TERMS_PER_FLUSH = 256  # in each entry of a table of sums
    TABLES = COEFFICIENTS + MAX_SUMS


# ---- Planning

cdef int64_t table_length(const Sweep* sweep, int64_t channels) noexcept nogil:
    # For a chunk of so many channels.
    cdef int64_t period = channels * sweep.inner
    if not sweep.per_element:
        return channels
    if sweep.chunks > 1 or period > REPEATED_LENGTH:
        return period
    return min(round_up(REPEATED_LENGTH, period * repeats_to_fill_vectors(period)), max(sweep.outer, 1) * period)


cdef inline int64_t table_pitch(const Sweep* sweep) noexcept nogil:
    # In bytes. With an entry per channel no table of reals is needed: the caller's coefficients serve as they are.
    return padded_pitch(sweep.table_length * sweep.simd.real_bytes) if sweep.per_element else 0


cdef void plan_sweep(Sweep* sweep, const Simd* simd, int64_t outer, int64_t channels, int64_t inner,
                     bint may_chunk) noexcept nogil:
    # Without `may_chunk` each task has all channels. The shape alone fixes the tasks, so no sum follows the threads.
    require(outer >= 0 and channels > 0 and inner > 0)
    if channels == 1:  # all elements are then one run
        outer, inner = min(outer, 1), max(outer, 1) * inner
    sweep.simd, sweep.outer, sweep.channels, sweep.inner = simd, outer, channels, inner
    sweep.chunk_channels = channels
    if may_chunk and channels > MAX_CHUNK_ELEMENTS:
        sweep.chunk_channels = max(MAX_CHUNK_ELEMENTS // inner, 1)
    sweep.chunks = ceil_div(channels, sweep.chunk_channels)

    cdef int64_t period = sweep.chunk_channels * inner
    sweep.per_element = inner == 1 or (inner < SHORT_RUN and period <= MAX_TABLE_LENGTH and outer >= MIN_TABLE_USES)
    sweep.table_length = table_length(sweep, sweep.chunk_channels)

    cdef int64_t elements = outer * period  # of one chunk
    cdef int64_t min_split_elements = max(<int64_t>MIN_SPLIT_ELEMENTS, TABLE_USES_PER_SPLIT * sweep.table_length)
    cdef int64_t max_splits = max(<int64_t>USUAL_MAX_SPLITS, elements // LONG_SPLIT_ELEMENTS)
    sweep.splits = clamp(elements // min_split_elements, 1, clamp(MAX_PARTIAL_SUMS // channels, 1, max_splits))
    if sweep.splits > SPLIT_UNIT:
        sweep.splits -= sweep.splits % SPLIT_UNIT
    if sweep.chunks > 1:
        sweep.splits = clamp(outer, 1, sweep.splits)
    sweep.writing_tasks = sweep.tasks = sweep.splits * sweep.chunks

    sweep.buffers_bytes = BUFFER_COUNT * padded_pitch(SEGMENT_ELEMENTS * simd.real_bytes)
    sweep.tables_bytes = (TABLES * table_pitch(sweep)
                          + MAX_SUMS * round_up(sweep.table_length * sizeof(double), CACHE_LINE))


cdef void spread_writing(Sweep* sweep, int64_t threads) noexcept nogil:
    # Gives each thread as many writing tasks, as long as they stay worth their start.
    require(sweep.chunks == 1)
    cdef int64_t most = element_count(sweep) // max(<int64_t>MIN_WRITTEN_ELEMENTS, MIN_TABLE_USES * sweep.table_length)
    sweep.writing_tasks = clamp(most, sweep.splits, round_up(sweep.splits, threads))


# ---- Tasks

cdef int sweep_threads(const Sweep* sweep, Team* team, int64_t tasks) noexcept nogil:
    cdef int64_t elements = element_count(sweep)
    return threads_for(team, tasks if elements >= 2 * TASK_ELEMENTS else 1, elements)  # a cycle each, at the least


cdef void run_sweep(const Sweep* sweep, Team* team, TaskFunction run, const void* args, int64_t tasks) noexcept nogil:
    # A small team takes several tasks in a row, since long stretches of memory are the faster to read.
    cdef int threads = sweep_threads(sweep, team, tasks)
    run_tasks(team, run, args, tasks, max(tasks // (GRABS_PER_THREAD * threads), 1), threads,
              <double>CYCLES_PER_ELEMENT * element_count(sweep) / tasks)


cdef Span flat_span(const Sweep* sweep, int64_t tasks, int64_t task) noexcept nogil:
    # One of so many equal ranges of all elements.
    cdef int64_t units = ceil_div(element_count(sweep), SPLIT_ALIGNMENT)
    cdef int64_t first = range_start(units, tasks, task) * SPLIT_ALIGNMENT
    cdef int64_t end = min(range_start(units, tasks, task + 1) * SPLIT_ALIGNMENT, element_count(sweep))
    return Span(first=first, length=end - first, period=0, ranges=1)


cdef Span span_of(const Sweep* sweep, int64_t task) noexcept nogil:
    require(0 <= task < sweep.tasks)
    cdef int64_t split = task // sweep.chunks
    cdef int64_t channel = task % sweep.chunks * sweep.chunk_channels
    cdef int64_t period = sweep.channels * sweep.inner
    cdef int64_t first, end
    if sweep.chunks == 1:
        return flat_span(sweep, sweep.splits, split)
    # Here the splits divide the outer axis.
    first, end = range_start(sweep.outer, sweep.splits, split), range_start(sweep.outer, sweep.splits, split + 1)
    cdef int64_t channels = min(sweep.chunk_channels, sweep.channels - channel)
    return Span(first=first * period + channel * sweep.inner, length=channels * sweep.inner, period=period,
                ranges=end - first)


# ---- Tables

cdef void begin_tables(ChannelTables* tables, const Sweep* sweep, int64_t task, char* memory,
                       int sum_count) noexcept nogil:
    # Starts with sums of 0, and no coefficients. In `memory` lie the coefficients, then the sums, then their totals.
    require(0 <= task < max(sweep.tasks, sweep.writing_tasks) and 0 <= sum_count <= MAX_SUMS)
    cdef int which
    tables.sweep, tables.memory = sweep, memory
    tables.first_channel = task % sweep.chunks * sweep.chunk_channels
    tables.channels = min(sweep.chunk_channels, sweep.channels - tables.first_channel)
    tables.length = table_length(sweep, tables.channels)
    tables.coefficient_count, tables.sum_count, tables.unflushed = 0, sum_count, 0
    for which in range(sum_count):
        tables.sums[which] = memory + (COEFFICIENTS + which) * table_pitch(sweep)
        tables.totals[which] = <double*>(memory + TABLES * table_pitch(sweep)) + which * sweep.table_length
        memset(tables.sums[which], 0, table_pitch(sweep))
        memset(tables.totals[which], 0, sweep.table_length * sizeof(double))


cdef void add_coefficient(ChannelTables* tables, const char* per_channel) noexcept nogil:
    # Appends the next coefficient, from a real for each of the task's channels. Those must outlast the tables.
    require(tables.coefficient_count < COEFFICIENTS)
    cdef const Simd* simd = tables.sweep.simd
    cdef int64_t inner = tables.sweep.inner
    cdef int64_t period_bytes = tables.channels * inner * simd.real_bytes
    cdef bint needs_copy = tables.length != tables.channels
    cdef char* table = tables.memory + tables.coefficient_count * table_pitch(tables.sweep)
    cdef int64_t channel, entry, repeat
    cdef double value
    tables.coefficients[tables.coefficient_count] = table if needs_copy else per_channel
    tables.coefficient_count += 1
    if not needs_copy:
        return
    if inner == 1:
        memcpy(table, per_channel, period_bytes)
    else:
        for channel in range(tables.channels):
            value = get_real(simd, per_channel, channel)
            for entry in range(channel * inner, (channel + 1) * inner):
                set_real(simd, table, entry, value)
    for repeat in range(1, tables.length // (tables.channels * inner)):
        memcpy(table + repeat * period_bytes, table, period_bytes)


cdef void flush_tables(ChannelTables* tables) noexcept nogil:
    cdef int which
    for which in range(tables.sum_count):
        tables.sweep.simd.flush_sums(tables.totals[which], tables.sums[which], tables.length)
    tables.unflushed = 0


cdef void total_sums(ChannelTables* tables) noexcept nogil:
    # Ends a task. Afterwards `totals[which][channel]` is a channel's whole sum.
    cdef int64_t inner = tables.sweep.inner
    cdef int64_t channel, repeat, entry
    cdef double total
    cdef int which
    if not tables.sweep.per_element:
        return
    flush_tables(tables)
    if tables.length == tables.channels:
        return
    cdef int64_t repeats = tables.length // (tables.channels * inner)
    for which in range(tables.sum_count):
        for channel in range(tables.channels):  # in place: no later channel has an entry this early
            total = 0
            for repeat in range(repeats):
                for entry in range(inner):
                    total += tables.totals[which][(repeat * tables.channels + channel) * inner + entry]
            tables.totals[which][channel] = total


# ---- Segments

cdef inline void advance_operands(Row* row, int64_t elements, int64_t real_bytes) noexcept nogil:
    row.first_bit += elements
    row.x += elements * real_bytes
    if row.dy:
        row.dy += elements * real_bytes
    if row.residual:
        row.residual += elements * real_bytes
    if row.out:
        row.out += elements * real_bytes


cdef void run_segment(ChannelTables* tables, RowKernel kernel, const Row* segment, int64_t first) noexcept nogil:
    # `segment` has the operands from element `first` on, and their count; this adds the coefficients and the sums.
    # Each call of the kernel goes as far as the end of the tables. A part of a run takes a call of its own.
    require(0 < segment.count <= SEGMENT_ELEMENTS and segment.x != NULL)
    cdef const Sweep* sweep = tables.sweep
    cdef int64_t real_bytes = sweep.simd.real_bytes
    cdef int64_t left = segment.count
    cdef int64_t entry  # of the tables, for the next element
    cdef int64_t into_run = 0  # how far that element is from the start of its run
    cdef int64_t runs, done
    cdef Row row = segment[0]
    cdef int which
    if sweep.chunks > 1:  # count from the chunk's first channel
        first = first % (sweep.channels * sweep.inner) - tables.first_channel * sweep.inner
    if sweep.per_element:
        entry = first % tables.length
    else:
        entry, into_run = first // sweep.inner % tables.channels, first % sweep.inner
    row.per_element = sweep.per_element
    for which in range(tables.sum_count, MAX_SUMS):
        row.sums[which] = NULL
    for which in range(tables.coefficient_count, COEFFICIENTS):
        row.coefficients[which] = NULL

    while left > 0:
        row.count = min(left, tables.length - entry if sweep.per_element else sweep.inner - into_run)
        runs = 1 if sweep.per_element or into_run else min(left // row.count, tables.channels - entry)
        row.extra_runs = runs - 1
        for which in range(tables.coefficient_count):
            row.coefficients[which] = tables.coefficients[which] + entry * real_bytes
        for which in range(tables.sum_count):
            row.sums[which] = (tables.sums[which] + entry * real_bytes if sweep.per_element
                               else <char*>&tables.totals[which][entry])
        kernel(&row)
        done = row.count * runs
        advance_operands(&row, done, real_bytes)
        left -= done
        entry = 0 if sweep.per_element or entry + runs == tables.channels else entry + runs
        into_run = 0

    if tables.sum_count:
        tables.unflushed += segment.count
    if sweep.per_element and tables.unflushed >= TERMS_PER_FLUSH * tables.length:
        flush_tables(tables)


cdef void choose_output(const Sweep* sweep, Row* segment, const Linear* result, int64_t first, Mode mode,
                        char* local) noexcept nogil:
    # Points the segment's output at the result, if the SIMD kernels can write there, and else at the RESULT_BUFFER.
    # Streaming stores need whole cache lines in every call.
    cdef char* place = result.array.data + first * result.array.itemsize
    cdef int64_t row_bytes = (sweep.table_length if sweep.per_element else sweep.inner) * result.array.itemsize
    cdef bint holds_reals = is_dense(result) and result.array.kind == real_kind(sweep.simd)
    cdef bint has_whole_lines = <uintptr_t>place % CACHE_LINE == 0 and row_bytes % CACHE_LINE == 0
    if holds_reals and (mode != STREAM or has_whole_lines):
        segment.out, segment.mode = place, mode
    else:
        segment.out, segment.mode = segment_buffer(sweep, local, RESULT_BUFFER), WRITE


cdef void store_output(const Sweep* sweep, const Row* segment, const Linear* result, int64_t first, Mode mode,
                       char* local) noexcept nogil:
    # Moves the segment's output into the result, if choose_output sent it to the buffer.
    cdef char* buffer = segment_buffer(sweep, local, RESULT_BUFFER)
    if segment.out == buffer:
        move_range(sweep.simd, result, first, segment.count, buffer, UNPACK, mode)
