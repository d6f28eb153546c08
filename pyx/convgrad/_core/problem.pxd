# Checked calls: what _core hands to a device. Every step is in bytes, and is 0 on an axis of
# length 1. An operand that is not `present` is neither read nor written.
from libc.stdint cimport int32_t, int64_t, uint8_t

from convgrad.capi cimport CONVGRAD_ACT_LEAKY_RELU, CONVGRAD_ACT_RELU, CONVGRAD_ACT_SILU


cdef enum:
    MAX_RANK = 64

cdef enum Kind:
    FLOAT32
    FLOAT64
    FLOAT16
    BFLOAT16
    OPAQUE  # any other type; it is only moved

cdef struct View:
    bint present
    char* data
    Kind kind
    int64_t itemsize
    int rank
    int64_t shape[MAX_RANK]
    int64_t step[MAX_RANK]

# Axes [batch, channel, depth, height, width] in every layout; a filter's are
# [out channel, in channel of its group, depth, height, width]. Missing spatial axes come first
# and have length 1.
cdef struct Image:
    bint present
    char* data
    Kind kind
    int64_t shape[5]
    int64_t step[5]

# One value per channel, of any float kind.
cdef struct Vector:
    bint present
    char* data
    Kind kind
    int64_t step

# Output o reads input o * stride - before + tap * dilation. A missing axis has 1 everywhere but
# in `before`. `kernel` and `output` are at least 1; `input` may be 0 under padding.
cdef struct Axis:
    int64_t input
    int64_t output
    int64_t kernel
    int64_t stride
    int64_t dilation
    int64_t before

# Padding that repeats the image's cells. With a `mode` other than zeros, the axes of the geometry take the padded
# image for their input, and have no padding of their own.
cdef struct Border:
    int mode  # as in convgrad.h
    int64_t before[3]
    int64_t size[3]  # of the image itself

cdef struct Geometry:
    int64_t batch
    int64_t groups
    int64_t in_channels  # per group
    int64_t out_channels  # per group
    Axis axis[3]
    Border border

# conv writes y, with a bias per channel of y, the added image and the activation; conv_transpose does the same to x.
cdef struct ConvProblem:
    Geometry geometry
    Image x
    Image w
    Image y
    Vector bias
    Image added
    int32_t activation  # as in convgrad.h
    double slope  # of a leaky ReLU
    Vector alpha  # PReLU's slopes
    int32_t algorithm  # a CONVGRAD_ALGORITHM_*
    bint accumulate

# x is present if dw is, and w if dx is. dw and dbias have dy's kind, or FLOAT32 for 16-bit data.
cdef struct ConvGradProblem:
    Geometry geometry
    Image x
    Image w
    Image dy
    Image dx
    Image added  # to dx
    Image dw
    Vector dbias
    int32_t algorithm  # a CONVGRAD_ALGORITHM_*
    bint accumulate

# `geometry` has one group, and the volume's channels (0 is valid) as `in_channels`.
cdef struct ColumnsProblem:
    Geometry geometry
    Image vol
    char* col
    int64_t col_step[8]  # [batch, channel, kd, kh, kw, od, oh, ow]
    int64_t itemsize
    bint accumulate

# dy has dx's rank: dx[start + i * stride] = dy[i] along each axis. Strides are at least 1, so a
# reversed slice arrives as a reversed dy; an axis where dy has under 2 entries has stride 1.
cdef struct SliceProblem:
    View dx
    View dy
    int64_t start[MAX_RANK]
    int64_t stride[MAX_RANK]
    bint accumulate

cdef enum PreluMode:
    PRELU_ALL
    PRELU_CHANNEL
    PRELU_ELEMENT

# `result` is y, or dx where dy is present; it may be exactly x or dy. alpha has any float kind.
# alpha and dalpha have the shape x.shape[1:] in PRELU_ELEMENT; otherwise any shape, read in C order.
cdef struct PreluProblem:
    View x
    View alpha
    View dy
    View result
    View dalpha
    PreluMode mode
    int channel_axis
    bint accumulate

cdef enum NormMode:
    NORM_TRAIN  # with the batch's statistics
    NORM_FROZEN  # with the running statistics, saving what the gradient needs
    NORM_INFER  # with the running statistics, saving nothing

# An image that is normalised, with its parameters. `mean` and `invstd` are the saved state: written going forward, read
# going backward, absent in NORM_INFER. Without a convolution before it, any vector may be absent.
cdef struct NormInput:
    Image x
    Vector scale
    Vector bias  # forward only, unless the activation is smooth
    Vector running_mean  # forward only
    Vector running_var
    Vector mean
    Vector invstd
    bint needs_dx  # backward only, from here on. The fused unit uses x's gradient without storing it.
    Image dx
    Vector dscale
    Vector dbias
    Vector dalpha  # of the first input only

# The order in which elements are visited, and in which the mask has them.
cdef enum Walk:
    AS_IN_MEMORY  # whichever of the other two is nearer to that of input[0].x
    BY_PLANES
    BY_PIXELS

# y = activation(norm(input[0]) + norm(input[1]) + z), with at most one of the last two.
#
# Bit i % 8 of mask[i / 8] belongs to the i-th element of the walk. The mask has ceil(elements / 8) bytes, and is NULL
# unless the activation has one and the state is saved. A group norm is in NORM_TRAIN, and starts a new byte of the
# mask for each image.
cdef struct NormProblem:
    int inputs  # 1, or 2 in a fused unit with a shortcut
    NormInput input[2]
    Image z  # the added input; forward only, unless the activation is smooth
    Image y  # y going forward, dy going backward
    Image dz  # the added input's gradient
    uint8_t* mask
    Walk walk
    NormMode mode
    bint per_image  # each image has statistics of its own, as in a group norm
    int64_t group_size  # the adjacent channels that share their statistics
    int32_t activation  # as in convgrad.h
    double slope  # of a leaky ReLU
    Vector alpha  # PReLU's slopes
    bint accumulate
    double momentum
    double eps

# A convolution of the fused unit.
cdef struct UnitConv:
    Geometry geometry
    Image x
    Image w
    Image dx  # backward only, as the rest is
    Image added_to_dx
    Image dw

# The fused unit: conv[i] makes norm.input[i].x. Those images are part of the saved state, and so absent in NORM_INFER.
# They are dense, with their channels either first or last in memory, and both in the same order.
cdef struct UnitProblem:
    UnitConv conv[2]  # the main path's, and any shortcut's, whose x is the call's z
    NormProblem norm
    int32_t algorithm  # a CONVGRAD_ALGORITHM_*


cdef inline bint has_mask(int32_t activation) noexcept nogil:
    # A ReLU of any kind: one bit for each element is enough for its derivative.
    return CONVGRAD_ACT_RELU <= activation <= CONVGRAD_ACT_LEAKY_RELU


cdef inline bint is_smooth(int32_t activation) noexcept nogil:
    # Its derivative takes more than a bit, so the gradient computes its input again. PReLU counts as
    # one, for the gradient of its slopes.
    return activation >= CONVGRAD_ACT_SILU
