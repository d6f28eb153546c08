"""PReLU and its gradients, in one pass in x's memory order (elementwise/sweep.pyx).

    y = x > 0 ? x : alpha * x      dx = x > 0 ? dy : alpha * dy      dalpha = sum of x * dy where not x > 0

To the pass, a channel is whatever shares one alpha: all of x, one of its channels, or one element of every sample.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport MAX_RANK, PRELU_ALL, PRELU_ELEMENT, View
from convgrad._cpu.elementwise.sweep cimport (
    DY_BUFFER, SEGMENT_ELEMENTS, X_BUFFER, ChannelTables, Span, Sweep, add_coefficient, begin_tables, choose_output,
    element_count, plan_sweep, run_segment, run_sweep, segment_buffer, span_of, store_output, tables_memory, total_sums,
)
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Mode, Row
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, round_up
from convgrad._cpu.runtime.processor cimport simd_for, write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, init_team, keep_going_at, open_team, reserve
from convgrad._cpu.tensor.linear cimport Linear, linearize_view, move_range, order_axes, read_range
from convgrad._cpu.tensor.strided cimport UNPACK, set_real

# The axes of x, in the order of the pass, fall into these three sections of a Sweep.
cdef enum:
    OUTER
    CHANNELS
    INNER

cdef struct Prelu:
    const PreluProblem* problem
    Sweep sweep
    Linear x
    Linear alpha
    Linear dy  # this and the next two are set only if the problem has them
    Linear result  # y or dx
    Linear dalpha
    Mode mode  # in which the result is stored


cdef void linearize_operands(Prelu* prelu, const int* order) noexcept nogil:
    # `order` has the axes of x from the outermost in. An alpha for each element has them all but the batch.
    cdef const PreluProblem* problem = prelu.problem
    cdef int sample_order[MAX_RANK]
    cdef const int* alpha_order = &sample_order[0] if problem.mode == PRELU_ELEMENT else <int*>NULL
    cdef int place
    for place in range(1, problem.x.rank):
        sample_order[place - 1] = order[place] - 1
    linearize_view(&prelu.x, &problem.x, order)
    linearize_view(&prelu.alpha, &problem.alpha, alpha_order)
    if problem.dy.present:
        linearize_view(&prelu.dy, &problem.dy, order)
    if problem.result.present:
        linearize_view(&prelu.result, &problem.result, order)
    if problem.dalpha.present:
        linearize_view(&prelu.dalpha, &problem.dalpha, alpha_order)


cdef void put_batch_first(int* order, int rank) noexcept nogil:
    cdef int place
    for place in range(rank - 1, 0, -1):
        if order[place] == 0:
            order[place], order[place - 1] = order[place - 1], 0


cdef void size_sections(const PreluProblem* problem, const int* order, int64_t* sizes) noexcept nogil:
    # Multiplies the lengths of x's axes into sizes[OUTER], sizes[CHANNELS] and sizes[INNER].
    cdef int section = OUTER
    cdef int place
    sizes[OUTER] = sizes[CHANNELS] = sizes[INNER] = 1
    for place in range(problem.x.rank):
        if problem.mode == PRELU_ELEMENT:
            section = OUTER if place == 0 else CHANNELS
        elif problem.mode != PRELU_ALL and order[place] == problem.channel_axis:
            section = CHANNELS
        elif section == CHANNELS:
            section = INNER
        sizes[section] *= problem.x.shape[order[place]]


cdef inline bint overwrites_operand(const PreluProblem* problem) noexcept nogil:
    if problem.accumulate or not problem.result.present:
        return False
    return problem.result.data == problem.x.data or (problem.dy.present and problem.result.data == problem.dy.data)


cdef bint plan_prelu(Prelu* prelu, const PreluProblem* problem) noexcept nogil:
    # Returns False if there is nothing to write. An empty x still has a dalpha, of zeros.
    cdef const View* x = &problem.x
    cdef int order[MAX_RANK]
    cdef int64_t sizes[3]
    order_axes(x, order)
    if problem.mode == PRELU_ELEMENT:
        put_batch_first(order, x.rank)
    size_sections(problem, order, sizes)
    if sizes[CHANNELS] == 0 or (sizes[OUTER] * sizes[INNER] == 0 and not problem.dalpha.present):
        return False
    if sizes[INNER] == 0:  # a Sweep may be empty only along its outer axis
        sizes[OUTER], sizes[INNER] = 0, 1
    prelu.problem = problem
    linearize_operands(prelu, order)
    plan_sweep(&prelu.sweep, simd_for(x.kind), sizes[OUTER], sizes[CHANNELS], sizes[INNER], True)
    prelu.mode = write_mode(<double>element_count(&prelu.sweep) * x.itemsize, problem.accumulate)
    if overwrites_operand(problem):
        prelu.mode = WRITE  # its lines are in the cache already, so streaming would save nothing
    return True


cdef void store_dalpha(const Prelu* prelu, const double* totals, int64_t splits, int64_t first, int64_t count,
                       char* buffer) noexcept nogil:
    # Adds up the splits of `count` channels from the `first` on, and stores them by way of `buffer`, as reals. `totals`
    # is [split][channel], and starts with that channel.
    cdef int64_t channel, split
    cdef double total
    for channel in range(count):
        total = 0
        for split in range(splits):
            total += totals[split * prelu.sweep.channels + channel]
        set_real(prelu.sweep.simd, buffer, channel, total)
    cdef Mode mode = ADD if prelu.problem.accumulate else WRITE
    move_range(prelu.sweep.simd, &prelu.dalpha, first, count, buffer, UNPACK, mode)


cdef inline void prelu_segment(const Prelu* prelu, ChannelTables* tables, int64_t first, int64_t count,
                               char* local) noexcept nogil:
    cdef const Sweep* sweep = &prelu.sweep
    cdef bint backward = prelu.problem.dy.present
    cdef Row segment
    segment.first_bit, segment.count = 0, count
    segment.dy = segment.residual = segment.out = NULL
    segment.x = read_range(sweep.simd, &prelu.x, first, count, segment_buffer(sweep, local, X_BUFFER))
    if backward:
        segment.dy = read_range(sweep.simd, &prelu.dy, first, count, segment_buffer(sweep, local, DY_BUFFER))
    if prelu.problem.result.present:
        choose_output(sweep, &segment, &prelu.result, first, prelu.mode, local)
    run_segment(tables, sweep.simd.prelu_grad if backward else sweep.simd.prelu, &segment, first)
    store_output(sweep, &segment, &prelu.result, first, prelu.mode, local)


cdef void prelu_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # With one split a task stores its channels of dalpha. With more it leaves their sums in shared scratch.
    cdef const Prelu* prelu = <const Prelu*>args
    cdef const Sweep* sweep = &prelu.sweep
    cdef bint wants_dalpha = prelu.problem.dalpha.present
    cdef char* channel_buffer = tables_memory(sweep, local, 0) + sweep.tables_bytes  # for alpha, and later for dalpha
    cdef Span span = span_of(sweep, task)
    cdef int64_t segments = 0
    cdef int64_t index, first, end
    cdef ChannelTables tables
    begin_tables(&tables, sweep, task, tables_memory(sweep, local, 0), 1 if wants_dalpha else 0)
    cdef const char* alpha = read_range(sweep.simd, &prelu.alpha, tables.first_channel, tables.channels, channel_buffer)
    add_coefficient(&tables, alpha)
    for index in range(span.ranges):
        first = span.first + index * span.period
        end = first + span.length
        while first < end:
            if not keep_going_at(team, thread, segments):
                return
            prelu_segment(prelu, &tables, first, min(<int64_t>SEGMENT_ELEMENTS, end - first), local)
            first, segments = first + SEGMENT_ELEMENTS, segments + 1
    total_sums(&tables)
    if wants_dalpha and sweep.splits == 1:
        store_dalpha(prelu, tables.totals[0], 1, tables.first_channel, tables.channels, channel_buffer)
    elif wants_dalpha:
        memcpy(<double*>team.shared + task // sweep.chunks * sweep.channels + tables.first_channel, tables.totals[0],
               tables.channels * sizeof(double))


cdef convgrad_status run_prelu(convgrad_context* context, const PreluProblem* problem) noexcept nogil:
    require(problem.dy.present or not problem.dalpha.present)
    cdef Prelu prelu
    cdef Team team
    if not plan_prelu(&prelu, problem):
        return CONVGRAD_OK
    cdef const Sweep* sweep = &prelu.sweep
    cdef bint merges_splits = problem.dalpha.present and sweep.splits > 1
    cdef int64_t partial_bytes = round_up(sweep.splits * sweep.channels * sizeof(double), CACHE_LINE)
    init_team(&team, context)
    reserve(&team, partial_bytes + sweep.channels * sweep.simd.real_bytes if merges_splits else 0,
            sweep.buffers_bytes + sweep.tables_bytes + sweep.chunk_channels * sweep.simd.real_bytes)
    if not open_team(&team):
        return team.status
    run_sweep(sweep, &team, prelu_task, &prelu, sweep.tasks)
    if merges_splits:
        store_dalpha(&prelu, <double*>team.shared, sweep.splits, 0, sweep.channels, team.shared + partial_bytes)
    return close_team(&team)
