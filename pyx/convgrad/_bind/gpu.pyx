"""The parts of a checked problem, as the GPU's launchers take them. Nothing of `_gpu` is imported before its use."""

from libc.stdint cimport uintptr_t

from convgrad._core.problem cimport BY_PIXELS, BY_PLANES, UNIT_TRAIN, Branch


cdef object Call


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
    global Call
    if Call is None:
        from convgrad._gpu.runtime.calls import Call
    return Call(options, read, written)


cdef object branch_of(const Branch* checked, object given):
    from convgrad._gpu import unit
    vectors = {name: vector_of(getattr(given, name)) for name in unit.VECTORS}
    if given.w is None:  # `normalize`
        return unit.Branch(image_of(&checked.conv, given.x), image_of(&checked.dx, given.dx), None, **vectors)
    convolution = unit.Convolution(
        geometry_of(&checked.geometry), image_of(&checked.x, given.x), image_of(&checked.w, given.w),
        image_of(&checked.dw, given.dw),
    )
    return unit.Branch(image_of(&checked.conv, given.conv), image_of(&checked.dx, given.dx), convolution, **vectors)


cdef plan_unit(launches, const UnitProblem* problem, tuple given, z, y, dz, mask, bint backward):
    from convgrad._gpu import unit
    planned = unit.Unit(
        launches, [branch_of(&problem.branch[at], given[at]) for at in range(problem.branches)],
        y=image_of(&problem.y, y), z=image_of(&problem.z, z), mask=vector_of(mask),
        by_pixels={BY_PIXELS: True, BY_PLANES: False}.get(problem.walk), training=problem.mode == UNIT_TRAIN,
        per_image=problem.per_image, members=problem.group_size, activation=problem.activation, slope=problem.slope,
    )
    if backward:
        planned.backward(image_of(&problem.dz, dz), problem.accumulate)
    else:
        planned.forward(problem.momentum, problem.eps)


cdef run_unit_on_gpu(const UnitProblem* problem, options, tuple given, z, y, dz, mask, bint backward):
    cdef list read = [z], written = [dz]
    cdef list state = read if backward else written
    state += y, mask
    for branch in given[:problem.branches]:
        read += branch.x, branch.w, branch.scale, branch.bias
        state += branch.conv, branch.mean, branch.invstd
        written += branch.dx, branch.dw, branch.dscale, branch.dbias
        (written if problem.mode == UNIT_TRAIN else read).extend((branch.running_mean, branch.running_var))
    call = gpu_call((options, backward, problem.accumulate), read, written)
    if call.launches:
        plan_unit(call.launches, problem, given, z, y, dz, mask, backward)
    call.run()
