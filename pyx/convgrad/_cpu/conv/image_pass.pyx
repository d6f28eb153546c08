"""The pass that writes y or dx: each block is packed, multiplied and stored by one thread."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.conv.border_gradient cimport make_folded_block, plan_folding
from convgrad._cpu.conv.chooser cimport choose, note_run
from convgrad._cpu.conv.plan cimport (
    ERROR_BOUNDED, PLAIN_SUM, Worker, begin_plan, begin_worker, chunks_of, enter_block, first_block, plan_within_bound,
    run_plan,
)
from convgrad._cpu.runtime.team cimport keep_going, run_tasks, threads_for, useful_threads
from convgrad._cpu.tensor.strided cimport Box


cdef struct ImagePass:
    const Plan* plan
    Moments* moments


cdef void plan_image(Plan* plan, Plan* _companion, const Job* job, const Team* team, int attempt) noexcept nogil:
    begin_plan(plan, job, job.backward, attempt)
    plan.writes_image = True
    choose(plan, PLAIN_SUM if attempt else ERROR_BOUNDED)
    plan.algorithm.plan_image(plan, useful_threads(team, plan.cycles))
    if job.output.border:
        plan_folding(plan)


cdef void plan_image_pass(Plan* plan, const Job* job, Team* team) noexcept nogil:
    # The result is not empty.
    plan_within_bound(plan_image, plan, NULL, job, team)


cdef void pack_filter_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Plan* plan = <const Plan*>args
    plan.algorithm.pack_filter(plan, task, team.shared + plan.shared_at, local)


cdef void pack_filter(const Plan* plan, Team* team) noexcept nogil:
    cdef int threads = threads_for(team, plan.filter_tasks if plan.shared_bytes > 1 << 16 else 1)
    if plan.algorithm.prepare:
        plan.algorithm.prepare(plan, team.shared + plan.shared_at)
    run_tasks(team, pack_filter_task, plan, plan.filter_tasks, max(plan.filter_tasks // threads, 1), threads, 0)


cdef void image_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Plan* plan = (<const ImagePass*>args).plan
    cdef Moments* moments = (<const ImagePass*>args).moments
    cdef Worker* worker = begin_worker(plan, team, thread, local)
    cdef int64_t split = task // chunks_of(plan)
    cdef int64_t block
    cdef Box box
    if moments:
        worker.moments = moments + split * plan.job.geometry.groups * plan.outs
    for block in range(first_block(plan, split), first_block(plan, split + 1)):
        enter_block(worker, task, block, &box)
        if worker.sums_are_empty and plan.algorithm.begin_task:
            plan.algorithm.begin_task(worker, &box)
        (make_folded_block if plan.job.output.border else plan.algorithm.image_block)(worker, &box)
        worker.sums_are_empty = False
        if not keep_going(team, thread):
            break


cdef void run_image_pass(const Plan* plan, Team* team, Moments* moments) noexcept nogil:
    # If the sink measures, `moments` receives [cut][channel].
    cdef ImagePass args = ImagePass(plan, moments)
    if moments:
        memset(moments, 0, plan.splits * plan.job.geometry.groups * plan.outs * sizeof(Moments))
    note_run(plan)
    pack_filter(plan, team)
    run_plan(plan, team, image_task, &args)
