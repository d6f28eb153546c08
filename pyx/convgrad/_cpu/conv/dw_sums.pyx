"""The way from a task's accumulators to dw and the bias gradient.

    sums (reals, local) --flush--> totals (float64, local) --store--> partial dw (reals, shared) --merge--> dw

A short sum needs no totals, and a single split mostly needs no partial dw. The shared scratch holds the partial bias
gradients as float64, [split][channel], and then the partial dws, [split][group][out][row]. They are added in the order
of the splits, so the bits do not depend on the threads.
"""

from libc.string cimport memset

from convgrad._cpu.conv.job cimport NAN_CONFINED, PLAIN_SUM, Job
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Move
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, ceil_div, round_up
from convgrad._cpu.runtime.team cimport raise_flag, read_flag, run_ranges, run_tasks, threads_for
from convgrad._cpu.tensor.linear cimport Linear, add_axis, begin_linear, is_dense, move_range
from convgrad._cpu.tensor.strided cimport (
    CHANNEL, DEPTH, GROUP, OUT, PACK, UNPACK, WIDTH, Strided, array_at, array_in, move, real_array, real_kind, set_real,
    write_value,
)

cdef enum:
    MERGED_PER_TASK = 2048  # entries of dw, at most
    MERGED_BYTES_PER_CYCLE = 4  # of the partial results, roughly
    BIAS_TERM_CYCLES = 3  # to add one split's sum of a channel
    BIAS_STORE_CYCLES = 20

cdef struct BiasMerge:
    const Plan* plan
    char* shared


cdef inline int64_t dw_entries(const Job* job) noexcept nogil:
    cdef const Geometry* shape = &job.geometry
    return (shape.groups * shape.out_channels * shape.in_channels
            * shape.axis[0].kernel * shape.axis[1].kernel * shape.axis[2].kernel)


cdef inline int64_t accumulators(const Plan* plan) noexcept nogil:
    return plan.sums.size // plan.simd.real_bytes


cdef Linear linear_dw(const Job* job) noexcept nogil:
    # dw in the order of a partial one.
    cdef Linear linear
    cdef int axis
    begin_linear(&linear, &job.dw)
    add_axis(&linear, job.geometry.groups, job.dw.step[GROUP])
    add_axis(&linear, job.geometry.out_channels, job.dw.step[OUT])
    add_axis(&linear, job.geometry.in_channels, job.dw.step[CHANNEL])
    for axis in range(3):
        add_axis(&linear, job.geometry.axis[axis].kernel, job.dw.step[DEPTH + axis])
    return linear


cdef bint skips_partials(const Plan* plan) noexcept nogil:
    # A single split goes straight to a dense dw. But what is added to dw cannot be taken back for the fallback.
    cdef Linear linear = linear_dw(plan.job)
    cdef bint may_fall_back = plan.algorithm.accuracy < NAN_CONFINED
    return plan.splits == 1 and is_dense(&linear) and not (may_fall_back and plan.job.accumulate)


cdef inline int64_t partial_bias_bytes(const Plan* plan) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t channels = shape.groups * shape.out_channels if plan.job.dbias.present else 0
    return round_up(plan.splits * channels * sizeof(double), CACHE_LINE)


cdef inline char* partial_dw(const Plan* plan, char* shared, int64_t split) noexcept nogil:
    return shared + plan.partials_at + partial_bias_bytes(plan) + split * dw_entries(plan.job) * plan.simd.real_bytes


cdef void plan_sums(Plan* plan) noexcept nogil:
    cdef int64_t partial_dws = plan.splits if plan.job.wants_dw and not skips_partials(plan) else 0
    plan.partials_at = add_buffer(
        &plan.shared_bytes, partial_bias_bytes(plan) + partial_dws * dw_entries(plan.job) * plan.simd.real_bytes)
    cdef bint has_many_blocks = ceil_div(plan.blocks.count, plan.splits) > plan.sums.blocks_per_flush
    plan.sums.is_long = has_many_blocks or plan.sums.lanes > 1  # lanes are added up in the totals
    if plan.algorithm.inverse_transform_dw:
        plan.sums.untransformed_at = add_buffer(&plan.local_bytes, plan.sums.size)
    if plan.sums.is_long:
        plan.sums.totals_at = add_buffer(&plan.local_bytes, accumulators(plan) * sizeof(double))


