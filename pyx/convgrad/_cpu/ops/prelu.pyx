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
from convgrad._cpu.runtime.integers cimport CACHE_LINE, round_up
from convgrad._cpu.runtime.processor cimport simd_for, write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, keep_going_at, open_team, reserve
from convgrad._cpu.tensor.linear cimport Linear, linearize_view, move_range, order_axes, read_range
from convgrad._cpu.tensor.strided cimport UNPACK, set_real


cdef struct Prelu:
    const PreluProblem* problem
    Sweep sweep
    Linear x, dy, result, alpha, dalpha
    Mode mode


cdef void linearize_operands(Prelu* args, const int* order) noexcept nogil:
    cdef const PreluProblem* problem = args.problem
    cdef int sample_order[MAX_RANK]
    cdef const int* alpha_order = &sample_order[0] if problem.mode == PRELU_ELEMENT else <int*>NULL
    cdef int place
    for place in range(1, problem.x.rank):
        sample_order[place - 1] = order[place] - 1
    linearize_view(&args.x, &problem.x, order)
    linearize_view(&args.alpha, &problem.alpha, alpha_order)
    if problem.dy.present:
        linearize_view(&args.dy, &problem.dy, order)
    if problem.result.present:
        linearize_view(&args.result, &problem.result, order)
    if problem.dalpha.present:
        linearize_view(&args.dalpha, &problem.dalpha, alpha_order)


cdef bint plan_prelu(Prelu* args, const PreluProblem* problem) noexcept nogil:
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
    args.problem = problem
    linearize_operands(args, order)
    plan_sweep(&args.sweep, simd_for(x.kind), sizes[0], sizes[1], sizes[2], True)
    args.mode = write_mode(<double>sizes[0] * sizes[1] * sizes[2] * x.itemsize, problem.accumulate)
    if not problem.accumulate and problem.result.present and (
            problem.result.data == x.data or (problem.dy.present and problem.result.data == problem.dy.data)):
        args.mode = WRITE  # its lines are in the cache already
    return True


cdef void store_dalpha(const Prelu* args, const double* totals, int64_t splits, int64_t first, int64_t count,
                       char* spare) noexcept nogil:
    # `totals` is [cut][channel], from the first channel on.
    cdef int64_t channel, split
    cdef double total
    for channel in range(count):
        total = 0
        for split in range(splits):
            total += totals[split * args.sweep.channels + channel]
        set_real(args.sweep.simd, spare, channel, total)
    move_range(args.sweep.simd, &args.dalpha, first, count, spare, UNPACK, ADD if args.problem.accumulate else WRITE)


cdef void prelu_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Prelu* args = <const Prelu*>plan
    cdef const PreluProblem* problem = args.problem
    cdef const Sweep* sweep = &args.sweep
    cdef char* tables = local + sweep.spare_bytes
    cdef char* alpha = tables + sweep.tally_bytes
    cdef char* spare_result = spare_strip(sweep, local, 2)
    cdef Span span = span_of(sweep, task)
    cdef int64_t strips = 0
    cdef int64_t run, done, first
    cdef Tally tally
    cdef Row strip
    begin_tally(&tally, sweep, task, tables, problem.dalpha.present)
    add_coefficient(&tally, tables, read_range(sweep.simd, &args.alpha, tally.first_channel, tally.channels, alpha))
    strip.dy = strip.residual = strip.out = NULL
    strip.first_bit = 0
    for run in range(span.runs):
        done = 0
        while done < span.length:
            if not keep_going_at(team, thread, strips):
                return
            first, strip.count = span.first + run * span.period + done, min(<int64_t>STRIP, span.length - done)
            strip.x = read_range(sweep.simd, &args.x, first, strip.count, spare_strip(sweep, local, 0))
            if problem.dy.present:
                strip.dy = read_range(sweep.simd, &args.dy, first, strip.count, spare_strip(sweep, local, 1))
            if problem.result.present:
                aim_strip(sweep, &strip, &args.result, first, args.mode, spare_result)
            run_strip(&tally, sweep.simd.prelu_grad if problem.dy.present else sweep.simd.prelu, &strip, first)
            land_strip(sweep, &strip, &args.result, first, args.mode, spare_result)
            done, strips = done + STRIP, strips + 1
    end_tally(&tally)
    if problem.dalpha.present and sweep.splits == 1:
        store_dalpha(args, tally.totals[0], 1, tally.first_channel, tally.channels, alpha)
    elif problem.dalpha.present:
        memcpy(<double*>team.shared + task // sweep.chunks * sweep.channels + tally.first_channel, tally.totals[0],
               tally.channels * sizeof(double))


cdef convgrad_status run_prelu(convgrad_context* context, const PreluProblem* problem) noexcept nogil:
    cdef Prelu args
    cdef Team team
    if not plan_prelu(&args, problem):
        return CONVGRAD_OK
    cdef const Sweep* sweep = &args.sweep
    cdef bint merges = problem.dalpha.present and sweep.splits > 1
    cdef int64_t partial_bytes = round_up(sweep.splits * sweep.channels * sizeof(double), CACHE_LINE)
    form_team(&team, context)
    reserve(&team, partial_bytes + sweep.channels * sweep.simd.real_bytes if merges else 0,
            sweep.spare_bytes + sweep.tally_bytes + sweep.chunk * sweep.simd.real_bytes)
    if not open_team(&team):
        return team.status
    run_sweep(sweep, &team, prelu_task, &args)
    if merges:
        store_dalpha(&args, <double*>team.shared, sweep.splits, 0, sweep.channels, team.shared + partial_bytes)
    return close_team(&team)
