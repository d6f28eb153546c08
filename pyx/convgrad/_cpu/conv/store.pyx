"""The last stage of a block of y or dx: what follows the products, for every algorithm."""

from convgrad._cpu.conv.border_gradient cimport fold_padding
from convgrad._cpu.conv.epilogue cimport measure_block, store_through_epilogue
from convgrad._cpu.conv.job cimport Output, can_sum_in_place
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.unread cimport clear_unread
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.tensor.strided cimport array_at


cdef void store_block(Worker* worker, const Box* box, const Strided* block) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Output* output = &plan.job.output
    cdef Box stored = box[0]
    cdef Strided sums = block[0]
    if output.skipped_by:
        clear_unread(plan.simd, output.skipped_by, box, block)
    if output.border and not fold_padding(worker, &stored, &sums):
        return
    if output.epilogue.measures:
        measure_block(plan.simd, &output.epilogue, &stored, output.channels, &sums, worker.moments)
    cdef Strided target = array_at(&output.array, stored.start)
    store_through_epilogue(plan.simd, &output.epilogue, &stored, output.channels, &sums, &target, plan.mode)


cdef void finish_in_place(Worker* worker, const Box* box) noexcept nogil:
    cdef const Output* output = &worker.plan.job.output
    cdef Strided sums = array_at(&output.array, box.start)
    require(can_sum_in_place(output))
    store_through_epilogue(worker.plan.simd, &output.epilogue, box, output.channels, &sums, &sums, WRITE)
