"""What every algorithm's plan has in common: how a pass is cut into tasks, and where a task lies."""

from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport STREAM, WRITE
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, ceil_div, clamp, range_start
from convgrad._cpu.runtime.processor cimport get_tuning
from convgrad._cpu.runtime.team cimport count_tasks, reserve, run_tasks, threads_for, useful_threads
from convgrad._cpu.tensor.blocking cimport divide_blocks, place_block, whole_block
from convgrad._cpu.tensor.prefetch cimport clear_queue
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, GROUP, OUT, is_planar, pixels_of, real_array

cdef enum:
    PARTIAL_BYTES = 4 << 20  # for the cuts' partial results; a larger filter is shared out instead
    CYCLES_BETWEEN_POLLS = 100000000
    # Well inside the documented bound, which a call's passes share, and which should leave room for more threads.
    SCRATCH_ALLOWANCE = 28 << 20
    FILTER_COPIES = 12
    MAX_THRIFT = 8


cdef void plan_within_bound(Planner planner, Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil:
    # A footprint is only an estimate, so the scratch itself decides: that of one thread, or the bits would
    # follow the team. Threads that have no room are left out later.
    cdef Team alone = team[0]
    cdef int attempt
    alone.size = 1
    for attempt in range(MAX_THRIFT + 1):
        planner(plan, fused_dx, job, &alone, attempt)
        if plan.shared_bytes + plan.local_bytes <= SCRATCH_ALLOWANCE + FILTER_COPIES * team.filter_bytes:
            break
    if useful_threads(team, plan.cycles) > 1:
        planner(plan, fused_dx, job, team, attempt)
    reserve(team, plan.shared_bytes, plan.local_bytes)


cdef void begin_plan(Plan* plan, const Job* job, bint backward, int attempt) noexcept nogil:
    cdef const Axis* axes = job.geometry.axis
    memset(plan, 0, sizeof(Plan) - STATE_BYTES)
    plan.job, plan.simd, plan.tuning, plan.microkernel = job, job.simd, get_tuning(), job.simd.broadcast
    plan.taps = axes[0].kernel * axes[1].kernel * axes[2].kernel
    orient(plan, backward)
    plan.footprint.cache_share = 1.0 / (1 << max(attempt - 1, 0))
    add_buffer(&plan.local_bytes, sizeof(Worker))
    # Two FMAs a cycle, and some twenty operations' worth of copying for each element.
    cdef double operations = <double>plan.ins * plan.outs * plan.taps + 20 * (plan.ins + plan.outs)
    plan.cycles = 1 + output_pixels(plan) * job.geometry.groups * operations / (2 * job.simd.lanes)
    # Prefetching the result behind the arithmetic is cheaper than streaming it out afterwards.
    plan.mode = WRITE if job.output.mode == STREAM else job.output.mode
    plan.block = plan.sums.layout = real_array(job.simd, NULL)
    plan.sums.lanes = 1


cdef void orient(Plan* plan, bint backward) noexcept nogil:
    # `backward` says that packs are cut from dy, and blocks from x.
    cdef const Job* job = plan.job
    plan.pack.backward, plan.source, plan.w = backward, &job.dy if backward else &job.x, job.w
    plan.ins, plan.outs = job.geometry.in_channels, job.geometry.out_channels
    if backward:
        plan.ins, plan.outs = plan.outs, plan.ins
        plan.w.step[OUT], plan.w.step[CHANNEL] = job.w.step[CHANNEL], job.w.step[OUT]
    plan.chunk_groups, plan.chunk_outs, plan.chunk_rows = 1, plan.outs, plan.ins * plan.taps


cdef void begin_blocks(Plan* plan, bint of_input, const int64_t* alignment) noexcept nogil:
    # One block over x or over y, and the reach of its pack; the caller adds the bytes per pixel.
    cdef const Axis* conv
    cdef int64_t size[3]
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        size[axis] = conv.input if of_input else conv.output
        plan.footprint.taps[axis] = conv.kernel
        plan.footprint.density[axis] = 1.0 / conv.stride if of_input else min(conv.stride, conv.kernel * conv.dilation)
        plan.footprint.halo[axis] = <double>(conv.kernel - 1) * conv.dilation / (conv.stride if of_input else 1)
    plan.footprint.row_cost = (
        plan.tuning.planar_row_pixels if is_planar(&plan.source.array) else plan.tuning.interleaved_row_pixels)
    whole_block(&plan.blocks, plan.job.geometry.batch, size, alignment)


cdef inline int64_t row_span(const Plan* plan) noexcept nogil:
    # The rows of dw that are cut into chunks together. A chunk of some of a channel's taps ends with that channel.
    return plan.taps if plan.chunk_rows < plan.taps else plan.ins * plan.taps


cdef void count_chunks(Plan* plan) noexcept nogil:
    plan.group_chunks = ceil_div(plan.job.geometry.groups, plan.chunk_groups)
    plan.out_chunks = ceil_div(plan.outs, plan.chunk_outs)
    plan.row_chunks = plan.ins * plan.taps // row_span(plan) * ceil_div(row_span(plan), plan.chunk_rows)
    plan.tasks = plan.splits * chunks_of(plan)


cdef inline bint is_uneven(int64_t tasks, int64_t threads) noexcept nogil:
    # Whether threads would stand idle for long. Large teams settle for a task each.
    return tasks < threads or (threads <= 8 and tasks < 6 * threads and tasks % threads != 0)


cdef inline bint shrink(int64_t* chunk, int64_t total, int64_t unit) noexcept nogil:
    if chunk[0] <= unit or total <= unit:
        return False
    cdef int64_t parts = ceil_div(total, chunk[0])
    chunk[0] = min(balanced_size(total, ceil_div(total, parts + max(parts // 2, 1)), unit), (chunk[0] - 1) // unit * unit)
    return True


cdef inline bint shrink_channels(Plan* plan, int64_t group_unit, int64_t out_unit) noexcept nogil:
    return (shrink(&plan.chunk_groups, plan.job.geometry.groups, group_unit)
            or shrink(&plan.chunk_outs, plan.outs, out_unit))


cdef void parallelize_image(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil:
    # Cuts a pass that writes y or dx into enough tasks. More blocks mean reading the filter more often,
    # and more chunks mean packing the source more often, so the longer side is cut.
    cdef bint measures = plan.job.output.measures
    cdef bint sums_blocks = measures or plan.job.output.border
    cdef int64_t channels = plan.job.geometry.groups * plan.outs
    cdef bint by_channel
    if sums_blocks:
        # Statistics and folded borders are sums over blocks, so these cannot follow the threads.
        while (plan.blocks.count < 8 and pixels_of(plan.blocks.extent) > 512
               and plan.cycles > 8 * plan.tuning.split_cycles):
            divide_blocks(&plan.blocks, &plan.footprint, 2)
    plan.splits = plan.blocks.count
    count_chunks(plan)
    while is_uneven(plan.tasks, threads):
        by_channel = sums_blocks or pixels_of(plan.blocks.extent) < 2 * plan.chunk_outs * plan.chunk_groups
        if not (by_channel and shrink_channels(plan, group_unit, out_unit)
                or not sums_blocks and divide_blocks(&plan.blocks, &plan.footprint,
                                                  max(<double>threads / plan.tasks, 1.0))
                or shrink_channels(plan, group_unit, out_unit)):
            break
        plan.splits = plan.blocks.count
        count_chunks(plan)
    if measures:
        plan.splits = clamp(PARTIAL_BYTES // (channels * <int64_t>sizeof(Moments)), 1, min(plan.splits, 4 * MAX_SPLITS))
    else:
        plan.splits = min(plan.splits, ceil_div(
            max(8 * threads, <int64_t>min(plan.cycles / CYCLES_BETWEEN_POLLS, 1e9)), chunks_of(plan)))
    count_chunks(plan)


cdef void split_sum(Plan* plan, double terms, int64_t finest_chunks) noexcept nogil:
    # Fixes, from the shape alone, where dw's sum of `terms` terms is cut: as often as is nearly free,
    # and often enough for a large team where the filter is too small to share out.
    cdef double split_bytes = plan.job.geometry.groups * (
        <double>plan.ins * plan.outs * plan.taps * plan.simd.real_bytes + 8 * plan.job.geometry.out_channels)
    cdef double wanted = max(terms / TERMS_PER_SPLIT, <double>(2 * ceil_div(MAX_SPLITS, finest_chunks) - 1))
    wanted = min(wanted, <double>MAX_SPLITS, plan.cycles / plan.tuning.split_cycles, PARTIAL_BYTES / split_bytes)
    plan.splits = 1
    while 2 * plan.splits <= wanted:
        plan.splits *= 2
    while plan.blocks.count < plan.splits and divide_blocks(&plan.blocks, &plan.footprint,
                                                       <double>plan.splits / plan.blocks.count):
        pass
    if plan.blocks.count < 2 * plan.splits:
        plan.splits = plan.blocks.count


cdef void parallelize_dw(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit,
                         int64_t row_unit) noexcept nogil:
    # Shares out the entries of dw until there are enough tasks.
    cdef int64_t rows = plan.ins * plan.taps
    count_chunks(plan)
    while is_uneven(plan.tasks, threads):
        if not (plan.chunk_rows > plan.chunk_outs * plan.taps and shrink(&plan.chunk_rows, rows, row_unit)
                or shrink_channels(plan, group_unit, out_unit) or shrink(&plan.chunk_rows, rows, row_unit)):
            break
        count_chunks(plan)


cdef void block_extent(const Plan* plan, int64_t channels, int64_t* extent) noexcept nogil:
    cdef int axis
    for axis in range(AXES):
        extent[axis] = plan.blocks.extent[axis]
    extent[GROUP], extent[CHANNEL] = plan.chunk_groups, channels


cdef Worker* begin_worker(const Plan* plan, Team* team, int thread, char* local) noexcept nogil:
    cdef Worker* worker = <Worker*>local
    cdef int index
    worker.plan, worker.team, worker.thread, worker.local = plan, team, thread, local
    worker.shared = team.shared + plan.shared_at
    worker.sums_are_empty, worker.moments, worker.needs_fallback = True, NULL, NULL
    worker.has_transformed = worker.has_plain = False
    for index in range(4):
        worker.packs[index].known, worker.packs[index].stages = False, worker.stages
        worker.tabled[index] = 0
    clear_queue(&worker.block_prefetch)
    clear_queue(&worker.panel_prefetch)
    return worker


cdef int64_t first_block(const Plan* plan, int64_t split) noexcept nogil:
    return range_start(plan.blocks.count, plan.splits, split)


cdef void locate(const Plan* plan, int64_t task, int64_t block, Box* box, int64_t* row, int64_t* rows) noexcept nogil:
    cdef int64_t chunk = task % chunks_of(plan)
    cdef int64_t span = row_span(plan)
    cdef int64_t per_span = ceil_div(span, plan.chunk_rows)
    cdef int64_t in_span = chunk % plan.row_chunks % per_span * plan.chunk_rows
    place_block(&plan.blocks, block, box)
    row[0], rows[0] = chunk % plan.row_chunks // per_span * span + in_span, min(plan.chunk_rows, span - in_span)
    chunk //= plan.row_chunks
    box.start[CHANNEL] = chunk % plan.out_chunks * plan.chunk_outs
    box.count[CHANNEL] = min(plan.chunk_outs, plan.outs - box.start[CHANNEL])
    box.start[GROUP] = chunk // plan.out_chunks * plan.chunk_groups
    box.count[GROUP] = min(plan.chunk_groups, plan.job.geometry.groups - box.start[GROUP])


cdef void enter_block(Worker* worker, int64_t task, int64_t block, Box* box) noexcept nogil:
    # Finds a block of a task, and the one that this thread will most likely do next.
    cdef const Plan* plan = worker.plan
    locate(plan, task, block, box, &worker.first_row, &worker.rows)
    worker.block = block
    block += 1
    if block == first_block(plan, task // chunks_of(plan) + 1):
        task += 1
        block = first_block(plan, task // chunks_of(plan))
    worker.next.count[BATCH] = 0
    if task < plan.tasks:
        locate(plan, task, block, &worker.next, &worker.next_row, &worker.next_rows)


cdef char* plain_sums(Worker* worker) noexcept nogil:
    # To add to. Most tasks never use them, so they are cleared only now.
    cdef char* sums = worker.local + worker.plan.sums.plain_at
    if not worker.has_plain:
        memset(sums, 0, worker.plan.sums.size)
    worker.has_plain = True
    return sums


cdef void run_plan(const Plan* plan, Team* team, TaskFunction run, const void* args) noexcept nogil:
    # A thread takes several tasks in a row, so that it can prefetch across them.
    cdef double task_cycles = plan.cycles / plan.tasks
    cdef int64_t turn = max(1, min(plan.tasks // (8 * team.size), <int64_t>(CYCLES_BETWEEN_POLLS / task_cycles)))
    cdef int threads = threads_for(team, min(plan.tasks, useful_threads(team, plan.cycles)))
    count_tasks(run_tasks(team, run, args, plan.tasks, turn, threads, task_cycles))
