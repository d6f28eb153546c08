from libc.stdint cimport int64_t, uint8_t

from convgrad._core.problem cimport Border
from convgrad._cpu.kernels.simd cimport COEFFICIENTS, Activation, Simd
from convgrad._cpu.runtime.integers cimport CACHE_LINE
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    STAGE_BYTES = 16384  # of the values in a stage, which should stay in L1
    STAGE_PADDING_BYTES = 4096  # lay_out adds a line to a pixel of over four, so at most a quarter

# A buffer for part of a box, as reals, on its way from an image. It has a line to spare for aligning its start.
cdef struct Staging:
    char bytes[STAGE_BYTES + STAGE_PADDING_BYTES + CACHE_LINE]

# What turns the gradient of a fused unit's result into that of its convolution's output, while that is packed.
# kernels/simd.h has the formula, in which `conv` is x.
cdef struct NormGrad:
    Strided conv  # the convolution's output, as the forward pass saved it
    uint8_t* mask  # a bit for each element of `conv`, in its memory order; NULL unless the activation is a ReLU
    bint frozen  # the statistics were constants, so the gradient is just GAIN * g
    int64_t channels  # per group
    char* coefficients[COEFFICIENTS]  # each a real per channel
    Activation activation
    # A smooth activation's argument is computed again, and may have a residual: the unit's added input, or the saved
    # convolution of its other branch. Without one, `residual.data` is NULL.
    Strided residual
    const NormGrad* sibling  # that other branch, whose coefficients normalise the residual; or NULL

# An image that blocks are packed from.
cdef struct Source:
    Strided array
    const NormGrad* norm  # NULL for the array as it is
    const Border* border  # or NULL. With one, boxes count from the start of the padded image, and there is no `norm`.

cdef void fetch(const Simd* simd, const Source* source, const Box* box, const Strided* packed,
                Staging* stages) noexcept nogil
cdef void fetch_padded(const Simd* simd, const Source* source, const Box* box, const int64_t* spacing,
                       const Strided* packed) noexcept nogil
cdef void prefetch_source(PrefetchQueue* queue, const Source* source, const Box* box) noexcept nogil
cdef void sum_channels(const Simd* simd, const Strided* array, const Box* box, double* totals, int64_t channels,
                       Staging* stage) noexcept nogil
