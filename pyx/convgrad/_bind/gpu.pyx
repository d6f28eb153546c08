"""The GPU's twins of `_bind`'s operations: the same arguments and the same checks, and then the launchers."""

from libc.stdint cimport int64_t, uintptr_t

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CUDA, CONVGRAD_MAX_RANK, convgrad_columns_options, convgrad_conv_options, convgrad_prelu_options,
    convgrad_slice_options, convgrad_tensor, convgrad_unit_options,
)
from convgrad._arguments cimport (
    DescribedBranch, Job, begin, columns_options, conv_options, describe_all, describe_branch, finish, prelu_options,
    read_ints, slice_options, unit_options,
)
from convgrad._core.columns cimport check_col2vol, check_vol2col
from convgrad._core.conv cimport check_conv, check_conv_grad, check_conv_transpose
from convgrad._core.prelu cimport check_prelu_grad, check_prelu
from convgrad._core.problem cimport (
    PRELU_ALL, PRELU_CHANNEL, UNIT_INFER, UNIT_TRAIN, Branch, ColumnsProblem, ConvGradProblem, ConvProblem, Geometry,
    Image, PreluProblem, SliceProblem, UnitProblem, View,
)
from convgrad._core.slices cimport check_slice_grad
from convgrad._core.unit cimport check_unit, check_unit_grad
from convgrad._describe cimport Described

from convgrad._gpu import bias as bias_launcher, columns, conv as passes, geometry, prelu as prelu_launcher
from convgrad._gpu import slices, unit, views
from convgrad._gpu.array import launching


cdef object view_from(const char* data, object dtype, int rank, const int64_t* shape, const int64_t* step):
    cdef int64_t itemsize = dtype.itemsize
    lengths = tuple([shape[axis] for axis in range(rank)])
    return views.View(<uintptr_t>data, dtype, lengths, tuple([step[axis] // itemsize for axis in range(rank)]))


cdef object image_of(const Image* image, object array):
    return view_from(image.data, array.dtype, 5, image.shape, image.step) if image.present else None


cdef object view_of(const View* view, object array):
    return view_from(view.data, array.dtype, view.rank, view.shape, view.step) if view.present else None


cdef object vector_of(object array):
    return None if array is None else array._view()


cdef object geometry_of(const Geometry* checked):
    axes = []
    for axis in range(3):
        axes.append(geometry.WindowAxis(**<dict>checked.axis[axis]))
    return geometry.Geometry(checked.groups, tuple(axes))


def conv(x, w, bias, y, tuple options):
    cdef Job job
    cdef Described slots[4]
    cdef const convgrad_tensor* tensors[4]
    cdef convgrad_conv_options settings = conv_options(options)
    cdef ConvProblem problem
    describe_all((x, w, bias, y), slots, tensors)
    finish(&job, check_conv(
        begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], tensors[1], tensors[2], tensors[3], &settings, &problem
    ))
    with launching((x, w, bias), (y,)) as launches:
        passes.image_pass(
            launches, image_of(&problem.x, x), image_of(&problem.w, w), image_of(&problem.y, y),
            geometry_of(&problem.geometry), bias=vector_of(bias), accumulate=problem.accumulate,
        )


def conv_transpose(y, w, tuple size, bias, x, tuple options):
    cdef Job job
    cdef Described slots[4]
    cdef const convgrad_tensor* tensors[4]
    cdef int64_t room[3]
    cdef const int64_t* lengths = read_ints(size, room, 3)
    cdef convgrad_conv_options settings = conv_options(options)
    cdef ConvProblem problem
    describe_all((y, w, bias, x), slots, tensors)
    finish(&job, check_conv_transpose(
        begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], tensors[1], lengths, tensors[2], tensors[3], &settings, &problem
    ))
    with launching((y, w, bias), (x,)) as launches:
        passes.image_pass(
            launches, image_of(&problem.y, y), image_of(&problem.w, w), image_of(&problem.x, x),
            geometry_of(&problem.geometry), backward=True, bias=vector_of(bias), accumulate=problem.accumulate,
        )


def conv_grad(x, w, dy, dx, dw, dbias, tuple options):
    cdef Job job
    cdef Described slots[6]
    cdef const convgrad_tensor* tensors[6]
    cdef convgrad_conv_options settings = conv_options(options)
    cdef ConvGradProblem problem
    describe_all((x, w, dy, dx, dw, dbias), slots, tensors)
    finish(&job, check_conv_grad(
        begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], tensors[5],
        &settings, &problem,
    ))
    shape, upstream = geometry_of(&problem.geometry), image_of(&problem.dy, dy)
    with launching((x, w, dy), (dx, dw, dbias)) as launches:
        passes.gradients(
            launches, image_of(&problem.x, x), image_of(&problem.w, w), upstream, image_of(&problem.dx, dx),
            image_of(&problem.dw, dw), shape, problem.accumulate,
        )
        if dbias is not None:
            bias_launcher.bias_grad(launches, upstream, vector_of(dbias), problem.accumulate)


