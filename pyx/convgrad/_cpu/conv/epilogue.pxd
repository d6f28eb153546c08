# An epilogue is what each block of y or dx goes through while it is still in the cache: oneDNN's post-ops. Any step may
# be missing.
#
#     v = (v - MEAN[channel]) * GAIN[channel] + BIAS[channel]       or just v + BIAS[channel]
#     v = v + added[element]
#     v = activation(v)
#
# In training, the fused unit has none of these. Its epilogue instead measures: it rounds v as the output will hold it,
# and adds it to its channel's Moments.
from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport Kind
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.kernels.simd cimport FORWARD_COEFFICIENTS, Activation, Mode, Simd
from convgrad._cpu.tensor.strided cimport Box, Strided


# One of all zeros has no step.
cdef struct Epilogue:
    bint has_coefficients
    # One real for each channel of all groups, or NULL for those that it has not. They lie in scratch, so they are set
    # once the pass is planned and its team is open.
    char* coefficients[FORWARD_COEFFICIENTS]
    Strided added  # of the output's shape, and perhaps the output itself; its data is NULL if there is none
    Activation activation
    bint measures
    Kind stored_kind  # if it measures: the output's type
    double eps  # and what will be added to the variance

# In both, `sums` holds the reals of `box` and is used up. It and `target` point at the box's first element, and may be
# the same array.
cdef void store_through_epilogue(const Simd* simd, const Epilogue* epilogue, const Box* box, int64_t group_channels,
                                 const Strided* sums, const Strided* target, Mode mode) noexcept nogil
# `moments` has an entry for each channel.
cdef void measure_block(const Simd* simd, const Epilogue* epilogue, const Box* box, int64_t group_channels,
                        const Strided* sums, Moments* moments) noexcept nogil


cdef inline bint changes_sums(const Epilogue* epilogue) noexcept nogil:
    return epilogue.has_coefficients or epilogue.added.data != NULL or epilogue.activation.kind != CONVGRAD_ACT_NONE


cdef inline bint can_run_in_place(const Epilogue* epilogue) noexcept nogil:
    # That is, on sums that already lie in the output. They may have overwritten an added image there, and the order in
    # which statistics are summed must not depend on whether the output is aligned.
    return not (epilogue.added.data or epilogue.measures)
