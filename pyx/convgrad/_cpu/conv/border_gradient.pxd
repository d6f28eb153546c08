from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef void plan_border_gradient(Plan* plan) noexcept nogil
# Takes the place of the algorithm's image_block, which it calls one or more times.
cdef void make_block_with_border(Worker* worker, const Box* box) noexcept nogil
# For each block of sums that those calls store. Returns False for a visit. Otherwise it narrows `box` and `sums` to the
# pixels of dx that are now complete.
cdef bint fold_padding(Worker* worker, Box* box, Strided* sums) noexcept nogil