cdef void begin_sums(Worker* worker) noexcept nogil:
    cdef const Plan* plan = worker.plan
    if plan.sums.is_long:
        memset(worker.local + plan.sums.totals_at, 0, accumulators(plan) * sizeof(double))
        memset(worker.local + plan.sums.at, 0, plan.sums.size)  # a short chunk leaves some unwritten, yet all are read


cdef void leave_transformed_domain(Worker* worker, const Box* box) noexcept nogil:
    # Sets the sums to those of the transformed blocks plus those of the others. Blocks with a value that is not finite
    # are among the others, so such a value in the first kind shows that a transform has overflowed.
    cdef const Plan* plan = worker.plan
    cdef char* sums = worker.local + plan.sums.at
    cdef Strided target = real_array(plan.simd, sums)
    cdef Strided others = real_array(plan.simd, worker.local + plan.sums.untransformed_at)
    if worker.has_transformed:
        plan.algorithm.inverse_transform_dw(worker, box)
        if not plan.simd.all_finite(sums, accumulators(plan)):
            raise_flag(worker.needs_fallback)
    else:
        memset(sums, 0, plan.sums.size)
    if worker.has_untransformed:
        target.step[WIDTH] = others.step[WIDTH] = target.itemsize
        move(plan.simd, &others, &target, [1, 1, 1, 1, 1, accumulators(plan)], PACK, ADD)
    worker.has_transformed = worker.has_untransformed = False


