"""The pass that writes y or dx: each block is packed, multiplied and stored by one thread."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.conv.chooser cimport choose, note_run
from convgrad._cpu.conv.border_gradient cimport make_folded_block, plan_folding
from convgrad._cpu.conv.plan cimport (
    BOUNDED, PLAIN, Worker, begin_plan, begin_worker, chunks_of, enter_block, first_block, plan_within_bound, run_plan,
)
from convgrad._cpu.runtime.team cimport keep_going, run_pieces, threads_for, useful_threads
from convgrad._cpu.tensor.strided cimport Box


cdef struct ImagePass:
    const Plan* plan
    Moments* moments


cdef void plan_image(Plan* plan, Plan* _companion, const Job* job, const Team* team, int thrift) noexcept nogil:
    begin_plan(plan, job, job.backward, thrift)
    plan.writes_image = True
    choose(plan, PLAIN if thrift else BOUNDED)
    plan.algorithm.plan_image(plan, useful_threads(team, plan.cycles))
    if job.sink.border:
        plan_folding(plan)


cdef void plan_image_pass(Plan* plan, const Job* job, Team* team) noexcept nogil:
    # The result is not empty.
    plan_within_bound(plan_image, plan, NULL, job, team)


cdef void pack_filter_piece(const void* task, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const Plan* plan = <const Plan*>task
    plan.algorithm.pack_filter(plan, piece, team.shared + plan.shared_at, own)


cdef void pack_filter(const Plan* plan, Team* team) noexcept nogil:
    cdef int threads = threads_for(team, plan.filter_pieces if plan.shared_bytes > 1 << 16 else 1)
    if plan.algorithm.prepare:
        plan.algorithm.prepare(plan, team.shared + plan.shared_at)
    run_pieces(team, pack_filter_piece, plan, plan.filter_pieces, max(plan.filter_pieces // threads, 1), threads, 0)


cdef void image_piece(const void* task, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const Plan* plan = (<const ImagePass*>task).plan
    cdef Moments* moments = (<const ImagePass*>task).moments
    cdef Worker* worker = begin_worker(plan, team, thread, own)
    cdef int64_t cut = piece // chunks_of(plan)
    cdef int64_t block
    cdef Box box
    if moments:
        worker.moments = moments + cut * plan.job.geometry.groups * plan.outs
    for block in range(first_block(plan, cut), first_block(plan, cut + 1)):
        enter_block(worker, piece, block, &box)
        if worker.fresh and plan.algorithm.begin_piece:
            plan.algorithm.begin_piece(worker, &box)
        (make_folded_block if plan.job.sink.border else plan.algorithm.image_block)(worker, &box)
        worker.fresh = False
        if not keep_going(team, thread):
            break


cdef void run_image_pass(const Plan* plan, Team* team, Moments* moments) noexcept nogil:
    # If the sink measures, `moments` receives [cut][channel].
    cdef ImagePass task = ImagePass(plan, moments)
    if moments:
        memset(moments, 0, plan.cuts * plan.job.geometry.groups * plan.outs * sizeof(Moments))
    note_run(plan)
    pack_filter(plan, team)
    run_plan(plan, team, image_piece, &task)
