from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport Border, Geometry
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.kernels.simd cimport Activation, Mode, Simd
from convgrad._cpu.tensor.border cimport inside_of
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue, prefetch_box
from convgrad._cpu.tensor.strided cimport Box, Strided


# The image that a pass writes, and what happens to a block on its way there, in this order.
cdef struct Output:
    const Geometry* skipped_by  # NULL unless its windows may leave out cells of this dx; see unread.pyx
    const Border* border  # or NULL. Blocks are then of the padded image, and border_gradient.pyx adds their padding in.
    bint normalizes
    char* coefficients[3]  # mean, gain and bias per channel, as reals
    Strided residual  # added unless its data is NULL
    Activation activation  # only if it normalises
    bint measures  # takes the Moments of each channel, as stored
    double eps  # that will be added to their variance
    Strided array
    Mode mode
    int64_t channels  # per group

cdef void deliver(const Simd* simd, const Output* output, const Box* box, const Strided* block, Mode mode,
                  Moments* moments) noexcept nogil


cdef inline bint activates(const Output* output) noexcept nogil:
    return output.activation.kind > CONVGRAD_ACT_NONE


cdef inline bint is_plain(const Output* output) noexcept nogil:
    return not (output.skipped_by or output.border or output.normalizes or output.residual.data or activates(output)
                or output.measures)


cdef inline void prefetch_output(PrefetchQueue* ahead, const Output* output, const Box* box) noexcept nogil:
    cdef Box inside = inside_of(output.border, box)
    prefetch_box(ahead, &output.array, &inside)
