from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.strided cimport Box


# How a block is added to dw.
cdef enum Method:
    TRANSFORMED
    PLAINLY
    NOT_AT_ALL  # all of its products are 0

cdef void plan_screening(Plan* plan) noexcept nogil
cdef void screen_blocks(const Plan* plan, Team* team) noexcept nogil
cdef Method pack_and_screen(Worker* worker, const Box* box) noexcept nogil
