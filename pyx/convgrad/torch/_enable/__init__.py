"""Puts convgrad behind PyTorch's own CPU operators, and takes it away again."""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from convgrad._adapter.switch import Switch
from convgrad._algorithms import ALGORITHMS
from convgrad.torch._bridge import hidden_from_compiler
from convgrad.torch._enable import columns, conv, norms
from convgrad.torch._enable.comparison import compare_if_wanted
from convgrad.torch._planning.cache import PlanCache, Run
from convgrad.torch._report import open_reports

_library: Any = None  # dropping it gives PyTorch its kernels back
# Handles keep the last kernels alive for a thread of C++ that has entered one, and has yet to take the GIL.
_last_kernels: dict[str, Any] = {}


def _planners(algorithm: str) -> dict[str, Callable[..., Run]]:
    """By the name of the operator in ``aten`` whose arguments they take."""
    return {
        "_convolution": partial(conv.plan_convolution, algorithm),
        "convolution_backward": partial(conv.plan_convolution_backward, algorithm),
        "native_batch_norm": norms.plan_batch_norm,
        "native_batch_norm_backward": norms.plan_batch_norm_backward,
        "native_group_norm": norms.plan_group_norm,
        "native_group_norm_backward": norms.plan_group_norm_backward,
        "im2col": columns.plan_im2col,
        "col2im": columns.plan_col2im,
    }


_PLANS = {
    algorithm: {name: PlanCache(name.lstrip("_"), planner) for name, planner in _planners(algorithm).items()}
    for algorithm in ALGORITHMS
}


def enable(algorithm: str = "auto") -> AbstractContextManager[None]:
    """Run PyTorch's CPU convolutions and norms on convgrad, in the whole process, from now on.

    In a ``with`` statement it lasts until the block ends. No model, class or pickle changes. Results have the shape,
    type and strides that PyTorch's would have, and bad arguments raise PyTorch's errors. What convgrad cannot do, or
    would do slower, stays with PyTorch: see `report`.

    `algorithm` is as for `convgrad.conv`, in both passes.
    """
    return _switch.enable(algorithm)


def disable() -> None:
    """Undo `enable`."""
    _switch.disable()


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return _switch.is_enabled


def _apply(algorithm: str | None) -> None:
    """PyTorch's tables are not safe to change under a running thread. So among threads ours stay, and fall back."""
    global _library
    if algorithm and _library is None:
        _library = _register()
    elif not algorithm and len(sys._current_frames()) == 1:
        _library = None


_switch = Switch(_apply)


def _register() -> Any:
    library, kernels = torch.library.Library("aten", "IMPL"), {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _PLANS["auto"]:
            kernel = _kernel(name, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed)
            library.impl(name, hidden_from_compiler(kernel), "CPU", with_keyset=True)
            kernels[name] = torch.library.get_kernel(f"aten::{name}", "CPU")
    _last_kernels.update(kernels)
    return library


def _kernel(name: str, fallback: Run) -> Run:
    def run(keyset: object, *arguments: Any) -> Any:
        if (algorithm := _switch.algorithm) is None:
            return fallback(keyset, *arguments)
        theirs = partial(fallback, keyset)
        results = _PLANS[algorithm][name].run(theirs, arguments)
        if open_reports:
            # Entered as PyTorch enters it, so that the way into Python counts, also where the call is passed back.
            compare_if_wanted(name.lstrip("_"), partial(_last_kernels[name].call_boxed, keyset), theirs, arguments)
        return results

    return run
