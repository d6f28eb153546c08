"""Batch norm and its gradient.

Paddle's "saved variance" is INVSTD, as its own gradient and double gradient read it. So either pass may run on convgrad
and the other on Paddle.
"""

from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from convgrad.capi cimport (
    CONVGRAD_CHANNELS_LAST, CONVGRAD_FLOAT, CONVGRAD_UNIT_FROZEN, CONVGRAD_UNIT_INFER, CONVGRAD_UNIT_TRAIN,
    convgrad_default_norm, convgrad_default_normalize_options, convgrad_dense, convgrad_norm, convgrad_tensor,
    convgrad_unit_options,
)
from convgrad.paddle._call cimport (
    BIAS, DBIAS, DSCALE, DX, DY, EPSILON, INVSTD, IS_TEST, MEAN, MOMENTUM, NEW_MEAN, NEW_VAR, RESERVE, RUNNING_MEAN,
    RUNNING_VAR, SCALE, TRAINABLE_STATISTICS, USE_GLOBAL_STATS, X, Y, Name, allocate, argument, count_elements, decline,
    get_value, is_given, is_set, read, read_plain_layout, resize, set_value,
)

# After a linear layer, Paddle's own kernel is the faster for fewer elements than this, which stay in the cache. After a
# convolution the difference is small beside that layer's gain.
cdef enum:
    LEAST_MATRIX_ELEMENTS = 1 << 19

cdef struct BatchNorm:
    convgrad_norm norm
    convgrad_unit_options options
    int64_t channels


cdef const convgrad_tensor* read_vector(Call* call, Name name, int64_t channels) noexcept nogil:
    cdef const convgrad_tensor* vector = read(call, name)
    if vector and (vector.ndim != 1 or vector.shape[0] != channels):
        decline(call, "a parameter or a statistic does not have one axis, with an entry for each channel")
    return vector


cdef convgrad_tensor* allocate_vector(Call* call, Name name, int64_t channels) noexcept nogil:
    resize(call, name, 1, &channels)
    return allocate(call, name)


