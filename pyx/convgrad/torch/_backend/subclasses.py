"""Takes the calls on tensor subclasses that the compiler cannot follow, such as MONAI's ``MetaTensor``.

The compiler gives up on such a class's ``__torch_function__``, and then runs the model eagerly with no word to its
backend. So that method is wrapped. Within a function that was compiled for convgrad, it still runs as it is, and keeps
its metadata; but when it makes a convolution, norm or PReLU, convgrad takes that. Anywhere else nothing changes.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convgrad.torch._backend.fusions import single_step
from convgrad.torch._backend.steps import FIRST_STEPS, kind_of_call
from convgrad.torch._private import never_compile_alone, overrides_functions, overrides_operators


class _Beneath(TorchFunctionMode):  # type: ignore[misc]
    """Waits for the call of `function` that a subclass makes once it has switched its own handling off."""

    def __init__(self, function: Callable[..., Any], algorithm: str) -> None:
        super().__init__()
        self._function, self._algorithm = function, algorithm

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is not self._function or _overriding((*arguments, *keywords.values())):
            return function(*arguments, **keywords)
        return single_step(function, len(arguments), tuple(keywords), self._algorithm)(*arguments, *keywords.values())


def _overriding(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and overrides_functions(value)]


def watch_subclasses(algorithm_in_force: Callable[[], str | None], parent: type[Tensor] = Tensor) -> None:
    """All that exist by now, outside PyTorch. The compiler may never show its backend a tensor of such a class."""
    for child in parent.__subclasses__():
        owner: Any = next(each for each in child.__mro__ if "__torch_function__" in vars(each))
        method = vars(owner)["__torch_function__"]
        is_foreign = owner.__module__.partition(".")[0] != "torch" and not overrides_operators(child)
        if is_foreign and isinstance(method, classmethod) and not hasattr(method.__func__, "_is_watched_by_convgrad"):
            owner.__torch_function__ = classmethod(_watching(method.__func__, algorithm_in_force))
        watch_subclasses(algorithm_in_force, child)


def _watching(original: Callable[..., Any], algorithm_in_force: Callable[[], str | None]) -> Callable[..., Any]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def take(algorithm: str, tensor_class: type, function: Any, *call: Any) -> Any:
        with _Beneath(function, algorithm):
            return original(tensor_class, function, *call)

    @functools.wraps(original)
    def watch(tensor_class: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = (types, args) if kwargs is None else (types, args, kwargs)
        if not torch.compiler.is_compiling():
            algorithm = algorithm_in_force()
            if algorithm and kind_of_call(function, args, kwargs or {}) in FIRST_STEPS:
                return take(algorithm, tensor_class, function, *call)
        return original(tensor_class, function, *call)

    for function in watch, algorithm_in_force, kind_of_call:
        never_compile_alone(function)
    watch._is_watched_by_convgrad = True  # type: ignore[attr-defined]
    return watch
