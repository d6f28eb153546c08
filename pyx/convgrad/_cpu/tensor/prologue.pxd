from libc.stdint cimport int64_t, uint8_t

from convgrad._core.problem cimport Border
from convgrad._cpu.kernels.simd cimport COEFFICIENTS, Activation, Simd
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    STAGE_BYTES = 16384

# Room for part of a box on its way, with lay_out's padding and its alignment.
cdef struct Staging:
    char bytes[STAGE_BYTES + 4096 + 64]

# Turns the fused unit's dy into its convolution's while it is packed; see norm_grad in kernels/rows.h.
cdef struct NormGrad:
    Strided conv
    uint8_t* mask
    bint frozen
    int64_t channels  # per group
    char* coefficients[COEFFICIENTS]
    Activation activation
    # What else a curve's argument has, if its data is not NULL: the added input, or the convolution of `sibling`.
    Strided residual
    const NormGrad* sibling

# An image that blocks are packed from.
cdef struct Source:
    Strided array
    const NormGrad* norm  # NULL for the array as it is
    const Border* border  # or NULL. Boxes then count from the start of the padded image, and there is no `norm`.

cdef void fetch(const Simd* simd, const Source* source, const Box* box, const Strided* packed,
                Staging* stages) noexcept nogil
cdef void fetch_padded(const Simd* simd, const Source* source, const Box* box, const int64_t* spacing,
                       const Strided* packed) noexcept nogil
cdef void prefetch_source(PrefetchQueue* ahead, const Source* source, const Box* box) noexcept nogil
cdef void sum_channels(const Simd* simd, const Strided* array, const Box* box, double* totals, int64_t channels,
                       Staging* stage) noexcept nogil
