"""The GEMM on explicit windows, which state.pxd describes: when it applies, and what it costs."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from convgrad._cpu.conv.im2col.dw cimport dw_block, plan_dw
from convgrad._cpu.conv.im2col.dx cimport dx_block, plan_dx
from convgrad._cpu.conv.im2col.filter cimport copy_filter
from convgrad._cpu.conv.im2col.forward cimport forward_block, plan_forward
from convgrad._cpu.conv.im2col.state cimport Im2col
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, NAN_CONFINED, Algorithm, Estimate, Plan, Worker
from convgrad._cpu.conv.roofline cimport phases_of
from convgrad._cpu.tensor.strided cimport Box

cdef enum:
    MAX_TAPS = 4096  # since the columns hold a channel's taps whole
    # The sums of y and dx stay in reals, which limits their length.
    MAX_Y_TERMS = 1 << 18
    MAX_DX_CHANNELS = 1 << 14


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    if plan.taps > MAX_TAPS or plan.ins == 0:
        return False
    if plan.pack.backward:  # a cell of dx adds up its windows one by one
        return plan.ins <= MAX_DX_CHANNELS and plan.taps <= MAX_RUN_TERMS * phases_of(&plan.job.geometry)
    return plan.for_dw or plan.ins * plan.taps <= MAX_Y_TERMS


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    pass


cdef void plan_image(Plan* plan, int64_t threads) noexcept nogil:
    (plan_dx if plan.pack.backward else plan_forward)(plan, threads)


cdef void image_block(Worker* worker, const Box* box) noexcept nogil:
    (dx_block if worker.plan.pack.backward else forward_block)(worker, box)


cdef const char* variants[2]
variants[:] = [b"tap lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"im2col", variants=&variants[0], accuracy=NAN_CONFINED, tolerates=WHOLE_NUMBERS, state_bytes=sizeof(Im2col),
    accepts=accepts, estimate=estimate, plan_image=plan_image, plan_dw=plan_dw, plan_fused_dx=NULL, prepare=copy_filter,
    begin_task=NULL, image_block=image_block, dw_block=dw_block, inverse_transform_dw=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
