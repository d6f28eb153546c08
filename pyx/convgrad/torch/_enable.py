"""Puts convgrad behind PyTorch's own CPU operators, and takes it away again."""

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from convgrad._setting import Setting, expect_algorithm
from convgrad.torch import _aten_columns, _aten_conv, _aten_norm
from convgrad.torch._bridge import unwatched
from convgrad.torch._operator import is_watched
from convgrad.torch._plans import Plans, Run

_library: Any = None  # dropping it gives PyTorch its kernels back
# PyTorch frees a kernel that it drops, although another thread may still be inside it. A handle keeps it alive.
_recent_kernels: deque[object] = deque(maxlen=1024)


def _planners(algorithm: str) -> dict[str, Callable[..., Run]]:
    return {
        "_convolution": partial(_aten_conv.plan_convolution, algorithm),
        "convolution_backward": partial(_aten_conv.plan_convolution_backward, algorithm),
        "native_batch_norm": _aten_norm.plan_batch_norm,
        "native_batch_norm_backward": _aten_norm.plan_batch_norm_backward,
        "native_group_norm": _aten_norm.plan_group_norm,
        "native_group_norm_backward": _aten_norm.plan_group_norm_backward,
        "im2col": _aten_columns.plan_im2col,
        "col2im": _aten_columns.plan_col2im,
    }


_PLANS = {
    algorithm: {name: Plans(name.lstrip("_"), planner) for name, planner in _planners(algorithm).items()}
    for algorithm in ("auto", "direct")
}


def enable(algorithm: str = "auto") -> AbstractContextManager[None]:
    """Run PyTorch's CPU convolutions and norms on convgrad, in the whole process, from now on.

    In a ``with`` statement it lasts until the block ends. No model, class or pickle changes. Results have the shape,
    type and strides that PyTorch's would have, and bad arguments raise PyTorch's errors. What convgrad cannot do, or
    would do slower, stays with PyTorch: see `report`.

    `algorithm` is as for `convgrad.conv`, in both passes.
    """
    expect_algorithm(algorithm)
    return _setting.switch(algorithm)


def disable() -> None:
    """Undo `enable`."""
    _setting.switch(None)


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return _setting.algorithm is not None


def _apply(algorithm: str | None) -> None:
    global _library
    _library = None
    _library = algorithm and _register(_PLANS[algorithm])


_setting = Setting(_apply)


def _register(operators: dict[str, Plans]) -> Any:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, plans in operators.items():
            kernel = _kernel(plans, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed)
            library.impl(name, unwatched(kernel, is_watched), "CPU", with_keyset=True)
            _recent_kernels.append(torch.library.get_kernel(f"aten::{name}", "CPU"))
    return library


def _kernel(plans: Plans, stock: Run) -> Run:
    return lambda keyset, *arguments: plans.run(partial(stock, keyset), arguments)