cdef object col_of(const ColumnsProblem* problem, object col):
    cdef int64_t shape[8]
    cdef int axis
    shape[0], shape[1] = problem.vol.shape[0], problem.vol.shape[1]
    for axis in range(3):
        shape[2 + axis], shape[5 + axis] = problem.geometry.axis[axis].kernel, problem.geometry.axis[axis].output
    return view_from(problem.col, col.dtype, 8, shape, problem.col_step)


def vol2col(vol, tuple kernel, col, tuple options):
    cdef Job job
    cdef Described slots[2]
    cdef const convgrad_tensor* tensors[2]
    cdef int64_t room[3]
    cdef const int64_t* lengths = read_ints(kernel, room, 3)
    cdef convgrad_columns_options settings = columns_options(options)
    cdef ColumnsProblem problem
    describe_all((vol, col), slots, tensors)
    finish(&job, check_vol2col(begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], lengths, tensors[1], &settings, &problem))
    with launching((vol,), (col,)) as launches:
        columns.vol2col(launches, image_of(&problem.vol, vol), col_of(&problem, col), geometry_of(&problem.geometry))


def col2vol(col, tuple size, vol, tuple options):
    cdef Job job
    cdef Described slots[2]
    cdef const convgrad_tensor* tensors[2]
    cdef int64_t room[3]
    cdef const int64_t* lengths = read_ints(size, room, 3)
    cdef convgrad_columns_options settings = columns_options(options)
    cdef ColumnsProblem problem
    describe_all((col, vol), slots, tensors)
    finish(&job, check_col2vol(begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], lengths, tensors[1], &settings, &problem))
    with launching((col,), (vol,)) as launches:
        columns.col2vol(
            launches, col_of(&problem, col), image_of(&problem.vol, vol), geometry_of(&problem.geometry),
            problem.accumulate,
        )


def slice_grad(dy, dx, tuple start, tuple step, bint accumulate):
    cdef Job job
    cdef Described slots[2]
    cdef const convgrad_tensor* tensors[2]
    cdef int64_t room[2 * CONVGRAD_MAX_RANK]
    cdef convgrad_slice_options settings = slice_options(start, step, accumulate, room)
    cdef SliceProblem problem
    describe_all((dy, dx), slots, tensors)
    finish(&job, check_slice_grad(begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], tensors[1], &settings, &problem))
    starts = [problem.start[axis] for axis in range(problem.dx.rank)]
    strides = [problem.stride[axis] for axis in range(problem.dx.rank)]
    with launching((dy,), (dx,)) as launches:
        slices.slice_grad(launches, view_of(&problem.dy, dy), view_of(&problem.dx, dx), starts, strides, accumulate)


cdef launch_prelu(const PreluProblem* problem, x, alpha, dy, result, dalpha):
    if x.size == 0 and dalpha is None:
        return
    if problem.mode == PRELU_ALL:
        slot_steps = (0,) * problem.x.rank
    elif problem.mode == PRELU_CHANNEL:
        slot_steps = tuple([int(axis == problem.channel_axis) for axis in range(problem.x.rank)])
    else:
        slot_steps = (0, *views.dense_steps(x.shape[1:]))
    with launching((x, alpha, dy), (result, dalpha)) as launches:
        prelu_launcher.prelu(
            launches, view_of(&problem.x, x), view_of(&problem.alpha, alpha), view_of(&problem.dy, dy),
            view_of(&problem.result, result), view_of(&problem.dalpha, dalpha), slot_steps, problem.accumulate,
        )


def prelu(x, alpha, y, tuple options):
    cdef Job job
    cdef Described slots[3]
    cdef const convgrad_tensor* tensors[3]
    cdef convgrad_prelu_options settings = prelu_options(options)
    cdef PreluProblem problem
    describe_all((x, alpha, y), slots, tensors)
    finish(&job, check_prelu(
        begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], tensors[1], tensors[2], &settings, &problem
    ))
    launch_prelu(&problem, x, alpha, None, y, None)


