"""The pass that sums dw and the bias gradient over the pixels, and makes dx too where memory is the limit.

Each cut leaves a partial dw, [cut][group][out][row], and partial bias sums, [cut][channel], in shared
scratch. They are added in the order of the cuts, so the bits do not depend on the threads.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.chooser cimport choose, note_run
from convgrad._cpu.conv.gemm cimport partner_of
from convgrad._cpu.conv.image_pass cimport pack_filter
from convgrad._cpu.conv.plan cimport (
    ERROR_BOUNDED, NAN_CONFINED, PLAIN_SUM, Algorithm, Worker, begin_blocks, begin_plan, begin_worker, chunks_of,
    count_chunks, enter_block, first_block, plan_within_bound, run_plan, split_sum, takes_pairs,
)
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Mode, Move
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, ceil_div, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport keep_going, raise_flag, read_flag, run_tasks, threads_for, useful_threads
from convgrad._cpu.tensor.blocking cimport fit_blocks, place_block
from convgrad._cpu.tensor.linear cimport Linear, add_axis, begin_linear, is_dense, move_range
from convgrad._cpu.tensor.prologue cimport sum_channels
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, OUT, UNPACK, WIDTH, Box, Strided, array_at, array_in, move, pixels_of,
    real_array, set_real, volume_of, write_value,
)

cdef enum:
    MERGED_AT_ONCE = 2048

cdef struct FilterPass:
    const Plan* plan
    int* needs_fallback  # raised once a sum of the fast kernels is not finite


# The bias gradient alone needs no products.
cdef Algorithm bias_only
bias_only.accuracy = NAN_CONFINED


cdef inline bint checks_finite(const Plan* plan) noexcept nogil:
    return plan.algorithm.accuracy < NAN_CONFINED


cdef inline int64_t filter_size(const Job* job) noexcept nogil:
    cdef const Geometry* shape = &job.geometry
    return (shape.groups * shape.out_channels * shape.in_channels
            * shape.axis[0].kernel * shape.axis[1].kernel * shape.axis[2].kernel)


cdef Linear linear_dw(const Job* job) noexcept nogil:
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
    # A single cut goes straight to a dense dw, unless it may have to be taken back.
    cdef Linear linear = linear_dw(plan.job)
    return plan.splits == 1 and is_dense(&linear) and not (checks_finite(plan) and plan.job.accumulate)


cdef inline int64_t bias_bytes(const Plan* plan) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t channels = shape.groups * shape.out_channels if plan.job.dbias.present else 0
    return round_up(plan.splits * channels * sizeof(double), CACHE_LINE)


cdef void plan_bias_only(Plan* plan) noexcept nogil:
    cdef int64_t alignment[3]
    alignment[:] = [1, 1, 1]
    plan.algorithm, plan.sums.blocks_per_flush = &bias_only, 1
    plan.cycles /= 1 + plan.ins * plan.taps / 10.0
    plan.ins = plan.taps = plan.chunk_rows = 1
    plan.chunk_outs = balanced_size(plan.outs, 1024, 1)
    plan.chunk_groups = balanced_size(plan.job.geometry.groups, 1024 // plan.chunk_outs, 1)
    begin_blocks(plan, False, alignment)
    plan.footprint.per_output = plan.chunk_groups * plan.chunk_outs * plan.simd.real_bytes
    fit_blocks(&plan.blocks, &plan.footprint, cache_size(2))
    split_sum(plan, <double>pixels_of(plan.blocks.size), 1)
    count_chunks(plan)


cdef void plan_fused_dx(Plan* plan, Plan* fused_dx) noexcept nogil:
    # dx follows each block of dy, over the pixels of x that the block's strides start from.
    cdef const Job* job = plan.job
    cdef const Axis* conv
    cdef int64_t extent[AXES]
    cdef int axis
    extent = plan.blocks.extent
    for axis in range(3):
        conv = &job.geometry.axis[axis]
        if conv.stride > 2 or conv.input == 0 or conv.input - conv.output * conv.stride > 4:
            return
        extent[DEPTH + axis] = min(conv.input, extent[DEPTH + axis] * conv.stride
                                   + max(conv.input - conv.output * conv.stride, 0))
    begin_plan(fused_dx, job, True, 0)
    fused_dx.writes_image = True
    choose(fused_dx, ERROR_BOUNDED)
    if not fused_dx.algorithm.plan_fused_dx:
        return
    fused_dx.algorithm.plan_fused_dx(fused_dx, extent)
    plan.fused_dx, plan.writes_image = fused_dx, True
    fused_dx.shared_at = add_buffer(&plan.shared_bytes, fused_dx.shared_bytes)
    plan.at.fused_dx = add_buffer(&plan.local_bytes, fused_dx.local_bytes)


cdef void plan_dw(Plan* plan, Plan* fused_dx, const Job* job, const Team* team, int attempt) noexcept nogil:
    begin_plan(plan, job, False, attempt)
    plan.for_dw = True
    if job.wants_dw:
        choose(plan, NAN_CONFINED if not fused_dx else PLAIN_SUM if attempt else ERROR_BOUNDED)
        plan.algorithm.plan_dw(plan, useful_threads(team, plan.cycles))
    else:
        plan_bias_only(plan)
    plan.at.partials = add_buffer(&plan.shared_bytes, bias_bytes(plan) + (
        plan.splits * filter_size(job) * job.simd.real_bytes if job.wants_dw and not skips_partials(plan) else 0))
    plan.sums.is_long = ceil_div(plan.blocks.count, plan.splits) > plan.sums.blocks_per_flush or plan.sums.lanes > 1
    if plan.algorithm.collect:
        plan.sums.plain_at = add_buffer(&plan.local_bytes, plan.sums.size)
    if plan.sums.is_long:
        plan.sums.totals_at = add_buffer(&plan.local_bytes, plan.sums.size // job.simd.real_bytes * sizeof(double))
    if fused_dx and not attempt and job.wants_image and plan.is_memory_bound and not job.output.border:
        plan_fused_dx(plan, fused_dx)


cdef void plan_dw_pass(Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil:
    # The batch is not empty. Without a companion the plan is the plain sum, for dw alone.
    plan_within_bound(plan_dw, plan, fused_dx, job, team)


cdef Box across_stride(const Plan* plan, const Box* box, bint to_x) noexcept nogil:
    # The pixels of x that go with a block of dy, or the reverse. Either way the results tile the image.
    cdef Box other = box[0]
    cdef const Axis* conv
    cdef int64_t size, start, end
    cdef int axis
    for axis in range(DEPTH, AXES):
        conv = &plan.job.geometry.axis[axis - DEPTH]
        size, start, end = conv.input if to_x else conv.output, box.start[axis], box.start[axis] + box.count[axis]
        other.start[axis] = min(start * conv.stride if to_x else start // conv.stride, size)
        if end < plan.blocks.size[axis]:
            size = min(end * conv.stride if to_x else end // conv.stride, size)
        other.count[axis] = size - other.start[axis]
    other.start[CHANNEL], other.count[CHANNEL] = 0, plan.ins
    return other


cdef void add_to_bias(Worker* worker, const Box* box, int64_t split) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef int64_t channels = plan.job.geometry.out_channels
    cdef double* totals = <double*>(worker.shared + plan.at.partials) + split * plan.job.geometry.groups * channels
    cdef Box part = across_stride(plan, box, False) if plan.pack.backward else box[0]
    sum_channels(plan.simd, &plan.job.dy.array, &part, totals, channels, worker.stages)
    if takes_pairs(plan):
        part = partner_of(box, BATCH, plan.job.geometry.batch)
        sum_channels(plan.simd, &plan.job.dy.array, &part, totals, channels, worker.stages)


cdef void add_block(Worker* worker, Worker* fused_dx, const Box* box, int64_t split) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Box pixels
    if plan.job.wants_dw:
        plan.algorithm.dw_block(worker, box)
    if fused_dx:
        pixels = across_stride(plan, box, True)
        if volume_of(pixels.count) > 0:
            plan.fused_dx.algorithm.image_block(fused_dx, &pixels)
    if plan.job.dbias.present and worker.first_row == 0:
        add_to_bias(worker, box, split)


cdef void collect_sums(Worker* worker, const Box* box) noexcept nogil:
    # Joins the two kinds of sums. Values that are not finite are summed plainly, so the others show an overflow.
    cdef const Plan* plan = worker.plan
    cdef char* sums = worker.local + plan.sums.at
    cdef int64_t size = plan.simd.real_bytes
    cdef Move plain = Move(sums, 0, worker.local + plan.sums.plain_at, 0, size, 1, plan.sums.size // size, size, ADD, 0)
    if worker.has_transformed:
        plan.algorithm.collect(worker, box)
        if not plan.simd.all_finite(sums, plan.sums.size // size):
            raise_flag(worker.needs_fallback)
    else:
        memset(sums, 0, plan.sums.size)
    if worker.has_plain:
        plan.simd.load[<int>plan.sums.layout.kind](&plain)
    worker.has_transformed = worker.has_plain = False


cdef void unfold_totals(const Plan* plan, const double* totals, char* sums) noexcept nogil:
    # An entry's parts are added up into its first lane.
    cdef int64_t lanes = plan.sums.lanes
    cdef int64_t index, lane
    cdef double total
    for index in range(plan.sums.size // plan.sums.layout.itemsize // lanes):
        total = 0
        for lane in range(lanes):
            total += totals[index * lanes + lane]
        set_real(plan.simd, sums, index * lanes, total)


cdef bint deposit(const Worker* worker, const Box* box, int64_t split) noexcept nogil:
    # Stores a task's sums, and returns whether they are finite or need not be.
    cdef const Plan* plan = worker.plan
    cdef const Job* job = plan.job
    cdef Strided sums = array_in(&plan.sums.layout, worker.local + plan.sums.at)
    cdef Strided target = real_array(
        plan.simd, worker.shared + plan.at.partials + bias_bytes(plan) + split * filter_size(job) * sums.itemsize)
    cdef Mode mode = WRITE
    cdef Box part
    if skips_partials(plan):
        target, mode = job.dw, ADD if job.accumulate else WRITE
    part.start[:] = [box.start[CHANNEL], box.start[GROUP], 0, 0, 0, worker.first_row]
    part.count[:] = [box.count[CHANNEL], box.count[GROUP], 1, 1, 1, worker.rows]
    if plan.pack.backward:  # the box has channels of x, and its rows are whole filters
        part.count[OUT], part.count[WIDTH] = job.geometry.out_channels, plan.taps
    target.step[WIDTH] = target.itemsize
    target.step[OUT] = target.itemsize * job.geometry.in_channels * plan.taps
    target.step[GROUP] = target.step[OUT] * job.geometry.out_channels
    target = array_at(&target, part.start)
    move(plan.simd, &target, &sums, part.count, UNPACK, mode)
    return plan.algorithm.accuracy != PLAIN_SUM or plan.simd.all_finite(sums.data, plan.sums.size // sums.itemsize)


cdef void filter_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Plan* plan = (<const FilterPass*>args).plan
    cdef int64_t split = task // chunks_of(plan)
    cdef int64_t first = first_block(plan, split)
    cdef int64_t end = first_block(plan, split + 1)
    cdef double* totals = <double*>(local + plan.sums.totals_at)
    cdef int64_t block
    cdef Box box
    cdef Worker* worker = begin_worker(plan, team, thread, local)
    cdef Worker* fused_dx = NULL
    worker.needs_fallback = (<const FilterPass*>args).needs_fallback
    if plan.fused_dx:
        fused_dx = begin_worker(plan.fused_dx, team, thread, local + plan.at.fused_dx)
        fused_dx.next.count[BATCH] = 0
    if plan.sums.is_long:
        memset(totals, 0, plan.sums.size // plan.sums.layout.itemsize * sizeof(double))
        memset(local + plan.sums.at, 0, plan.sums.size)  # a short chunk leaves some unwritten, yet all are read
    for block in range(first, end):
        enter_block(worker, task, block, &box)
        if block == first and plan.algorithm.begin_task:
            plan.algorithm.begin_task(worker, &box)
        add_block(worker, fused_dx, &box, split)
        worker.sums_are_empty = (block + 1 - first) % plan.sums.blocks_per_flush == 0 or block + 1 == end
        if worker.sums_are_empty and plan.algorithm.collect and not read_flag(worker.needs_fallback):
            collect_sums(worker, &box)
        if worker.sums_are_empty and plan.sums.is_long:
            plan.simd.flush_sums(totals, local + plan.sums.at, plan.sums.size // plan.sums.layout.itemsize)
        if not keep_going(team, thread):
            break
    else:
        if plan.sums.is_long:
            unfold_totals(plan, totals, local + plan.sums.at)
        if plan.job.wants_dw and not read_flag(worker.needs_fallback) and not deposit(worker, &box, split):
            raise_flag(worker.needs_fallback)


cdef void screen_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # Tasks are [group][block].
    cdef const Plan* plan = <const Plan*>args
    cdef Worker* worker = begin_worker(plan, team, thread, local)
    cdef Box box
    worker.block = task % plan.blocks.count
    place_block(&plan.blocks, worker.block, &box)
    box.start[GROUP], box.count[GROUP] = task // plan.blocks.count, 1
    box.start[CHANNEL], box.count[CHANNEL] = 0, plan.outs
    plan.algorithm.screen_block(worker, &box)


cdef void merge_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Plan* plan = <const Plan*>args
    cdef Linear dw = linear_dw(plan.job)
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t total = filter_size(plan.job)
    cdef int64_t first = task * MERGED_AT_ONCE
    cdef int64_t count = min(<int64_t>MERGED_AT_ONCE, total - first)
    cdef char* sums = team.shared + plan.at.partials + bias_bytes(plan) + first * size
    cdef Move later_splits = Move(sums, 0, sums + total * size, total * size, size, plan.splits - 1, count, size, ADD,
                                total * size)
    plan.simd.load[<int>plan.sums.layout.kind](&later_splits)
    move_range(plan.simd, &dw, first, count, sums, UNPACK, ADD if plan.job.accumulate else WRITE)


cdef void merge_bias(const Plan* plan, const double* partials) noexcept nogil:
    cdef int64_t channels = plan.job.geometry.groups * plan.job.geometry.out_channels
    cdef int64_t channel, split
    cdef double total
    for channel in range(channels):
        total = 0
        for split in range(plan.splits):
            total += partials[split * channels + channel]
        write_value(&plan.job.dbias, channel, total, plan.job.accumulate)


cdef bint run_dw_pass(const Plan* plan, Team* team) noexcept nogil:
    # Returns False if dw is still to be made: a transform has overflowed, or the depthwise stencil has met a NaN or
    # Inf, which it can spread to taps that never met it.
    cdef int needs_fallback = False
    cdef FilterPass args = FilterPass(plan, &needs_fallback)
    cdef int64_t merges = ceil_div(filter_size(plan.job), MERGED_AT_ONCE)
    cdef int64_t screenings = plan.job.geometry.groups * plan.blocks.count
    cdef int threads
    memset(team.shared + plan.at.partials, 0, bias_bytes(plan))
    note_run(plan)
    if plan.algorithm.prepare:
        plan.algorithm.prepare(plan, team.shared)
    if plan.fused_dx:
        pack_filter(plan.fused_dx, team)
    if plan.screens:
        threads = threads_for(team, min(screenings, useful_threads(team, plan.cycles)))
        run_tasks(team, screen_task, plan, screenings, 1, threads, plan.cycles / screenings)
    run_plan(plan, team, filter_task, &args)
    if plan.job.dbias.present:
        merge_bias(plan, <double*>(team.shared + plan.at.partials))
    if plan.job.wants_dw and not needs_fallback and not skips_partials(plan):
        threads = threads_for(team, plan.shared_bytes >> 16)
        run_tasks(team, merge_task, plan, merges, ceil_div(merges, threads), threads, 0)
    return not needs_fallback
