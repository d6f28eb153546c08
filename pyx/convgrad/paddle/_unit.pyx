"""The fused ResNet unit and its gradient, which Paddle lacks on the CPU. `convgrad.phi.resnet_unit` describes them."""

from libc.stdint cimport int64_t
from libc.string cimport memmove

from convgrad._paddle_conventions cimport (
    NEITHER, OUT_IN_TAPS, OUT_TAPS_IN, UNKNOWN, FilterOrder, is_unit_frozen, unit_activation, unit_filter_order,
)
from convgrad.capi cimport (
    CONVGRAD_CHANNELS_LAST, CONVGRAD_UINT, CONVGRAD_UNIT_FROZEN, CONVGRAD_UNIT_TRAIN, convgrad_branch,
    convgrad_conv_options, convgrad_default_branch, convgrad_default_conv_options, convgrad_default_unit_options,
    convgrad_dense, convgrad_shape, convgrad_tensor, convgrad_unit_options,
)
from convgrad.paddle._call cimport (
    ACT_TYPE, BIAS, BIAS_Z, CONV, CONV_Z, DBIAS, DBIAS_Z, DILATION, DSCALE, DSCALE_Z, DW, DW_Z, DX, DY, DZ, EPSILON,
    FUSE_ADD, GROUPS, HAS_SHORTCUT, INVSTD, INVSTD_Z, IS_TEST, MASK, MEAN, MEAN_Z, MOMENTUM, NEW_MEAN, NEW_MEAN_Z,
    NEW_VAR, NEW_VAR_Z, PADDING, RUNNING_MEAN, RUNNING_MEAN_Z, RUNNING_VAR, RUNNING_VAR_Z, SCALE, SCALE_Z, STRIDE,
    STRIDE_Z, USE_ADDTO, USE_GLOBAL_STATS, W, W_Z, X, Y, Z, Name, allocate, allocate_as, argument, count_elements,
    decline, is_given, is_set, read_any, read_layout, resize,
)
from convgrad.paddle._capi cimport PD_FLOAT32, PD_FLOAT64, PD_INT32

cdef enum:
    RANK = 4  # of the images and the filters

cdef struct Branch:
    bint is_shortcut
    convgrad_branch operands
    FilterOrder filter_order
    int64_t filter_strides[RANK]  # in elements, of the filter and of its gradient

cdef struct Unit:
    convgrad_unit_options options
    int branch_count
    Branch branches[2]  # the main one, and the shortcut if there is one
    bint adds_z


cdef inline Name own(const Branch* branch, Name of_main, Name of_shortcut) noexcept nogil:
    return of_shortcut if branch.is_shortcut else of_main


# ---- Views of Paddle's tensors

cdef convgrad_tensor* as_vector(convgrad_tensor* tensor) noexcept nogil:
    # Paddle gives a value per channel a shape that broadcasts, such as [1, 1, 1, C].
    if tensor:
        tensor.shape[0] = count_elements(tensor)
        tensor.ndim = 1
    return tensor


cdef convgrad_tensor* as_filter(convgrad_tensor* w, Branch* branch) noexcept nogil:
    # In convgrad's order of axes.
    if not w or w.ndim != RANK or branch.filter_order != OUT_TAPS_IN:
        return w
    cdef int64_t height = w.shape[1], width = w.shape[2], channels = w.shape[3]
    w.shape[1], w.shape[2], w.shape[3] = channels, height, width
    branch.filter_strides = [height * width * channels, 1, width * channels, channels]
    w.strides = branch.filter_strides
    return w


