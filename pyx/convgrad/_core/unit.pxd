from libc.stdint cimport int32_t

from convgrad.capi cimport (
    convgrad_branch, convgrad_context, convgrad_status, convgrad_tensor, convgrad_unit_options,
)
from convgrad._core.problem cimport UnitProblem


# `shortcut` and `z` may be NULL, and one of them must be. `mask` is uint8 with one bit per output,
# and is ignored without ReLU or in inference.
cdef convgrad_status check_unit(
    convgrad_context* context, int32_t device, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* z, const convgrad_tensor* y, const convgrad_tensor* mask,
    const convgrad_unit_options* options, UnitProblem* problem,
) noexcept nogil

# `dz` is the gradient of an added input; a shortcut's is its `dx`.
cdef convgrad_status check_unit_grad(
    convgrad_context* context, int32_t device, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* mask, const convgrad_tensor* dy, const convgrad_tensor* dz,
    const convgrad_unit_options* options, UnitProblem* problem,
) noexcept nogil