cdef void flush_sums(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    if plan.algorithm.inverse_transform_dw and not read_flag(worker.needs_fallback):
        leave_transformed_domain(worker, box)
    if plan.sums.is_long:
        plan.simd.flush_sums(<double*>(worker.local + plan.sums.totals_at), worker.local + plan.sums.at,
                             accumulators(plan))
    worker.is_first_block = True


cdef void round_totals(const Plan* plan, const double* totals, char* sums) noexcept nogil:
    # Brings the totals back into the sums. An entry's parts are added up into its first lane.
    cdef int64_t lanes = plan.sums.lanes
    cdef int64_t entry, lane
    cdef double total
    for entry in range(accumulators(plan) // lanes):
        total = 0
        for lane in range(lanes):
            total += totals[entry * lanes + lane]
        set_real(plan.simd, sums, entry * lanes, total)


cdef void store_sums(Worker* worker, const Box* box, int64_t split) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Job* job = plan.job
    cdef Strided sums = array_in(&plan.sums.layout, worker.local + plan.sums.at)
    if read_flag(worker.needs_fallback):
        return
    if plan.sums.is_long:
        round_totals(plan, <double*>(worker.local + plan.sums.totals_at), sums.data)

    cdef bint is_final = skips_partials(plan)
    cdef Strided target = job.dw if is_final else real_array(plan.simd, partial_dw(plan, worker.shared, split))
    target.step[WIDTH] = target.itemsize  # as in the sums, this axis counts rows
    target.step[OUT] = target.itemsize * job.geometry.in_channels * plan.taps
    target.step[GROUP] = target.step[OUT] * job.geometry.out_channels
    cdef Box chunk
    chunk.start[:] = [box.start[CHANNEL], box.start[GROUP], 0, 0, 0, worker.first_row]
    chunk.count[:] = [box.count[CHANNEL], box.count[GROUP], 1, 1, 1, worker.rows]
    if plan.pack.backward:  # the box has the one channel of x in each group, and the sums have all of its filters
        require(job.geometry.in_channels == 1)
        chunk.count[OUT], chunk.count[WIDTH] = job.geometry.out_channels, plan.taps
    target = array_at(&target, chunk.start)
    move(plan.simd, &target, &sums, chunk.count, UNPACK, ADD if job.accumulate and is_final else WRITE)

    # Such a sum may multiply a NaN or Inf by padding, and so spread it to taps that never met it.
    if plan.algorithm.accuracy == PLAIN_SUM and not plan.simd.all_finite(sums.data, accumulators(plan)):
        raise_flag(worker.needs_fallback)


cdef inline int64_t merged_per_task(const Plan* plan, const Team* team) noexcept nogil:
    # In whole cache lines, and few enough for each thread to get some.
    cdef int64_t share = round_up(ceil_div(dw_entries(plan.job), team.size), CACHE_LINE // plan.simd.real_bytes)
    return balanced_size(share, MERGED_PER_TASK, CACHE_LINE // plan.simd.real_bytes)


cdef void merge_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # Adds the later splits to the first, and stores that.
    cdef const Plan* plan = <const Plan*>args
    cdef Linear dw = linear_dw(plan.job)
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t partial_bytes = dw_entries(plan.job) * size
    cdef int64_t first = task * merged_per_task(plan, team)
    cdef int64_t count = min(merged_per_task(plan, team), dw_entries(plan.job) - first)
    cdef char* sums = partial_dw(plan, team.shared, 0) + first * size
    cdef Move later_splits  # as the rows of a matrix, which a pitch of 0 adds to one and the same row
    later_splits.packed, later_splits.pitch, later_splits.mode = sums, 0, ADD
    later_splits.tensor, later_splits.itemsize, later_splits.ahead = sums + partial_bytes, size, partial_bytes
    later_splits.rows, later_splits.row_step = plan.splits - 1, partial_bytes
    later_splits.columns, later_splits.column_step = count, size
    plan.simd.load[<int>real_kind(plan.simd)](&later_splits)
    move_range(plan.simd, &dw, first, count, sums, UNPACK, ADD if plan.job.accumulate else WRITE)


cdef void merge_dw(const Plan* plan, Team* team) noexcept nogil:
    if skips_partials(plan):
        return
    cdef int64_t tasks = ceil_div(dw_entries(plan.job), merged_per_task(plan, team))
    cdef int threads = threads_for(team, tasks, plan.shared_bytes / MERGED_BYTES_PER_CYCLE)
    run_tasks(team, merge_task, plan, tasks, ceil_div(tasks, threads), threads, 0)


cdef void clear_partial_bias(const Worker* worker, const Box* box, int64_t split) noexcept nogil:
    # In the channels of dy that a task sums.
    cdef int64_t channels = worker.plan.job.geometry.out_channels
    cdef double* sums = partial_bias(worker.plan, worker.shared, split) + box.start[CHANNEL]
    cdef int64_t group
    for group in range(box.start[GROUP], box.start[GROUP] + box.count[GROUP]):
        memset(sums + group * channels, 0, box.count[CHANNEL] * sizeof(double))


cdef void merge_bias_range(const void* args, int64_t first, int64_t end) noexcept nogil:
    cdef const BiasMerge* merge = <const BiasMerge*>args
    cdef int64_t channel, split
    cdef double total
    for channel in range(first, end):
        total = 0
        for split in range(merge.plan.splits):
            total += partial_bias(merge.plan, merge.shared, split)[channel]
        write_value(&merge.plan.job.dbias, channel, total, merge.plan.job.accumulate)


cdef void merge_bias(const Plan* plan, Team* team) noexcept nogil:
    cdef BiasMerge merge = BiasMerge(plan, team.shared)
    run_ranges(team, merge_bias_range, &merge, plan.job.geometry.groups * plan.job.geometry.out_channels,
               BIAS_TERM_CYCLES * plan.splits + BIAS_STORE_CYCLES)