cdef convgrad_tensor* as_mask(convgrad_tensor* words, const convgrad_tensor* y) noexcept nogil:
    # Paddle declares the mask as int32, and convgrad takes just the bytes that it needs.
    if words and y:
        words.shape[0] = min((count_elements(y) + 7) // 8, count_elements(words) * (words.dtype.bits // 8))
        words[0] = convgrad_dense(words.data, CONVGRAD_UINT, 8, 1, words.shape)
    return words


cdef int dtype_of(const convgrad_tensor* tensor) noexcept nogil:
    return PD_FLOAT64 if tensor.dtype.bits == 64 else PD_FLOAT32


# ---- What both passes read

cdef void read_branch(Call* call, int layout, Branch* branch) noexcept nogil:
    cdef convgrad_branch* operands = &branch.operands
    cdef convgrad_tensor* w = read_any(call, own(branch, W, W_Z))
    cdef int axis
    branch.operands, branch.filter_order = convgrad_default_branch(), OUT_IN_TAPS
    operands.x, operands.groups = read_any(call, own(branch, X, Z)), argument(call, GROUPS).integer
    operands.scale = as_vector(read_any(call, own(branch, SCALE, SCALE_Z)))
    operands.bias = as_vector(read_any(call, own(branch, BIAS, BIAS_Z)))
    for axis in range(RANK - 2):
        operands.window.stride[axis] = argument(call, own(branch, STRIDE, STRIDE_Z)).integer
        operands.window.dilation[axis] = argument(call, DILATION).integer
        operands.window.before[axis] = operands.window.after[axis] = argument(call, PADDING).integer
    if not (operands.x and w and operands.scale):
        decline(call, "has_shortcut is set; expected z, filter_z and the shortcut's batch norm")
    elif operands.x.ndim != RANK or w.ndim != RANK:
        decline(call, "an image or a filter does not have 4 axes")
    elif layout == CONVGRAD_CHANNELS_LAST:
        branch.filter_order = unit_filter_order(w.shape[1], w.shape[3], w.shape[2] == w.shape[3] == 1, operands.groups,
                                                operands.x.shape[3])
    if branch.filter_order == NEITHER:
        decline(call, 'a filter does not fit its input; expected [C_out, kh, kw, C] or [C_out, C, 1, 1] under "NHWC", '
                      "where C times the groups is the input's channels")
    operands.w = as_filter(w, branch)


cdef void read_unit(Call* call, Unit* unit) noexcept nogil:
    cdef convgrad_unit_options* options = &unit.options
    cdef bint is_frozen = is_unit_frozen(is_set(call, IS_TEST), is_set(call, USE_GLOBAL_STATS))
    cdef int index
    unit.options = convgrad_default_unit_options()
    options.layout, options.algorithm = read_layout(call), call.algorithm
    options.momentum, options.eps = argument(call, MOMENTUM).real, argument(call, EPSILON).real
    options.mode = CONVGRAD_UNIT_FROZEN if is_frozen else CONVGRAD_UNIT_TRAIN
    options.activation = unit_activation(argument(call, ACT_TYPE).text)
    if options.activation == UNKNOWN:
        decline(call, 'the activation is neither "relu" nor ""')
    unit.branch_count = 2 if is_set(call, HAS_SHORTCUT) else 1
    unit.adds_z = is_set(call, FUSE_ADD) and not is_set(call, HAS_SHORTCUT)
    if unit.adds_z and not is_given(call, Z):
        decline(call, "fuse_add is set; expected z")
    for index in range(unit.branch_count):
        unit.branches[index].is_shortcut = index == 1
        read_branch(call, options.layout, &unit.branches[index])


cdef const convgrad_branch* shortcut_of(const Unit* unit) noexcept nogil:
    return &unit.branches[1].operands if unit.branch_count == 2 else NULL


# ---- Forward

cdef convgrad_shape output_shape(Call* call, const Unit* unit) noexcept nogil:
    # The shape that Paddle infers assumes a square filter and no dilation.
    cdef const convgrad_branch* main = &unit.branches[0].operands
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    cdef convgrad_shape shape
    shape.ndim = 0
    options.window, options.groups, options.layout = main.window, main.groups, unit.options.layout
    if not call.status:
        call.status = call.api.conv_shape(&call.context, main.x, main.w, &options, &shape)
    return shape


cdef convgrad_tensor* allocate_shaped(Call* call, Name name, const convgrad_shape* shape) noexcept nogil:
    resize(call, name, shape.ndim, shape.shape)
    return allocate(call, name)


# The operator updates its running statistics in place, and also has outputs for them. Only Paddle's old graphs give
# both the same memory.
cdef convgrad_tensor* read_running(Call* call, Name name, Name output_name) noexcept nogil:
    cdef convgrad_tensor* running = read_any(call, name)
    if running:
        resize(call, output_name, running.ndim, running.shape)
        allocate_as(call, output_name, dtype_of(running))
    return as_vector(running)


cdef void return_running(Call* call, const convgrad_tensor* running, Name output_name) noexcept nogil:
    if is_given(call, output_name):
        memmove(argument(call, output_name).described.data, running.data, running.shape[0] * (running.dtype.bits // 8))


cdef void run_unit(Call* call) noexcept nogil:
    cdef Unit unit
    cdef Branch* branch
    cdef int index
    read_unit(call, &unit)
    cdef convgrad_shape shape = output_shape(call, &unit)
    for index in range(unit.branch_count):
        branch = &unit.branches[index]
        branch.operands.running_mean = read_running(call, own(branch, RUNNING_MEAN, RUNNING_MEAN_Z),
                                                    own(branch, NEW_MEAN, NEW_MEAN_Z))
        branch.operands.running_var = read_running(call, own(branch, RUNNING_VAR, RUNNING_VAR_Z),
                                                   own(branch, NEW_VAR, NEW_VAR_Z))
        branch.operands.mean = as_vector(allocate(call, own(branch, MEAN, MEAN_Z)))
        branch.operands.invstd = as_vector(allocate(call, own(branch, INVSTD, INVSTD_Z)))
        branch.operands.conv = allocate_shaped(call, own(branch, CONV, CONV_Z), &shape)
    z = read_any(call, Z) if unit.adds_z else NULL
    y = allocate_shaped(call, Y, &shape)
    cdef int64_t mask_words = (count_elements(y) + 31) // 32 if y else 0
    resize(call, MASK, 1, &mask_words)
    mask = as_mask(allocate_as(call, MASK, PD_INT32), y)
    if not call.status:
        call.status = call.api.resnet_unit(&call.context, &unit.branches[0].operands, shortcut_of(&unit), z, y, mask,
                                           &unit.options)
    if call.status:
        return
    for index in range(unit.branch_count):
        branch = &unit.branches[index]
        return_running(call, branch.operands.running_mean, own(branch, NEW_MEAN, NEW_MEAN_Z))
        return_running(call, branch.operands.running_var, own(branch, NEW_VAR, NEW_VAR_Z))


# ---- Backward

cdef void run_unit_grad(Call* call) noexcept nogil:
    cdef Unit unit
    cdef Branch* branch
    cdef int index
    read_unit(call, &unit)
    if is_set(call, USE_ADDTO):
        decline(call, "use_addto is set; expected gradients that are written, and not added")
    for index in range(unit.branch_count):
        branch = &unit.branches[index]
        if branch.operands.scale and dtype_of(branch.operands.scale) != call.dtype:
            decline(call, "a scale has another type than the images; expected theirs, which its gradient will have")
        branch.operands.conv = read_any(call, own(branch, CONV, CONV_Z))
        branch.operands.mean = as_vector(read_any(call, own(branch, MEAN, MEAN_Z)))
        branch.operands.invstd = as_vector(read_any(call, own(branch, INVSTD, INVSTD_Z)))
        branch.operands.dscale = as_vector(allocate(call, own(branch, DSCALE, DSCALE_Z)))
        branch.operands.dbias = as_vector(allocate(call, own(branch, DBIAS, DBIAS_Z)))
        branch.operands.dw = as_filter(allocate(call, own(branch, DW, DW_Z)), branch)
        branch.operands.dx = allocate(call, own(branch, DX, DZ))
    dy = read_any(call, DY)
    mask = as_mask(read_any(call, MASK), dy)
    dz = allocate(call, DZ) if unit.adds_z else NULL
    if not call.status:
        call.status = call.api.resnet_unit_grad(&call.context, &unit.branches[0].operands, shortcut_of(&unit), mask, dy,
                                                dz, &unit.options)
