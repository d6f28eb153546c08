"""PReLU and its gradients, in one pass in x's memory order.

    y = x > 0 ? x : alpha * x      dx = x > 0 ? dy : alpha * dy      dalpha = sum of x * dy where not x > 0
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport MAX_RANK, PRELU_ALL, PRELU_ELEMENT, View
from convgrad._cpu.elementwise.sweep cimport (
    STRIP, Span, Sweep, Tally, add_coefficient, aim_strip, begin_tally, end_tally, land_strip, plan_sweep, run_strip,
    run_sweep, span_of, spare_strip,
)
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Mode, Row
from convgrad._cpu.runtime.integers cimport LINE, round_up
from convgrad._cpu.runtime.processor cimport leaves_for, write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, keep_going_at, open_team, reserve
from convgrad._cpu.tensor.linear cimport Linear, linearize_view, move_range, order_axes, read_range
from convgrad._cpu.tensor.strided cimport UNPACK, set_real


cdef struct Prelu:
    const PreluProblem* problem
    Sweep sweep
    Linear x, dy, result, alpha, dalpha
    Mode mode


cdef void linearize_operands(Prelu* task, const int* order) noexcept nogil:
    cdef const PreluProblem* problem = task.problem
    cdef int sample_order[MAX_RANK]
    cdef const int* alpha_order = &sample_order[0] if problem.mode == PRELU_ELEMENT else <int*>NULL
    cdef int place
    for place in range(1, problem.x.rank):
        sample_order[place - 1] = order[place] - 1
    linearize_view(&task.x, &problem.x, order)
    linearize_view(&task.alpha, &problem.alpha, alpha_order)
    if problem.dy.present:
        linearize_view(&task.dy, &problem.dy, order)
    if problem.result.present:
        linearize_view(&task.result, &problem.result, order)
    if problem.dalpha.present:
        linearize_view(&task.dalpha, &problem.dalpha, alpha_order)


cdef bint plan_prelu(Prelu* task, const PreluProblem* problem) noexcept nogil:
    # Returns False if there is nothing to write.
    cdef const View* x = &problem.x
    cdef int order[MAX_RANK]
    cdef int64_t sizes[3]  # before the channels in memory, the channels, and after them
    cdef int place
    cdef int part = 0
    order_axes(x, order)
    if problem.mode == PRELU_ELEMENT:
        for place in range(x.rank - 1, 0, -1):
            if order[place] == 0:
                order[place], order[place - 1] = order[place - 1], 0
    sizes[:] = [1, 1, 1]
    for place in range(x.rank):
        if problem.mode == PRELU_ELEMENT:
            part = min(place, 1)
        elif problem.mode != PRELU_ALL:
            part = 1 if order[place] == problem.channel_axis else 2 if part else 0
        sizes[part] *= x.shape[order[place]]
    if sizes[1] == 0 or (sizes[0] * sizes[2] == 0 and not problem.dalpha.present):
        return False
    if sizes[2] == 0:
        sizes[0], sizes[2] = 0, 1
    task.problem = problem
    linearize_operands(task, order)
    plan_sweep(&task.sweep, leaves_for(x.kind), sizes[0], sizes[1], sizes[2], True)
    task.mode = write_mode(<double>sizes[0] * sizes[1] * sizes[2] * x.itemsize, problem.accumulate)
    if not problem.accumulate and problem.result.present and (
            problem.result.data == x.data or (problem.dy.present and problem.result.data == problem.dy.data)):
        task.mode = WRITE  # its lines are in the cache already
    return True


cdef void store_dalpha(const Prelu* task, const double* totals, int64_t cuts, int64_t first, int64_t count,
                       char* spare) noexcept nogil:
    # `totals` is [cut][channel], from the first channel on.
    cdef int64_t channel, cut
    cdef double total
    for channel in range(count):
        total = 0
        for cut in range(cuts):
            total += totals[cut * task.sweep.channels + channel]
        set_real(task.sweep.leaves, spare, channel, total)
    move_range(task.sweep.leaves, &task.dalpha, first, count, spare, UNPACK, ADD if task.problem.accumulate else WRITE)


cdef void prelu_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const Prelu* task = <const Prelu*>plan
    cdef const PreluProblem* problem = task.problem
    cdef const Sweep* sweep = &task.sweep
    cdef char* tables = own + sweep.spare_bytes
    cdef char* alpha = tables + sweep.tally_bytes
    cdef char* spare_result = spare_strip(sweep, own, 2)
    cdef Span span = span_of(sweep, piece)
    cdef int64_t strips = 0
    cdef int64_t run, done, first
    cdef Tally tally
    cdef Row strip
    begin_tally(&tally, sweep, piece, tables, problem.dalpha.present)
    add_coefficient(&tally, tables, read_range(sweep.leaves, &task.alpha, tally.first_channel, tally.channels, alpha))
    strip.dy = strip.residual = strip.out = NULL
    strip.first_bit = 0
    for run in range(span.runs):
        done = 0
        while done < span.length:
            if not keep_going_at(team, thread, strips):
                return
            first, strip.count = span.first + run * span.period + done, min(<int64_t>STRIP, span.length - done)
            strip.x = read_range(sweep.leaves, &task.x, first, strip.count, spare_strip(sweep, own, 0))
            if problem.dy.present:
                strip.dy = read_range(sweep.leaves, &task.dy, first, strip.count, spare_strip(sweep, own, 1))
            if problem.result.present:
                aim_strip(sweep, &strip, &task.result, first, task.mode, spare_result)
            run_strip(&tally, sweep.leaves.prelu_grad if problem.dy.present else sweep.leaves.prelu, &strip, first)
            land_strip(sweep, &strip, &task.result, first, task.mode, spare_result)
            done, strips = done + STRIP, strips + 1
    end_tally(&tally)
    if problem.dalpha.present and sweep.cuts == 1:
        store_dalpha(task, tally.totals[0], 1, tally.first_channel, tally.channels, alpha)
    elif problem.dalpha.present:
        memcpy(<double*>team.shared + piece // sweep.chunks * sweep.channels + tally.first_channel, tally.totals[0],
               tally.channels * sizeof(double))


cdef convgrad_status run_prelu(convgrad_context* context, const PreluProblem* problem) noexcept nogil:
    cdef Prelu task
    cdef Team team
    if not plan_prelu(&task, problem):
        return CONVGRAD_OK
    cdef const Sweep* sweep = &task.sweep
    cdef bint merges = problem.dalpha.present and sweep.cuts > 1
    cdef int64_t partial_bytes = round_up(sweep.cuts * sweep.channels * sizeof(double), LINE)
    form_team(&team, context)
    reserve(&team, partial_bytes + sweep.channels * sweep.leaves.real_bytes if merges else 0,
            sweep.spare_bytes + sweep.tally_bytes + sweep.chunk * sweep.leaves.real_bytes)
    if not open_team(&team):
        return team.status
    run_sweep(sweep, &team, prelu_piece, &task)
    if merges:
        store_dalpha(&task, <double*>team.shared, sweep.cuts, 0, sweep.channels, team.shared + partial_bytes)
    return close_team(&team)
