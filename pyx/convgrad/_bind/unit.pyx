"""Binds resnet_unit and resnet_unit_grad. A branch is an object with the fields of convgrad_branch."""

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, convgrad_branch, convgrad_context, convgrad_default_branch, convgrad_status, convgrad_tensor,
    convgrad_unit_options,
)
from convgrad._bind.common cimport begin, finish, passed_for_gpu, read_unit_options, read_window, table
from convgrad._bind.gpu cimport run_norm_on_gpu
from convgrad._core.describe cimport Described, describe
from convgrad._core.problem cimport UnitProblem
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
        key = options, main.window, main.groups, shortcut and (shortcut.window, shortcut.groups)
        added, dz = (main.added, z) if backward else (z, None)
        return run_norm_on_gpu(&problem.norm, problem.conv, key, (main, shortcut), added, y, dz, mask, backward)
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
