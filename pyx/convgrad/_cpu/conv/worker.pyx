"""Runs a plan's tasks on the team, and keeps each thread's place in its task."""

from libc.string cimport memset

from convgrad._cpu.conv.plan cimport MAX_PACKS, chunks_of, cycles_to_share
from convgrad._cpu.conv.tasks cimport CYCLES_BETWEEN_POLLS, first_block, locate_block
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.team cimport count_tasks, run_tasks, threads_for
from convgrad._cpu.tensor.prefetch cimport clear_queue
from convgrad._cpu.tensor.strided cimport BATCH

cdef enum:
    BATCHES_PER_THREAD = 8  # of tasks, at least, so that the threads still end together
    FILTER_BYTES_PER_CYCLE = 2  # that are packed, roughly

cdef struct FilterPacking:
    const Plan* plan
    FilterPacker pack


cdef Worker* begin_worker(const Plan* plan, Team* team, int thread, char* local) noexcept nogil:
    cdef Worker* worker = <Worker*>local
    cdef int index
    worker.plan, worker.team, worker.thread, worker.local = plan, team, thread, local
    worker.shared = team.shared + plan.shared_at
    worker.is_first_block, worker.moments, worker.needs_fallback = True, NULL, NULL
    worker.has_transformed = worker.has_untransformed = False
    worker.next.count[BATCH] = worker.listed_columns = 0
    worker.squared_steps = 0
    for index in range(MAX_PACKS):
        worker.packs[index].known, worker.packs[index].stages = False, worker.stages
    memset(worker.state, 0, sizeof(worker.state))
    clear_queue(&worker.block_prefetch)
    clear_queue(&worker.panel_prefetch)
    return worker


cdef inline int64_t batch_length(const Plan* plan, const Team* team) noexcept nogil:
    # The tasks that a thread takes in a row, so that it can prefetch across them.
    return max(min(plan.tasks // (BATCHES_PER_THREAD * team.size),
                   <int64_t>(CYCLES_BETWEEN_POLLS * plan.tasks / plan.cycles)), 1)


cdef void enter_block(Worker* worker, int64_t task, int64_t block, Box* box) noexcept nogil:
    # Finds a block of a task, and the one that this thread will most likely do next, which it can then prefetch.
    cdef const Plan* plan = worker.plan
    locate_block(plan, task, block, box, &worker.first_row, &worker.rows)
    worker.block = block
    block += 1
    if block == first_block(plan, task // chunks_of(plan) + 1):
        task += 1 if batch_length(plan, worker.team) > 1 else worker.team.size  # if the threads take turns
        block = first_block(plan, min(task, plan.tasks) // chunks_of(plan))
    worker.next.count[BATCH] = 0
    if task < plan.tasks:
        locate_block(plan, task, block, &worker.next, &worker.next_row, &worker.next_rows)


cdef char* untransformed_sums(Worker* worker) noexcept nogil:
    # Where a transforming algorithm adds the blocks of dw that it sums directly. Most tasks have none, so these sums
    # are cleared only now.
    require(worker.plan.algorithm.inverse_transform_dw != NULL)
    cdef char* sums = worker.local + worker.plan.sums.untransformed_at
    if not worker.has_untransformed:
        memset(sums, 0, worker.plan.sums.size)
    worker.has_untransformed = True
    return sums


cdef void run_plan(const Plan* plan, Team* team, TaskFunction run, const void* args) noexcept nogil:
    cdef int threads = threads_for(team, plan.tasks, cycles_to_share(plan))
    count_tasks(run_tasks(team, run, args, plan.tasks, batch_length(plan, team), threads, plan.cycles / plan.tasks))


cdef void pack_filter_part(const void* args, Team* team, int64_t part, char* local, int thread) noexcept nogil:
    cdef const FilterPacking* packing = <const FilterPacking*>args
    packing.pack(packing.plan, part, team.shared + packing.plan.shared_at, local)


cdef void pack_filter(const Plan* plan, Team* team, FilterPacker pack, int64_t parts) noexcept nogil:
    cdef FilterPacking packing = FilterPacking(plan, pack)
    cdef double cycles = plan.shared_bytes / FILTER_BYTES_PER_CYCLE
    # The pass that follows has to wake the team anyway, if it is long enough.
    cdef int threads = threads_for(team, parts, cycles_to_share(plan)) if cycles > plan.tuning.team_cycles else 1
    run_tasks(team, pack_filter_part, &packing, parts, max(parts // threads, 1), threads, 0)