cdef convgrad_tensor new_zeros(Call* call, int bits, int64_t* channels) noexcept nogil:
    # The caller frees its data.
    cdef convgrad_tensor zeros = convgrad_dense(calloc(channels[0], bits // 8), CONVGRAD_FLOAT, bits, 1, channels)
    if not zeros.data:
        decline(call, "there is no memory for the statistics")
    return zeros


cdef void begin(Call* call, BatchNorm* layer) noexcept nogil:
    # Reads what both passes have.
    cdef const convgrad_tensor* x = read(call, X)
    layer.norm, layer.options, layer.channels = convgrad_default_norm(), convgrad_default_normalize_options(), 0
    layer.options.layout, layer.options.eps = read_plain_layout(call), argument(call, EPSILON).real
    if x.ndim < 2:
        decline(call, "the input has no channel axis")
        return
    if x.ndim == 2 and count_elements(x) < LEAST_MATRIX_ELEMENTS:
        decline(call, "it has no spatial axes, and is too small to gain")
    layer.channels = x.shape[x.ndim - 1 if layer.options.layout == CONVGRAD_CHANNELS_LAST else 1]
    layer.norm.x, layer.norm.scale = x, read_vector(call, SCALE, layer.channels)
    layer.norm.running_mean = read_vector(call, RUNNING_MEAN, layer.channels)
    layer.norm.running_var = read_vector(call, RUNNING_VAR, layer.channels)


cdef void train(Call* call, BatchNorm* layer, const convgrad_tensor* y, const convgrad_tensor* new_mean,
                const convgrad_tensor* new_var) noexcept nogil:
    # Paddle's running variance follows the batch's biased variance, and convgrad's the unbiased one. So convgrad
    # updates stand-ins with no momentum, which leaves the batch's statistics in them, and Paddle's are updated here.
    cdef const convgrad_tensor* old_mean = layer.norm.running_mean
    cdef const convgrad_tensor* old_var = layer.norm.running_var
    cdef convgrad_tensor mean = new_zeros(call, 64, &layer.channels), var = new_zeros(call, 64, &layer.channels)
    cdef double samples = count_elements(y) // layer.channels
    cdef double kept = argument(call, MOMENTUM).real
    cdef double biased_var
    cdef int64_t channel
    layer.norm.running_mean, layer.norm.running_var, layer.options.momentum = &mean, &var, 0
    if not call.status:
        call.status = call.api.normalize(&call.context, &layer.norm, NULL, y, NULL, &layer.options)
    if not call.status:
        for channel in range(layer.channels):
            biased_var = get_value(&var, channel) * (samples - 1) / samples
            set_value(new_mean, channel, kept * get_value(old_mean, channel) + (1 - kept) * get_value(&mean, channel))
            set_value(new_var, channel, kept * get_value(old_var, channel) + (1 - kept) * biased_var)
    free(mean.data)
    free(var.data)


cdef void infer(Call* call, BatchNorm* layer, const convgrad_tensor* y, const convgrad_tensor* new_mean,
                const convgrad_tensor* new_var) noexcept nogil:
    # The gradient reads the running statistics again, so the saved ones are just cleared.
    cdef int64_t channel
    call.status = call.api.normalize(&call.context, &layer.norm, NULL, y, NULL, &layer.options)
    if call.status:
        return
    for channel in range(layer.channels):
        set_value(new_mean, channel, get_value(layer.norm.running_mean, channel))
        set_value(new_var, channel, get_value(layer.norm.running_var, channel))
        set_value(layer.norm.mean, channel, 0)
        set_value(layer.norm.invstd, channel, 0)


cdef void run_batch_norm(Call* call) noexcept nogil:
    cdef BatchNorm layer
    cdef bint is_inference = is_set(call, IS_TEST) and not is_set(call, TRAINABLE_STATISTICS)
    cdef bint uses_running = is_inference or is_set(call, USE_GLOBAL_STATS)
    begin(call, &layer)
    layer.options.mode = CONVGRAD_UNIT_INFER if uses_running else CONVGRAD_UNIT_TRAIN
    layer.norm.bias = read_vector(call, BIAS, layer.channels)
    # The new statistics usually share their memory with the running ones.
    new_mean, new_var = allocate_vector(call, NEW_MEAN, layer.channels), allocate_vector(call, NEW_VAR, layer.channels)
    layer.norm.mean = allocate_vector(call, MEAN, layer.channels)
    layer.norm.invstd = allocate_vector(call, INVSTD, layer.channels)
    allocate_vector(call, RESERVE, 0)  # only cuDNN uses it
    y = allocate(call, Y)
    if not (new_mean and new_var and layer.norm.mean and layer.norm.invstd and y):
        decline(call, "an output is left out")
    if not call.status:
        (infer if uses_running else train)(call, &layer, y, new_mean, new_var)


cdef void differentiate_frozen(Call* call, BatchNorm* layer, const convgrad_tensor* dy) noexcept nogil:
    cdef convgrad_tensor invstd = new_zeros(call, dy.dtype.bits, &layer.channels)
    cdef int64_t channel
    if call.status:
        return
    for channel in range(layer.channels):
        set_value(&invstd, channel, 1 / sqrt(get_value(layer.norm.running_var, channel) + layer.options.eps))
    layer.norm.mean, layer.norm.invstd, layer.options.mode = layer.norm.running_mean, &invstd, CONVGRAD_UNIT_FROZEN
    call.status = call.api.normalize_grad(&call.context, &layer.norm, NULL, NULL, dy, NULL, &layer.options)
    free(invstd.data)


cdef void run_batch_norm_grad(Call* call) noexcept nogil:
    cdef BatchNorm layer
    # Unlike the forward pass, Paddle's gradient disregards `trainable_statistics`.
    cdef bint uses_running = is_set(call, IS_TEST) or is_set(call, USE_GLOBAL_STATS)
    begin(call, &layer)
    dy = read(call, DY)
    if not uses_running:
        layer.norm.mean = read_vector(call, MEAN, layer.channels)
        layer.norm.invstd = read_vector(call, INVSTD, layer.channels)
    elif not (layer.norm.running_mean and layer.norm.running_var):
        decline(call, "the running statistics are left out")
    if is_given(call, DSCALE) != is_given(call, DBIAS):
        decline(call, "only one of the scale and the bias is trained, and Paddle then gives neither a gradient")
    layer.norm.dx = allocate(call, DX)
    layer.norm.dscale, layer.norm.dbias = allocate(call, DSCALE), allocate(call, DBIAS)
    if call.status or not (layer.norm.dx or layer.norm.dscale):
        return
    if uses_running:
        differentiate_frozen(call, &layer, dy)
    else:
        call.status = call.api.normalize_grad(&call.context, &layer.norm, NULL, NULL, dy, NULL, &layer.options)
