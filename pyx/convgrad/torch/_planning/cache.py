"""Decides once for each kind of call whether convgrad takes it, and how."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convgrad.torch._bridge import signature_of
from convgrad.torch._private import is_nnpack_enabled
from convgrad.torch._report import recorded
from convgrad.torch._tensors import FLOAT_TYPES

Ints = Sequence[int]
Run = Callable[..., Any]
Maker = Callable[[], Tensor | None]

_MOST_PLANS = 1024
_CPU = torch.device("cpu")


class Left(Exception):
    """Raised by a planner, or by a plan before it writes anything, with the reason why PyTorch keeps the call."""


class Plans:
    """`planner` takes a call's arguments, and returns a function of any with the same shapes, strides and options.

    What the planner or convgrad refuses goes to PyTorch, to run or to raise its own error. `leave` is what runs and
    reports it there.
    """

    def __init__(
        self, operator: str, planner: Callable[..., Run], reports_itself: bool = False, leave: Run = recorded
    ) -> None:
        self.operator, self._planner, self._reports_itself, self.leave = operator, planner, reports_itself, leave
        self._plans: dict[bytes, Run | str] = {}

    def run(self, stock: Run, arguments: Sequence[Any]) -> Any:
        plan = self._find(arguments)
        if not isinstance(plan, str):
            try:
                return plan(*arguments) if self._reports_itself else recorded(self.operator, None, plan, arguments)
            except (Left, ValueError, TypeError) as refusal:
                plan = str(refusal)
        return self.leave(self.operator, plan, stock, arguments)

    def _find(self, arguments: Sequence[Any]) -> Run | str:
        try:
            # The settings take part in PyTorch's choice of strides.
            key = signature_of(arguments, torch.backends.mkldnn.enabled, is_nnpack_enabled(), torch.get_num_threads())
        except (RuntimeError, BufferError, ValueError, TypeError, OverflowError):
            return "an argument is neither a dense tensor nor a number"
        if (plan := self._plans.get(key)) is None:
            try:
                plan = self._planner(*arguments)
            except (Left, RuntimeError, ValueError, TypeError) as refusal:
                plan = str(refusal)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan


def expect_floats(*tensors: Tensor | None) -> None:
    """That those given have one float type, and elements."""
    given = [tensor for tensor in tensors if tensor is not None]
    if any(tensor.dtype != given[0].dtype for tensor in given) or given[0].dtype not in FLOAT_TYPES:
        raise Left(f"its type is {', '.join(sorted({str(tensor.dtype) for tensor in given}))}")
    if not all(tensor.numel() for tensor in given):
        raise Left("an operand is empty")


def dense_strides(shape: Ints, channels_last: bool = False) -> tuple[int, ...]:
    if not channels_last:
        return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    batch, *size, channel = dense_strides((shape[0], *shape[2:], shape[1]))
    return batch, channel, *size


def maker(shape: Ints, dtype: torch.dtype, channels_last: bool = False, wanted: bool = True) -> Maker:
    """A quick way to new tensors of one kind, or to None if they are not wanted.

    Make a call's small results first. In the other order glibc's heap fragments, by a sixth in MobileNetV2.
    """
    if not wanted:
        return type(None)
    strides = dense_strides(shape, channels_last)
    return functools.partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=_CPU)
