from libc.stdint cimport int64_t

from convgrad._core.problem cimport Kind
from convgrad._cpu.kernels.simd cimport Microkernel, Mode, Simd
from convgrad._cpu.runtime.tuning cimport Tuning


cdef const Simd* simd_for(Kind kind) noexcept nogil  # the kernels that sum data of this kind
cdef const Microkernel* dot_microkernel() noexcept nogil  # for bfloat16; NULL if the processor has none
cdef const Microkernel* integer_microkernel() noexcept nogil  # for int16; likewise
cdef const Tuning* get_tuning() noexcept nogil
cdef int64_t cache_size(int level) noexcept nogil  # in bytes, of level 1, 2 or 3
cdef Mode write_mode(double result_bytes, bint accumulate) noexcept nogil
