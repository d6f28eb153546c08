from libc.stdint cimport int64_t

from convgrad._core.problem cimport Kind
from convgrad._cpu.kernels.leaves cimport Leaves, Mode, TileLeaf


cdef const Leaves* leaves_for(Kind kind) noexcept nogil
cdef TileLeaf dot_tile() noexcept nogil
cdef int64_t cache_size(int level) noexcept nogil
cdef Mode write_mode(double result_bytes, bint accumulate) noexcept nogil
