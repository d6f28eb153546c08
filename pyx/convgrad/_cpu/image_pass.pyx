"""The pass that writes y or dx: each block is packed, multiplied and stored by one thread."""

from cython.parallel cimport prange, threadid
from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.depthwise cimport depthwise_block, pack_depthwise_filter
from convgrad._cpu.depthwise_plan cimport plan_depthwise, suits_depthwise
from convgrad._cpu.direct cimport direct_block, pack_direct_filter
from convgrad._cpu.direct_plan cimport dot_gain, plan_direct
from convgrad._cpu.field cimport Box
from convgrad._cpu.plan cimport (
    DEPTHWISE_CHANNEL_LANES, DEPTHWISE_ROW_LANES, WINOGRAD, Job, Plan, Worker, begin_plan, begin_worker, chunks_of,
    enter_block, first_block, pieces_per_turn,
)
from convgrad._cpu.sink cimport Moments
from convgrad._cpu.team cimport (
    Team, begin_piece, count_pieces, end_piece, keep_going, reserve, threads_for, useful_threads,
)
from convgrad._cpu.tiling cimport choose_tiling
from convgrad._cpu.winograd cimport plan_winograd, winograd_block
from convgrad._cpu.winograd_weights cimport pack_winograd_filter


cdef extern from "never_gil.h":
    pass


cdef void plan_image_pass(Plan* plan, const Job* job, Team* team) noexcept nogil:
    # The result is not empty.
    begin_plan(plan, job, job.backward)
    plan.writes_image = True
    if suits_depthwise(job):
        plan_depthwise(plan, useful_threads(team, plan.cycles))
    elif choose_tiling(plan, dot_gain(plan)):
        plan_winograd(plan, useful_threads(team, plan.cycles))
    else:
        plan_direct(plan, useful_threads(team, plan.cycles), NULL)
    reserve(team, plan.shared_bytes, plan.own_bytes)


cdef void pack_filter_piece(const Plan* plan, Team* team, int64_t piece, int thread) noexcept nogil:
    cdef char* own = begin_piece(team, thread)
    if not own:
        return
    if plan.algorithm == WINOGRAD:
        pack_winograd_filter(plan, piece, team.shared + plan.shared_at, own)
    else:
        pack_direct_filter(plan, piece, team.shared + plan.shared_at, own)
    end_piece(team, thread)


cdef void pack_filter(const Plan* plan, Team* team) noexcept nogil:
    cdef int threads = threads_for(team, plan.filter_pieces if plan.shared_bytes > 1 << 16 else 1)
    cdef int64_t piece
    for piece in prange(plan.filter_pieces, num_threads=threads, schedule="static"):
        pack_filter_piece(plan, team, piece, threadid())


cdef int64_t image_piece(const Plan* plan, Team* team, Moments* moments, int64_t piece, int thread) noexcept nogil:
    cdef char* own = begin_piece(team, thread)
    cdef int64_t cut = piece // chunks_of(plan)
    cdef int64_t block
    cdef Box box
    if not own:
        return 0
    cdef Worker* worker = begin_worker(plan, team, thread, own)
    if moments:
        worker.moments = moments + cut * plan.job.geometry.groups * plan.outs
    for block in range(first_block(plan, cut), first_block(plan, cut + 1)):
        enter_block(worker, piece, block, &box)
        if plan.algorithm == WINOGRAD:
            winograd_block(worker, &box)
        elif plan.algorithm == DEPTHWISE_CHANNEL_LANES or plan.algorithm == DEPTHWISE_ROW_LANES:
            if worker.fresh:
                pack_depthwise_filter(worker, &box)
            depthwise_block(worker, &box)
        else:
            direct_block(worker, &box)
        worker.fresh = False
        if not keep_going(team, thread):
            break
    end_piece(team, thread)
    return 1


cdef void run_image_pass(const Plan* plan, Team* team, Moments* moments) noexcept nogil:
    # If the sink measures, `moments` receives [cut][channel].
    cdef int threads = threads_for(team, min(plan.pieces, useful_threads(team, plan.cycles)))
    cdef int turn = pieces_per_turn(plan, team)
    cdef int64_t done = 0
    cdef int64_t piece
    if moments:
        memset(moments, 0, plan.cuts * plan.job.geometry.groups * plan.outs * sizeof(Moments))
    pack_filter(plan, team)
    for piece in prange(plan.pieces, num_threads=threads, schedule="dynamic", chunksize=turn):
        done += image_piece(plan, team, moments, piece, threadid())
    count_pieces(done)
