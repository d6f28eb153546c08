"""Binds normalize and normalize_grad."""

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, convgrad_context, convgrad_default_norm, convgrad_norm, convgrad_status, convgrad_tensor,
    convgrad_unit_options,
)
from convgrad._bind.common cimport begin, finish, passed_for_gpu, read_unit_options, table
from convgrad._bind.gpu cimport run_norm_on_gpu
from convgrad._core.describe cimport Described, describe
from convgrad._core.normalize cimport check_normalize
from convgrad._core.problem cimport BY_PIXELS, BY_PLANES, NormProblem
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._cpu.ops.normalize cimport run_norm


def normalize(given, z, y, dz, mask, options, bint by_pixels, bint backward=False, bint accumulate=False):
    """`given` has the fields of convgrad_norm. Going `backward`, y stands for its gradient."""
    cdef Verdict verdict
    cdef Described slots[14]
    cdef NormProblem problem
    cdef convgrad_unit_options settings = read_unit_options(options, accumulate)
    cdef convgrad_norm norm = convgrad_default_norm()
    norm.groups, norm.x = given.groups, describe(given.x, &slots[0])
    norm.scale, norm.bias = describe(given.scale, &slots[1]), describe(given.bias, &slots[2])
    norm.running_mean = describe(given.running_mean, &slots[3])
    norm.running_var = describe(given.running_var, &slots[4])
    norm.mean, norm.invstd = describe(given.mean, &slots[5]), describe(given.invstd, &slots[6])
    norm.dx = describe(given.dx, &slots[7])
    norm.dscale, norm.dbias = describe(given.dscale, &slots[8]), describe(given.dbias, &slots[9])
    check_normalize(
        begin(&verdict, given.x), backward, &norm, describe(z, &slots[10]), describe(y, &slots[11]),
        describe(dz, &slots[12]), describe(mask, &slots[13]), &settings, &problem,
    )
    problem.walk = BY_PIXELS if by_pixels else BY_PLANES  # a copy of the saved state may have other strides
    if passed_for_gpu(&verdict):
        return run_norm_on_gpu(&problem, NULL, (options, given.groups, by_pixels), (given,), z, y, dz, mask, backward)
    with nogil:
        verdict.status = run_norm(&verdict.context, &problem, backward)
    finish(&verdict)


cdef convgrad_status normalize_from_c(
    convgrad_context* context, const convgrad_norm* norm, const convgrad_tensor* z, const convgrad_tensor* y,
    const convgrad_tensor* mask, const convgrad_unit_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef NormProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    check_normalize(&verdict, False, norm, z, y, NULL, mask, options, &problem)
    return close_verdict(&verdict, verdict.status or run_norm(&verdict.context, &problem, False))


cdef convgrad_status normalize_grad_from_c(
    convgrad_context* context, const convgrad_norm* norm, const convgrad_tensor* z, const convgrad_tensor* mask,
    const convgrad_tensor* dy, const convgrad_tensor* dz, const convgrad_unit_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef NormProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    check_normalize(&verdict, True, norm, z, dy, dz, mask, options, &problem)
    return close_verdict(&verdict, verdict.status or run_norm(&verdict.context, &problem, True))


table.normalize, table.normalize_grad = normalize_from_c, normalize_grad_from_c
