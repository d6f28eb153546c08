"""The pass that sums dw and the bias gradient over the pixels, and makes dx too where memory is the limit.

A task adds its blocks, one by one, into sums of its own. dw_sums.pyx takes them from there.
"""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.chooser cimport choose, note_run
from convgrad._cpu.conv.dw_sums cimport (
    begin_sums, clear_partial_bias, flush_sums, merge_bias, merge_dw, partial_bias, plan_sums, store_sums,
)
from convgrad._cpu.conv.fused_dx cimport across_stride, make_fused_dx, try_to_fuse_dx
from convgrad._cpu.conv.integer_check cimport is_rounding_small, plan_integer_check, record_energies
from convgrad._cpu.conv.job cimport FEWER_DIGITS, NAN_CONFINED, PLAIN_SUM
from convgrad._cpu.conv.plan cimport (
    Algorithm, Worker, begin_blocks, begin_plan, chunks_of, cycles_to_share, output_pixels, plan_within_bound,
    uses_integers,
)
from convgrad._cpu.conv.tasks cimport LARGE_TEAM, TERMS_PER_SPLIT, count_chunks, first_block, split_sum
from convgrad._cpu.conv.worker cimport begin_worker, enter_block, run_plan
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport balanced_size
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport keep_going, read_flag, useful_threads
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.prologue cimport sum_channels
from convgrad._cpu.tensor.strided cimport BATCH, Box, pixels_of

cdef enum:
    BIAS_CHUNK_CHANNELS = 1024  # in a pass for the bias gradient alone
    BIAS_VECTOR_CYCLES = 8  # to read a vector of dy and add it up, roughly

cdef struct DwPass:
    const Plan* plan
    int* needs_fallback

# The bias gradient alone needs no products, and so none of an algorithm's hooks.
cdef Algorithm bias_only
bias_only.accuracy = NAN_CONFINED


cdef void plan_bias_only(Plan* plan) noexcept nogil:
    plan.algorithm, plan.sums.blocks_per_flush = &bias_only, 1
    plan.cycles = 1 + output_pixels(plan) * plan.job.geometry.groups * plan.outs * BIAS_VECTOR_CYCLES / plan.simd.lanes
    plan.ins = plan.taps = plan.chunk_rows = 1
    plan.chunk_outs = balanced_size(plan.outs, BIAS_CHUNK_CHANNELS, 1)
    plan.chunk_groups = balanced_size(plan.job.geometry.groups, BIAS_CHUNK_CHANNELS // plan.chunk_outs, 1)
    begin_blocks(plan, False, [1, 1, 1])
    plan.footprint.per_output = plan.chunk_groups * plan.chunk_outs * plan.simd.real_bytes
    fit_blocks(&plan.blocks, &plan.footprint, cache_size(2))
    split_sum(plan, <double>pixels_of(plan.blocks.size) / TERMS_PER_SPLIT, LARGE_TEAM, 1)
    count_chunks(plan)


cdef void plan_dw(Plan* plan, Plan* fused_dx, const Job* job, const Team* team, int attempt) noexcept nogil:
    begin_plan(plan, job, False, attempt)
    plan.for_dw = True
    if job.wants_dw:
        choose(plan, NAN_CONFINED if not fused_dx else FEWER_DIGITS if attempt == 0 else PLAIN_SUM)
        plan.algorithm.plan_dw(plan, useful_threads(team, cycles_to_share(plan)))
    else:
        plan_bias_only(plan)
    plan_sums(plan)
    if uses_integers(plan):
        plan_integer_check(plan)
    if fused_dx and attempt == 0 and job.wants_image and plan.is_memory_bound and not job.output.border:
        try_to_fuse_dx(plan, fused_dx)


cdef void plan_dw_pass(Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil:
    require(job.geometry.batch > 0)
    plan_within_bound(plan_dw, plan, fused_dx, job, team)


cdef void add_to_bias(Worker* worker, const Box* box, int64_t split) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Geometry* shape = &plan.job.geometry
    cdef double* totals = partial_bias(plan, worker.shared, split)
    cdef Box part = across_stride(plan, box, False) if plan.pack.backward else box[0]
    if worker.block == first_block(plan, split):
        clear_partial_bias(worker, &part, split)
    # Blocks may span only the first images of the batch, and stand for as many of each later run of that length.
    while part.start[BATCH] < shape.batch:
        part.count[BATCH] = min(part.count[BATCH], shape.batch - part.start[BATCH])
        sum_channels(plan.simd, &plan.job.dy.array, &part, totals, shape.out_channels, worker.stages)
        part.start[BATCH] += plan.blocks.size[BATCH]


cdef void add_block(Worker* worker, Worker* dx_worker, const Box* box, int64_t split) noexcept nogil:
    cdef const Plan* plan = worker.plan
    if plan.job.wants_dw:
        plan.algorithm.dw_block(worker, box)
    if dx_worker:
        make_fused_dx(plan, dx_worker, box)
    if plan.job.dbias.present and worker.first_row == 0:  # the other chunks of rows read the same dy
        add_to_bias(worker, box, split)


cdef void dw_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Plan* plan = (<const DwPass*>args).plan
    cdef int64_t split = task // chunks_of(plan)
    cdef int64_t first = first_block(plan, split)
    cdef int64_t end = first_block(plan, split + 1)
    cdef int64_t block
    cdef Box box
    cdef Worker* worker = begin_worker(plan, team, thread, local)
    cdef Worker* dx_worker = NULL
    worker.needs_fallback = (<const DwPass*>args).needs_fallback
    if plan.fused_dx:
        dx_worker = begin_worker(plan.fused_dx, team, thread, local + plan.fused_dx_at)
    begin_sums(worker)
    for block in range(first, end):
        enter_block(worker, task, block, &box)
        if block == first and plan.algorithm.begin_task:
            plan.algorithm.begin_task(worker, &box)
        add_block(worker, dx_worker, &box, split)
        worker.is_first_block = False
        if (block + 1 - first) % plan.sums.blocks_per_flush == 0 or block + 1 == end:
            flush_sums(worker, &box)
        if not keep_going(team, thread):
            return
    if plan.job.wants_dw:
        store_sums(worker, &box, split)
    if uses_integers(plan) and not read_flag(worker.needs_fallback):
        record_energies(worker, &box, task)


cdef bint run_dw_pass(const Plan* plan, Team* team) noexcept nogil:
    cdef int needs_fallback = False
    cdef DwPass args = DwPass(plan, &needs_fallback)
    note_run(plan)
    if plan.algorithm.prepare:
        plan.algorithm.prepare(plan, team)
    if plan.fused_dx and plan.fused_dx.algorithm.prepare:
        plan.fused_dx.algorithm.prepare(plan.fused_dx, team)
    run_plan(plan, team, dw_task, &args)
    if uses_integers(plan) and not needs_fallback and keep_going(team, 0):
        needs_fallback = not is_rounding_small(plan, team.shared)
    if plan.job.dbias.present:
        merge_bias(plan, team)
    if plan.job.wants_dw and not needs_fallback:
        merge_dw(plan, team)
    return not needs_fallback