def prelu_grad(x, alpha, dy, dx, dalpha, tuple options):
    cdef Job job
    cdef Described slots[5]
    cdef const convgrad_tensor* tensors[5]
    cdef convgrad_prelu_options settings = prelu_options(options)
    cdef PreluProblem problem
    describe_all((x, alpha, dy, dx, dalpha), slots, tensors)
    finish(&job, check_prelu_grad(
        begin(&job), CONVGRAD_DEVICE_CUDA, tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], &settings,
        &problem,
    ))
    launch_prelu(&problem, x, alpha, dy, dx, dalpha)


cdef object branch_of(const Branch* checked, object given, object launches, object y):
    x = image_of(&checked.x, given.x)
    if checked.conv.present:
        state = image_of(&checked.conv, given.conv), vector_of(given.mean), vector_of(given.invstd)
    else:
        state = unit.scratch_state(launches, y)
    vectors = given.scale, given.bias, given.running_mean, given.running_var, given.dscale, given.dbias
    return unit.Branch(
        geometry_of(&checked.geometry), x, image_of(&checked.w, given.w), *state, image_of(&checked.dx, given.dx),
        image_of(&checked.dw, given.dw), *[vector_of(vector) for vector in vectors],
    )


cdef list arrays_of(main, shortcut, tuple names):
    return [getattr(branch, name) for branch in (main, shortcut) if branch is not None for name in names]


def resnet_unit(main, shortcut, z, y, mask, tuple options):
    cdef Job job
    cdef Described slots[3]
    cdef const convgrad_tensor* tensors[3]
    cdef DescribedBranch described[2]
    cdef convgrad_unit_options settings = unit_options(options, False)
    cdef UnitProblem problem
    describe_all((z, y, mask), slots, tensors)
    finish(&job, check_unit(
        begin(&job), CONVGRAD_DEVICE_CUDA, describe_branch(main, &described[0]),
        describe_branch(shortcut, &described[1]), tensors[0], tensors[1], tensors[2], &settings, &problem,
    ))
    if problem.mode == UNIT_INFER and y.size == 0:
        return
    training, result = problem.mode == UNIT_TRAIN, image_of(&problem.y, y)
    running = arrays_of(main, shortcut, ("running_mean", "running_var"))
    read = [z, *running, *arrays_of(main, shortcut, ("x", "w", "scale", "bias"))]
    with launching(read, [y, *(running if training else ())]) as launches:
        branches = [branch_of(&problem.branch[0], main, launches, result)]
        if shortcut is not None:
            branches.append(branch_of(&problem.branch[1], shortcut, launches, result))
        unit.forward(
            launches, branches, image_of(&problem.z, z), result, vector_of(mask), training=training, relu=problem.relu,
            momentum=problem.momentum, eps=problem.eps,
        )


def resnet_unit_grad(main, shortcut, mask, dy, dz, tuple options, bint accumulate):
    cdef Job job
    cdef Described slots[3]
    cdef const convgrad_tensor* tensors[3]
    cdef DescribedBranch described[2]
    cdef convgrad_unit_options settings = unit_options(options, accumulate)
    cdef UnitProblem problem
    describe_all((mask, dy, dz), slots, tensors)
    finish(&job, check_unit_grad(
        begin(&job), CONVGRAD_DEVICE_CUDA, describe_branch(main, &described[0]),
        describe_branch(shortcut, &described[1]), tensors[0], tensors[1], tensors[2], &settings, &problem,
    ))
    read = [dy, *arrays_of(main, shortcut, ("x", "w", "scale", "conv"))]
    with launching(read, [dz, *arrays_of(main, shortcut, ("dx", "dw", "dscale", "dbias"))]) as launches:
        branches = [branch_of(&problem.branch[0], main, launches, None)]
        if shortcut is not None:
            branches.append(branch_of(&problem.branch[1], shortcut, launches, None))
        unit.backward(
            launches, branches, vector_of(mask), image_of(&problem.y, dy), image_of(&problem.dz, dz),
            training=problem.mode == UNIT_TRAIN, accumulate=accumulate,
        )


def unpack_mask(mask, flags):
    with launching((mask,), (flags,)) as launches:
        unit.unpack_mask(launches, mask._view(), flags._view())
