from convgrad.capi cimport convgrad_branch, convgrad_tensor, convgrad_unit_options
from convgrad._core.problem cimport UnitProblem
from convgrad._core.status cimport Verdict


# `shortcut` and `z_or_dz` may be NULL, and one of them must be: a shortcut has its own x and dx.
# `mask` is uint8 with one bit per output, and is ignored without a ReLU of some kind or in inference.
cdef void check_unit(
    Verdict* verdict, bint backward, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* z_or_dz, const convgrad_tensor* y_or_dy, const convgrad_tensor* mask,
    const convgrad_unit_options* given, UnitProblem* problem,
) noexcept nogil
