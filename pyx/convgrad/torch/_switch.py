"""Switches layers to convgrad and back, by giving each a subclass of its own class. Its state is never touched."""

import functools
import logging
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from convgrad.torch._layers import (
    CONVOLUTIONS,
    TRANSPOSED_CONVOLUTIONS,
    Accelerated,
    AcceleratedConv,
    AcceleratedConvTranspose,
    AcceleratedPReLU,
)

Model = TypeVar("Model", bound=nn.Module)

_LOG = logging.getLogger("convgrad.torch")
_FORWARDS: dict[type, type] = {
    **dict.fromkeys(CONVOLUTIONS, AcceleratedConv),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, AcceleratedConvTranspose),
    nn.PReLU: AcceleratedPReLU,
}


def accelerate(model: Model) -> Model:
    """Make a model's convolutions, transposed convolutions and PReLUs run on convgrad, in place, and return it.

    Parameters, ``state_dict`` keys, hooks and optimisers stay as they are. A layer with a ``forward`` of its own is
    left alone, and named in a warning on the logger ``convgrad.torch``. CUDA tensors stay with PyTorch.
    """
    left = []
    for name, layer in _layers_of(model):
        stock = _stock_class(type(layer))
        if stock is None or isinstance(layer, Accelerated):
            continue
        if has_own_forward(layer, stock):
            left.append(f"{name or 'the model'} ({type(layer).__name__})")
        else:
            _set_class(layer, _accelerated_class(parametrize.type_before_parametrizations(layer)))
    if left:
        _LOG.warning("accelerate left these layers to PyTorch, as each has a forward of its own: %s", ", ".join(left))
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model."""
    for _, layer in _layers_of(model):
        if isinstance(layer, Accelerated):
            _set_class(layer, parametrize.type_before_parametrizations(layer)._original)
    return model


def has_own_forward(layer: nn.Module, stock: type) -> bool:
    """Whether the layer computes something other than its PyTorch class does."""
    own = type(layer)._original if isinstance(layer, Accelerated) else type(layer)  # type: ignore[attr-defined]
    return any(
        method in vars(layer) or getattr(own, method, None) is not getattr(stock, method, None)
        for method in ("forward", "_conv_forward")
    )


def _layers_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    return list(model.named_modules())


def _stock_class(layer_class: type) -> type | None:
    return next((base for base in layer_class.__mro__ if base in _FORWARDS), None)


@functools.cache
def _accelerated_class(original: type) -> type:
    """It keeps the name, which initialisers often match and ``print(model)`` shows."""
    members = {"_original": original, "__module__": "convgrad.torch", "__reduce_ex__": _reduce}
    if successor := getattr(original, "cls_to_become", None):  # a lazy layer changes class on its first call
        members["cls_to_become"] = _accelerated_class(successor) if successor in _FORWARDS else successor
    return type(original)(original.__name__, (_FORWARDS[_stock_class(original) or original], original), members)


def _set_class(layer: nn.Module, layer_class: type) -> None:
    if parametrize.is_parametrized(layer):
        # PyTorch's own class for the parametrized tensors has to stay on top, and copies of the layer share it.
        layer_class = type(type(layer).__name__, (layer_class,), dict(vars(type(layer))))
    layer.__class__ = layer_class


def _reduce(layer: Any, _protocol: int) -> tuple[Any, ...]:
    return _new_accelerated, (layer._original,), layer.__getstate__()


def _new_accelerated(original: type) -> Any:
    """Saved models call this as ``convgrad.torch._new_accelerated``, so its name and argument must stay."""
    return object.__new__(_accelerated_class(original))


_new_accelerated.__module__ = "convgrad.torch"
