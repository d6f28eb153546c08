"""The parts of a checked problem, as the GPU's launchers take them. Nothing of `_gpu` is imported before its use."""

from libc.stdint cimport uintptr_t

from convgrad._core.problem cimport BY_PIXELS, BY_PLANES, NORM_TRAIN, NormInput


cdef object PlanExecution


cdef object view_from(const char* data, object array, int rank, const int64_t* shape, const int64_t* step):
    cdef int64_t itemsize = array.dtype.itemsize
    lengths = tuple([shape[axis] for axis in range(rank)])
    steps = tuple([step[axis] // itemsize for axis in range(rank)])
    return array._view()._replace(address=<uintptr_t>data, shape=lengths, steps=steps)


cdef object image_of(const Image* image, object array):
    return view_from(image.data, array, 5, image.shape, image.step) if image.present else None


cdef object view_of(const View* view, object array):
    return view_from(view.data, array, view.rank, view.shape, view.step) if view.present else None


cdef object vector_of(object array):
    return None if array is None else array._view()


cdef object geometry_of(const Geometry* checked):
    from convgrad._gpu.runtime import geometry
    axes = [geometry.WindowAxis(**<dict>checked.axis[axis]) for axis in range(3)]
    before = tuple([checked.border.before[axis] for axis in range(3)])
    border = geometry.Border(checked.border.mode, before) if checked.border.mode else None
    return geometry.Geometry(checked.groups, tuple(axes), border)


cdef object gpu_call(object options, object read, object written):
    global PlanExecution
    if PlanExecution is None:
        from convgrad._gpu.runtime.calls import PlanExecution
    return PlanExecution(options, read, written)


cdef object branch_of(const NormInput* checked, const UnitConv* conv, object given):
    from convgrad._gpu import unit
    vectors = {name: vector_of(getattr(given, name)) for name in unit.VECTORS}
    if conv == NULL:
        return unit.Branch(image_of(&checked.x, given.x), image_of(&checked.dx, given.dx), None, **vectors)
    x, w, dw = image_of(&conv.x, given.x), image_of(&conv.w, given.w), image_of(&conv.dw, given.dw)
    convolution = unit.Convolution(geometry_of(&conv.geometry), x, w, dw)
    return unit.Branch(image_of(&checked.x, given.conv), image_of(&conv.dx, given.dx), convolution, **vectors)


cdef plan_norm(launches, const NormProblem* problem, const UnitConv* convs, tuple given, z, y, dz, mask, bint backward):
    from convgrad._gpu import unit
    branches = [branch_of(&problem.input[at], &convs[at] if convs else NULL, given[at]) for at in range(problem.inputs)]
    planned = unit.Unit(
        launches, branches, y=image_of(&problem.y, y), z=image_of(&problem.z, z), mask=vector_of(mask),
        by_pixels={BY_PIXELS: True, BY_PLANES: False}.get(problem.walk), training=problem.mode == NORM_TRAIN,
        per_image=problem.per_image, group_size=problem.group_size, activation=problem.activation, slope=problem.slope,
    )
    if backward:
        planned.backward(image_of(&problem.dz, dz), problem.accumulate)
    else:
        planned.forward(problem.momentum, problem.eps)


cdef run_norm_on_gpu(const NormProblem* problem, const UnitConv* convs, options, tuple given, z, y, dz, mask,
                     bint backward):
    # `convs` are those of a fused unit, or NULL.
    cdef list read = [z], written = [dz]
    cdef list state = read if backward else written
    state += y, mask
    for branch in given[:problem.inputs]:
        read += branch.x, branch.w, branch.scale, branch.bias
        state += branch.conv, branch.mean, branch.invstd
        written += branch.dx, branch.dw, branch.dscale, branch.dbias
        (written if problem.mode == NORM_TRAIN else read).extend((branch.running_mean, branch.running_var))
    call = gpu_call((options, backward, problem.accumulate), read, written)
    if call.launches:
        plan_norm(call.launches, problem, convs, given, z, y, dz, mask, backward)
    call.run()
