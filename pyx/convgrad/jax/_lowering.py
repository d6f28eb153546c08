"""The rule by which JAX lowers a convolution for the CPU while convgrad is enabled."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim
from jax.interpreters import mlir

from convgrad._adapter.fallback import Unsupported
from convgrad._adapter.records import Entry
from convgrad._adapter.report import Recorder
from convgrad.jax._calls import Lowering, Problem, plan_call

Rule = Callable[..., Any]

recorder = Recorder("JAX")

_LOG = logging.getLogger("convgrad.jax")
_FLOATS = tuple(map(jnp.dtype, (jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16)))


def installed_rule() -> Rule:
    """JAX has a public way to set it, but none to read it."""
    return mlir._platform_specific_lowerings["cpu"][lax.conv_general_dilated_p].rule  # type: ignore[no-any-return]


def install_rule(rule: Rule) -> None:
    mlir.register_lowering(lax.conv_general_dilated_p, rule, platform="cpu")


def lower(fallback: Rule, algorithm: str, context: Any, *operands: Any, **parameters: Any) -> Any:
    (left, right), (result,) = context.avals_in, context.avals_out
    try:
        _expect_one_cpu(context.module_context)
        call = _plan(left, right, result, algorithm, parameters)
    except Unsupported as reason:
        _LOG.info("the convolution of %s and %s stays with XLA: %s", left.str_short(), right.str_short(), reason)
        _record("convolution", left, right, str(reason))
        return fallback(context, *operands, **parameters)
    _LOG.debug("the convolution of %s and %s runs as %s", left.str_short(), right.str_short(), call.operation)
    _record(call.operation, left, right, None)
    with jax.numpy_dtype_promotion("standard"):  # the program's own rule is for its own arithmetic
        dtype = jnp.promote_types(left.dtype, result.dtype)

    def convolve(*arrays: Any) -> Any:
        found = call.apply(*[lax.convert_element_type(array, dtype) for array in arrays])
        return lax.convert_element_type(lax.reshape(found, result.shape), result.dtype)

    return mlir.lower_fun(convolve, multiple_results=False)(context, *operands)


def _record(operator: str, left: Any, right: Any, reason: str | None) -> None:
    """A symbolic length is listed as -1."""
    shapes = tuple(tuple(-1 if is_symbolic_dim(n) else int(n) for n in each.shape) for each in (left, right))
    recorder.add(Entry(operator, shapes, reason, calls=1, seconds=0.0))


def _expect_one_cpu(module: Any) -> None:
    if module.lowering_parameters.for_export:
        raise Unsupported("it is being exported")
    if tuple(module.platforms) != ("cpu",):
        raise Unsupported("it is being compiled for other platforms too")
    if getattr(module.axis_context, "num_devices", None) != 1:
        raise Unsupported("it is sharded, or mapped over devices")


def _plan(left: Any, right: Any, result: Any, algorithm: str, parameters: dict[str, Any]) -> Lowering:
    shapes = left.shape, right.shape, result.shape
    numbers = [*left.shape, *right.shape, *result.shape, *[cells for pair in parameters["padding"] for cells in pair]]
    if left.dtype not in _FLOATS or result.dtype not in _FLOATS or right.dtype != left.dtype:
        raise Unsupported("its types are not float32, float64, float16 or bfloat16")
    if not 3 <= left.ndim <= 5:
        raise Unsupported("it has not 1 to 3 spatial axes")
    if any(map(is_symbolic_dim, numbers)):
        raise Unsupported("its shapes are symbolic")
    if any(0 in shape for shape in shapes):
        raise Unsupported("it is empty")
    precision = parameters["precision"] or ()
    if not isinstance(precision, tuple):
        raise Unsupported("its precision is a dot algorithm")
    return plan_call(Problem.read(shapes, parameters), "direct" if lax.Precision.HIGHEST in precision else algorithm)
