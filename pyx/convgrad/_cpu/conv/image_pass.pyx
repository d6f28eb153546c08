"""The pass that writes an image, y or dx. Each block is packed, multiplied and stored by one thread."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.conv.border_gradient cimport make_block_with_border, plan_border_gradient
from convgrad._cpu.conv.chooser cimport choose, note_run
from convgrad._cpu.conv.job cimport FEWER_DIGITS, PLAIN_SUM
from convgrad._cpu.conv.plan cimport Worker, begin_plan, chunks_of, cycles_to_share, plan_within_bound
from convgrad._cpu.conv.tasks cimport first_block
from convgrad._cpu.conv.worker cimport begin_worker, enter_block, run_plan
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.team cimport keep_going, useful_threads
from convgrad._cpu.tensor.strided cimport CHANNEL, GROUP, Box


cdef struct ImagePass:
    const Plan* plan
    Moments* moments


cdef void plan_image(Plan* plan, Plan* _fused_dx, const Job* job, const Team* team, int attempt) noexcept nogil:
    begin_plan(plan, job, job.backward, attempt)
    plan.writes_image = True
    choose(plan, FEWER_DIGITS if attempt == 0 else PLAIN_SUM)
    plan.algorithm.plan_image(plan, useful_threads(team, cycles_to_share(plan)))
    if job.output.border:
        plan_border_gradient(plan)


cdef void plan_image_pass(Plan* plan, const Job* job, Team* team) noexcept nogil:
    require(job.wants_image)
    plan_within_bound(plan_image, plan, NULL, job, team)


cdef void clear_moments(const Worker* worker, const Box* box) noexcept nogil:
    # Those of the task's channels.
    cdef int64_t group
    for group in range(box.start[GROUP], box.start[GROUP] + box.count[GROUP]):
        memset(worker.moments + group * worker.plan.outs + box.start[CHANNEL], 0, box.count[CHANNEL] * sizeof(Moments))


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
        if worker.is_first_block and moments:
            clear_moments(worker, &box)
        if worker.is_first_block and plan.algorithm.begin_task:
            plan.algorithm.begin_task(worker, &box)
        (make_block_with_border if plan.job.output.border else plan.algorithm.image_block)(worker, &box)
        worker.is_first_block = False
        if not keep_going(team, thread):
            break


cdef void run_image_pass(const Plan* plan, Team* team, Moments* moments) noexcept nogil:
    cdef ImagePass args = ImagePass(plan, moments)
    note_run(plan)
    if plan.algorithm.prepare:
        plan.algorithm.prepare(plan, team)
    run_plan(plan, team, image_task, &args)
