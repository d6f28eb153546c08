# What the engine is asked to compute: the operands of one convolution, or of its gradients.
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Border, Geometry, Kind, Vector
from convgrad._cpu.conv.epilogue cimport Epilogue, can_run_in_place, changes_sums
from convgrad._cpu.kernels.simd cimport ADD, STREAM, Mode, Simd
from convgrad._cpu.tensor.border cimport inside_of
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue, prefetch_box
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport Box, Strided


# What results keep to. Each level includes those before it.
cdef enum Accuracy:
    FEWER_DIGITS  # the documented bounds for "fast", which allow products of integers
    ERROR_BOUNDED  # the documented bounds for "auto", which is all that a transform can promise
    PLAIN_SUM  # a plain sum of products, as "direct" asks
    NAN_CONFINED  # and a NaN reaches only the entries of dw whose formula reads it

# Operands on which a transform would be slow, or its rounding errors would show, from the least demanding on.
# patterns.pyx recognises them, and docs/accuracy.md says what is promised for each of the last three.
cdef enum Pattern:
    GENERAL
    MOSTLY_ZEROS  # in an image, so that a plain sum that skips them is the faster
    INFINITIES  # many elements are infinite, or nearly so, and the results that read them have to be summed directly
    ZERO_TAPS  # all weights of some tap are 0
    NONNEGATIVE  # no weight is negative
    WHOLE_NUMBERS  # in both operands

# A pass is planned several times. An algorithm whose estimate is a long search keeps what it found here, as a struct of
# its own. It starts as zeros.
cdef struct EstimateCache:
    double room[48]

# The image that a job writes, y or dx, and what store.pyx does to a block on its way there.
cdef struct Output:
    Strided array
    Mode mode  # ADD under `accumulate`; STREAM if it is too large to stay in the cache
    int64_t channels  # per group
    const Geometry* skipped_by  # NULL unless the windows of this geometry may leave out pixels of dx; see unread.pyx
    const Border* border  # NULL unless this is dx under a padding mode; see border_gradient.pyx
    Epilogue epilogue

cdef struct Job:
    Geometry geometry
    Kind kind  # of the images and the filter
    const Simd* simd  # for the type that such operands are summed in

    Source x  # read for y and for dw
    Source dy  # read for all gradients
    Strided w  # read for y and for dx

    bint backward  # the image that is written is dx, not y
    bint wants_image
    Output output
    bint wants_dw
    Strided dw
    Vector dbias
    bint accumulate  # into dw and dbias

    Accuracy image_accuracy  # the least that y or dx may have
    Accuracy dw_accuracy
    Pattern image_pattern  # of the operands of y or dx
    Pattern dw_pattern  # of the operands of dw
    # If not 0, the error that each element of the image may have, as a share of its own value. Only ndimage sets it.
    double relative_tolerance
    EstimateCache* estimate_caches  # two: for the image pass, and for the dw pass


cdef inline bint can_sum_in_place(const Output* output) noexcept nogil:
    # Whether an algorithm may write its sums straight into the output, and call finish_in_place after that.
    if output.skipped_by or output.border:
        return False
    return can_run_in_place(&output.epilogue) and not (output.mode == ADD and changes_sums(&output.epilogue))


cdef inline bint can_stream_in_place(const Output* output) noexcept nogil:
    # Streaming stores bypass the cache, from which an epilogue would have to read the sums back.
    return output.mode == STREAM and not changes_sums(&output.epilogue)


cdef inline void prefetch_output(PrefetchQueue* queue, const Output* output, Mode mode, const Box* box) noexcept nogil:
    # Queues what storing the box in this mode will read.
    cdef Box inside = inside_of(output.border, box)
    if mode != STREAM:
        prefetch_box(queue, &output.array, &inside)
    if output.epilogue.added.data:
        prefetch_box(queue, &output.epilogue.added, &inside)
