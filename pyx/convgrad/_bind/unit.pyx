"""Binds resnet_unit and resnet_unit_grad. A branch is an object with the fields of convgrad_branch."""

from convgrad.capi cimport (
    CONVGRAD_ACT_RELU, CONVGRAD_DEVICE_CPU, convgrad_branch, convgrad_context, convgrad_default_branch,
    convgrad_status, convgrad_tensor, convgrad_unit_options,
)
from convgrad._bind.common cimport begin, finish, passed_for_gpu, read_unit_options, read_window, table
from convgrad._bind.gpu cimport geometry_of, image_of, launching, vector_of
from convgrad._core.describe cimport Described, describe
from convgrad._core.problem cimport UNIT_INFER, UNIT_TRAIN, Branch, UnitProblem
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._core.unit cimport check_unit
from convgrad._cpu.ops.unit cimport run_unit, run_unit_grad


cdef struct DescribedBranch:
    convgrad_branch branch
    Described slot[14]


cdef const convgrad_branch* describe_branch(object given, DescribedBranch* described) except? NULL:
    cdef convgrad_branch* branch = &described.branch
    cdef Described* slot = described.slot
    if given is None:
        return NULL
    branch[0] = convgrad_default_branch()
    read_window(given.window, &branch.window)
    branch.groups = given.groups
    branch.x = describe(given.x, &slot[0])
    branch.w = describe(given.w, &slot[1])
    branch.scale = describe(given.scale, &slot[2])
    branch.bias = describe(given.bias, &slot[3])
    branch.running_mean = describe(given.running_mean, &slot[4])
    branch.running_var = describe(given.running_var, &slot[5])
    branch.conv = describe(given.conv, &slot[6])
    branch.mean = describe(given.mean, &slot[7])
    branch.invstd = describe(given.invstd, &slot[8])
    branch.dx = describe(given.dx, &slot[9])
    branch.dw = describe(given.dw, &slot[10])
    branch.dscale = describe(given.dscale, &slot[11])
    branch.dbias = describe(given.dbias, &slot[12])
    branch.added = describe(given.added, &slot[13])
    return branch


cdef object branch_of(const Branch* checked, object given, object launches, object y):
    from convgrad._gpu import unit
    if checked.conv.present:
        state = image_of(&checked.conv, given.conv), vector_of(given.mean), vector_of(given.invstd)
    else:
        state = unit.scratch_state(launches, y)
    vectors = given.scale, given.bias, given.running_mean, given.running_var, given.dscale, given.dbias
    return unit.Branch(
        geometry_of(&checked.geometry), image_of(&checked.x, given.x), image_of(&checked.w, given.w), *state,
        image_of(&checked.dx, given.dx), image_of(&checked.dw, given.dw), *[vector_of(vector) for vector in vectors],
    )


cdef list arrays_of(tuple given, tuple names):
    return [getattr(branch, name) for branch in given if branch is not None for name in names]


cdef launch_forward(const UnitProblem* problem, tuple given, z, y, mask):
    from convgrad._gpu.unit import forward
    if problem.mode == UNIT_INFER and y.size == 0:
        return
    training, result = problem.mode == UNIT_TRAIN, image_of(&problem.y, y)
    running = arrays_of(given, ("running_mean", "running_var"))
    read = [z, *running, *arrays_of(given, ("x", "w", "scale", "bias"))]
    with launching(read, [y, *(running if training else ())]) as launches:
        branches = [branch_of(&problem.branch[at], given[at], launches, result) for at in range(problem.branches)]
        forward(
            launches, branches, image_of(&problem.z, z), result, vector_of(mask), training=training,
            relu=problem.activation == CONVGRAD_ACT_RELU, momentum=problem.momentum, eps=problem.eps,
        )


cdef launch_backward(const UnitProblem* problem, tuple given, dz, dy, mask):
    from convgrad._gpu.unit import backward
    read = [dy, *arrays_of(given, ("x", "w", "scale", "conv"))]
    with launching(read, [dz, *arrays_of(given, ("dx", "dw", "dscale", "dbias"))]) as launches:
        branches = [branch_of(&problem.branch[at], given[at], launches, None) for at in range(problem.branches)]
        backward(
            launches, branches, vector_of(mask), image_of(&problem.y, dy), image_of(&problem.dz, dz),
            training=problem.mode == UNIT_TRAIN, accumulate=problem.accumulate,
        )


def resnet_unit(main, shortcut, z, y, mask, options, bint backward=False, bint accumulate=False):
    """Going `backward`, z and y stand for their gradients."""
    cdef Verdict verdict
    cdef DescribedBranch branches[2]
    cdef Described slots[3]
    cdef UnitProblem problem
    cdef convgrad_unit_options settings = read_unit_options(options, accumulate)
    check_unit(
        begin(&verdict, main.conv if backward else main.x), backward, describe_branch(main, &branches[0]),
        describe_branch(shortcut, &branches[1]), describe(z, &slots[0]), describe(y, &slots[1]),
        describe(mask, &slots[2]), &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        if problem.activation > CONVGRAD_ACT_RELU:
            raise ValueError('act is one that only the CPU has; expected "relu" or None on the GPU')
        if backward:
            return launch_backward(&problem, (main, shortcut), z, y, mask)
        return launch_forward(&problem, (main, shortcut), z, y, mask)
    with nogil:
        verdict.status = run_unit_grad(&verdict.context, &problem) if backward else run_unit(&verdict.context, &problem)
    finish(&verdict)


cdef convgrad_status resnet_unit_from_c(
    convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut, const convgrad_tensor* z,
    const convgrad_tensor* y, const convgrad_tensor* mask, const convgrad_unit_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef UnitProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    check_unit(&verdict, False, main, shortcut, z, y, mask, options, &problem)
    return close_verdict(&verdict, verdict.status or run_unit(&verdict.context, &problem))


cdef convgrad_status resnet_unit_grad_from_c(
    convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* mask, const convgrad_tensor* dy, const convgrad_tensor* dz,
    const convgrad_unit_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef UnitProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    check_unit(&verdict, True, main, shortcut, dz, dy, mask, options, &problem)
    return close_verdict(&verdict, verdict.status or run_unit_grad(&verdict.context, &problem))


table.resnet_unit, table.resnet_unit_grad = resnet_unit_from_c, resnet_unit_grad_from_c
