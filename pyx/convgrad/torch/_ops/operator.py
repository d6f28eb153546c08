"""Registers an operator with ``torch.library``, and calls it by the shortest way that is safe."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils.flop_counter import register_flop_formula

from convgrad.torch._autograd import Gradients, refuse_tangents
from convgrad.torch._private import has_dispatch_mode, has_function_mode, is_watched, lies_in_memory
from convgrad.torch._report import recorded

Keep = Callable[[Any, Sequence[Any], Any], None]

PLAIN_TYPES = (Tensor, nn.Parameter)


def is_traced() -> bool:
    """Whether something other than the compiler follows the calls, and has to see operators that it knows."""
    return bool(torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it takes the place of a plain tensor in ``torch.export`` or ``make_fx``."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


class Operator:
    """``torch.ops.convgrad.<name>``, made of its kernel, a maker of empty results, and its derivative.

    `flops` is for ``FlopCounterMode``. It takes the arguments, with shapes for tensors, and ``out_shape``.

    With cold caches, as they are between the layers of a network, the dispatcher's round trips take as long as a
    small convolution. So calls that nothing intercepts run the same functions as a bare ``autograd.Function``.
    """

    def __init__(
        self,
        schema: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
        keep: Keep,
        backward: Callable[..., Gradients],
        flops: Callable[..., int] | None = None,
    ) -> None:
        name, signature = schema.split("(", 1)

        def run(*arguments: Any) -> Any:
            return recorded(name, None, kernel, arguments)

        registered = torch.library.custom_op(f"convgrad::{name}", run, mutates_args=(), schema=f"({signature}")
        registered.register_fake(fake)
        registered.register_autograd(backward, setup_context=keep)
        self._registered = getattr(torch.ops.convgrad, name).default
        if flops is not None:
            register_flop_formula(self._registered.overloadpacket)(flops)

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = recorded(name, None, kernel, arguments)
            keep(ctx, arguments, results)
            return results

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._direct = type(f"convgrad::{name}", (torch.autograd.Function,), members).apply  # type: ignore[attr-defined]

    def __call__(self, *arguments: Any) -> Any:
        if is_intercepted(arguments):
            refuse_tangents(*arguments)
            return self._registered(*arguments)
        return self._direct(*arguments)


def is_intercepted(arguments: Sequence[Any]) -> bool:
    """Whether a call on these has to go through the dispatcher."""
    return bool(torch.compiler.is_compiling() or is_watched() or find_interception() or find_odd_tensor(arguments))


def find_interception() -> str | None:
    """What would miss any call that is not one of PyTorch's operators."""
    if has_function_mode() or has_dispatch_mode():
        return "a mode is in force, which has to see PyTorch's own operators"
    return "it is being transformed or traced" if is_traced() else None


def find_odd_tensor(arguments: Sequence[Any]) -> str | None:
    """What keeps one of these from being read at its address."""
    for tensor in arguments:
        if type(tensor) in PLAIN_TYPES:
            if not lies_in_memory(tensor):
                return "an operand is empty, batched, lazily negated or not dense"
        elif tensor is not None and isinstance(tensor, Tensor):
            return f"an operand is of the subclass {type(tensor).__name__}"
    return None
