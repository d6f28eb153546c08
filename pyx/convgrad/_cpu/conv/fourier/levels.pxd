from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box


# Where the sum for one output channel of a block stands.
cdef enum Progress:
    EMPTY  # nothing has been added, and the plan's block is not cleared
    IN_BLOCK  # what has been added is in the plan's block
    IN_TILES  # it is complete, and still lies where the inverse transform has left it

cdef Progress add_filtered(Worker* worker, const Box* box, int64_t spectrum, Progress progress) noexcept nogil
