from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box, Strided


# Takes an algorithm's finished sums: all pixels of the block that it was given, in some or all of its channels.
# `block` holds them as reals, and is used up.
cdef void store_block(Worker* worker, const Box* box, const Strided* block) noexcept nogil
# In place of store_block, for sums that were written straight into the output; see can_sum_in_place.
cdef void finish_in_place(Worker* worker, const Box* box) noexcept nogil
