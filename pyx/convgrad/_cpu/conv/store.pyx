"""The last stage of a block of y or dx: what follows the products, for every algorithm."""

from convgrad._cpu.conv.border_gradient cimport fold_padding
from convgrad._cpu.conv.epilogue cimport run_epilogue
from convgrad._cpu.conv.job cimport Output, can_sum_in_place
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.unread cimport clear_unread
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.tensor.strided cimport UNPACK, array_at, move


cdef void store_block(Worker* worker, const Box* box, const Strided* block) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Output* output = &plan.job.output
    cdef Box stored = box[0]
    cdef Strided sums = block[0]
    if output.skipped_by:
        clear_unread(plan.simd, output.skipped_by, box, block)
    if output.border and not fold_padding(worker, &stored, &sums):
        return
    run_epilogue(plan.simd, &output.epilogue, &stored, &sums, output.channels, worker.moments)
    cdef Strided target = array_at(&output.array, stored.start)
    move(plan.simd, &target, &sums, stored.count, UNPACK, plan.mode)


cdef void finish_in_place(Worker* worker, const Box* box) noexcept nogil:
    cdef const Output* output = &worker.plan.job.output
    cdef Strided sums = array_at(&output.array, box.start)
    require(can_sum_in_place(output))
    run_epilogue(worker.plan.simd, &output.epilogue, box, &sums, output.channels, NULL)
