"""A convolution's bias, and its gradient.

Paddle adds it in a step of its own, by the general `add`, which finds each element's index by division and can take
longer than the convolution. These take the sums that have a bias's shape, and ignore all others:

    image   [N, C, H, W]   or   [N, H, W, C]         either is seen as [outer, C, inner]
    bias    [1, C, 1, 1]        [1, 1, 1, C]

A bias with one axis, as a linear layer has, is not among them: Paddle adds that quickly.
"""

from libc.stdint cimport int64_t

from convgrad.capi cimport (
    CONVGRAD_CHANNELS_LAST, CONVGRAD_FLOAT, convgrad_conv_options, convgrad_default_conv_options,
    convgrad_default_slice_options, convgrad_dense, convgrad_slice_options, convgrad_tensor,
)
from convgrad.paddle._call cimport (
    AXIS, BIAS, DBIAS, DX, DY, X, Y, allocate, argument, count_elements, decline, ignore, read, read_shape,
)
from convgrad.paddle._capi cimport PD_MAX_RANK

# The axes of the image as it is seen here.
cdef enum:
    OUTER
    CHANNEL
    INNER
    RANK


cdef bint find_bias(const Call* call, int64_t* seen) noexcept nogil:
    # Whether the sum is that of an image and a bias. If so, sets the RANK lengths that the image is seen with.
    cdef int64_t image[PD_MAX_RANK]
    cdef int64_t bias[PD_MAX_RANK]
    cdef int image_rank = read_shape(call, X, image), bias_rank = read_shape(call, BIAS, bias)
    cdef int missing = image_rank - bias_rank  # broadcasting aligns the last axes
    cdef int axis
    cdef int64_t length
    if image_rank < 3 or bias_rank < 2 or missing < 0:
        return False
    seen[OUTER] = seen[CHANNEL] = seen[INNER] = 1
    for axis in range(image_rank):
        length = bias[axis - missing] if axis >= missing else 1
        if length == 1:
            seen[INNER] *= image[axis]  # until the channel axis turns up, and shows that these were the outer ones
        elif length == image[axis] and seen[CHANNEL] == 1:
            seen[OUTER], seen[CHANNEL], seen[INNER] = seen[INNER], length, 1
        else:
            return False
    return seen[OUTER] * seen[INNER] != 1  # or else the two have one shape


cdef convgrad_tensor view_of(const convgrad_tensor* tensor, int64_t* shape) noexcept nogil:
    return convgrad_dense(tensor.data, CONVGRAD_FLOAT, tensor.dtype.bits, RANK, shape)


cdef void copy_or_add(Call* call, const convgrad_tensor* source, const convgrad_tensor* target,
                      bint adds) noexcept nogil:
    # target = source, or target += source: the gradient of a slice that is the whole. The table refuses a call before
    # it writes, so Paddle never adds in place to what is half added.
    cdef int64_t[RANK] start = [0, 0, 0]
    cdef int64_t[RANK] step = [1, 1, 1]
    cdef convgrad_slice_options options = convgrad_default_slice_options(start, step)
    options.accumulate = adds
    if not call.status and (adds or source.data != target.data):  # Paddle may have chosen to work in place
        call.status = call.api.slice_grad(&call.context, source, target, &options)


cdef void run_bias(Call* call) noexcept nogil:
    cdef int64_t shape[RANK]
    cdef int64_t[RANK] per_channel = [0, 1, 0]
    if not find_bias(call, shape):
        ignore(call)
        return
    x, bias, y = read(call, X), read(call, BIAS), allocate(call, Y)
    if call.status:
        return
    cdef convgrad_tensor source = view_of(x, shape), target = view_of(y, shape), repeated = view_of(bias, shape)
    repeated.strides = per_channel
    copy_or_add(call, &source, &target, adds=False)
    copy_or_add(call, &repeated, &target, adds=True)


cdef void sum_channels(Call* call, const convgrad_tensor* dy, const int64_t* seen,
                       const convgrad_tensor* dbias) noexcept nogil:
    # As the bias's gradient of a 1-D convolution with one tap and one input channel, which needs just their shapes.
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    cdef int64_t[RANK] x_shape = [seen[OUTER], 1, seen[INNER]]
    cdef int64_t[RANK] y_shape = [seen[OUTER], seen[CHANNEL], seen[INNER]]
    cdef int64_t[RANK] w_shape = [seen[CHANNEL], 1, 1]
    if seen[INNER] == 1:  # one long row of pixels is summed faster than many images of one pixel
        options.layout = CONVGRAD_CHANNELS_LAST
        x_shape, y_shape = [1, seen[OUTER], 1], [1, seen[OUTER], seen[CHANNEL]]
    cdef convgrad_tensor x = view_of(dy, x_shape), w = view_of(dy, w_shape), image = view_of(dy, y_shape)
    cdef convgrad_tensor sums = view_of(dbias, w_shape)
    x.data, w.data, sums.ndim = NULL, NULL, 1
    call.status = call.api.conv_grad(&call.context, &x, &w, &image, NULL, NULL, &sums, &options)


cdef void run_bias_grad(Call* call) noexcept nogil:
    cdef int64_t shape[RANK]
    cdef convgrad_tensor source, target
    if argument(call, AXIS).integer != -1 or not find_bias(call, shape):  # an old graph may align other axes
        ignore(call)
        return
    dy = read(call, DY)
    if count_elements(dy) != shape[OUTER] * shape[CHANNEL] * shape[INNER]:
        decline(call, "the gradient does not have the sum's size")
    dx, dbias = allocate(call, DX), allocate(call, DBIAS)
    if dbias:
        sum_channels(call, dy, shape, dbias)
    if dx:
        source, target = view_of(dy, shape), view_of(dx, shape)
        copy_or_add(call, &source, &target, adds=False)
