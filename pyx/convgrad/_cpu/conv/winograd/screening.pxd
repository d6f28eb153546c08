from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.strided cimport Box


# How a block is added to dw.
cdef enum BlockMethod:
    TRANSFORMED  # by Winograd's method
    PLAIN  # by plain_dw.pyx
    LEFT_OUT  # all of its products are 0

cdef void plan_screening(Plan* plan) noexcept nogil
cdef void screen_blocks(const Plan* plan, Team* team) noexcept nogil
cdef BlockMethod pack_and_screen(Worker* worker, const Box* box) noexcept nogil
