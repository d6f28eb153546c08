# An epilogue is a list of steps that each block of y or dx goes through, in order, while it is still in the cache.
# They are what oneDNN calls post-ops:
#
#     conv(x, w, bias, act=...)       ADD_BIAS, ACTIVATE
#     the fused unit, in inference    NORMALIZE, ADD_IMAGE, ACTIVATE
#     the fused unit, in training     MEASURE
from libc.stdint cimport int32_t, int64_t

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport Kind
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.kernels.simd cimport FORWARD_COEFFICIENTS, Activation, Simd
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    MAX_STEPS = 4

cdef enum StepKind:
    ADD_BIAS  # v + bias[channel]
    NORMALIZE  # (v - mean[channel]) * gain[channel] + bias[channel]
    ADD_IMAGE  # v + image[element]
    ACTIVATE  # activation(v)
    MEASURE  # rounds v as the output will hold it, and adds it to its channel's Moments

cdef struct Step:
    StepKind kind
    # For ADD_BIAS and NORMALIZE, indexed by MEAN, GAIN and BIAS: one real for each channel of all groups. They lie in
    # scratch, so they are set once the pass is planned and its team is open.
    char* coefficients[FORWARD_COEFFICIENTS]
    Strided image  # for ADD_IMAGE; it has the output's shape, and may be the output itself
    Activation activation  # for ACTIVATE
    Kind stored_kind  # for MEASURE: the output's type
    double eps  # for MEASURE: what will be added to the variance

cdef struct Epilogue:
    int count
    Step steps[MAX_STEPS]

# `block` holds the reals of `box`, and is changed in place. `moments` has an entry for each channel, or is NULL if no
# step is MEASURE.
cdef void run_epilogue(const Simd* simd, const Epilogue* epilogue, const Box* box, const Strided* block,
                       int64_t group_channels, Moments* moments) noexcept nogil


cdef inline Step* append_step(Epilogue* epilogue, StepKind kind) noexcept nogil:
    # Returns the new step, for the caller to fill in.
    require(epilogue.count < MAX_STEPS)
    cdef Step* step = &epilogue.steps[epilogue.count]
    step.kind = kind
    epilogue.count += 1
    return step


cdef inline void append_activation(Epilogue* epilogue, int32_t activation, double slope) noexcept nogil:
    if activation != CONVGRAD_ACT_NONE:
        append_step(epilogue, ACTIVATE).activation = Activation(activation, slope)


cdef inline bint has_step(const Epilogue* epilogue, StepKind kind) noexcept nogil:
    cdef int index
    for index in range(epilogue.count):
        if epilogue.steps[index].kind == kind:
            return True
    return False


cdef inline bint can_run_in_place(const Epilogue* epilogue) noexcept nogil:
    # That is, on sums that already lie in the output. They may have overwritten an added image there, and the order in
    # which statistics are summed must not depend on whether the output is aligned.
    return not (has_step(epilogue, ADD_IMAGE) or has_step(epilogue, MEASURE))
