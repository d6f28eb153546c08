"""Switches layers to convgrad and back, by giving each a subclass of its own class."""

import functools
import logging
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from convgrad._adapter.switch import expect_algorithm
from convgrad.torch._accelerate.layers import Accelerated, AcceleratedConv, AcceleratedConvTranspose, AcceleratedPReLU
from convgrad.torch._accelerate.patches import CONVOLUTIONS, METHODS, TRANSPOSED_CONVOLUTIONS, has_instance_patch

Model = TypeVar("Model", bound=nn.Module)

_LOG = logging.getLogger("convgrad.torch")
_FORWARDS: dict[type, type] = {
    **dict.fromkeys(CONVOLUTIONS, AcceleratedConv),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, AcceleratedConvTranspose),
    nn.PReLU: AcceleratedPReLU,
}


def accelerate(model: Model, *, algorithm: str = "auto") -> Model:
    """Make a model's convolutions, transposed convolutions and PReLUs run on convgrad, in place, and return it.

    Parameters, ``state_dict`` keys, hooks and optimisers stay as they are. A layer with a ``forward`` of its own is
    left alone, and named in a warning on the logger ``convgrad.torch``. CUDA tensors stay with PyTorch.

    `algorithm` is as for `convgrad.conv`, in both passes. Copies and pickles keep it, and another call replaces it.
    """
    expect_algorithm(algorithm)
    skipped = []
    for name, layer in _layers_of(model):
        pytorch_class = _pytorch_class(type(layer))
        if pytorch_class is None:
            continue
        if not isinstance(layer, Accelerated):
            if has_own_forward(layer, pytorch_class):
                skipped.append(f"{name or 'the model'} ({type(layer).__name__})")
                continue
            _set_class(layer, _accelerated_class(_class_of(layer)))
        layer._convgrad_algorithm = algorithm
    if skipped:
        _LOG.warning(
            "accelerate left these layers to PyTorch, as each has a forward of its own: %s", ", ".join(skipped)
        )
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model."""
    for _, layer in _layers_of(model):
        if not isinstance(layer, Accelerated):
            continue
        if original := vars(_class_of(layer)).get("_original"):
            _set_class(layer, original)
            vars(layer).pop("_convgrad_algorithm", None)
        else:  # another class, such as FSDP's, is built on ours, and has to stay
            layer._convgrad_algorithm = None
    return model


def has_own_forward(layer: nn.Module, pytorch_class: type) -> bool:
    """Whether the layer computes something other than its PyTorch class does."""
    own = type(layer)._original if isinstance(layer, Accelerated) else type(layer)  # type: ignore[attr-defined]
    return has_instance_patch(layer) or any(
        getattr(own, method, None) is not getattr(pytorch_class, method, None) for method in METHODS
    )


def _layers_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    return list(model.named_modules())


def _pytorch_class(layer_class: type) -> type | None:
    return next((base for base in layer_class.__mro__ if base in _FORWARDS), None)


@functools.cache
def _accelerated_class(original: type) -> type:
    """It keeps the name, which initialisers often match and ``print(model)`` shows."""
    members = {"_original": original, "__module__": "convgrad.torch", "__reduce_ex__": _reduce}
    if successor := getattr(original, "cls_to_become", None):  # a lazy layer changes class on its first call
        members["cls_to_become"] = _accelerated_class(successor) if successor in _FORWARDS else successor
    return type(original)(original.__name__, (_FORWARDS[_pytorch_class(original) or original], original), members)


def _class_of(layer: nn.Module) -> type:
    """Its class, or the one beneath if that is PyTorch's for parametrized tensors."""
    top = type(layer)
    return top.__bases__[0] if top.__module__ == parametrize.__name__ else top


def _set_class(layer: nn.Module, layer_class: type) -> None:
    if _class_of(layer) is not type(layer):
        # PyTorch's own class for the parametrized tensors has to stay on top, and copies of the layer share it.
        layer_class = type(type(layer).__name__, (layer_class,), dict(vars(type(layer))))
    layer.__class__ = layer_class


def _reduce(layer: Any, protocol: int) -> Any:
    if "_original" not in vars(type(layer)):  # a class that is built on ours must not be dropped
        return object.__reduce_ex__(layer, protocol)
    return _new_accelerated, (layer._original,), layer.__getstate__()


def _new_accelerated(original: type) -> Any:
    """Saved models call this as ``convgrad.torch._new_accelerated``, so its name and argument must stay."""
    return object.__new__(_accelerated_class(original))


_new_accelerated.__module__ = "convgrad.torch"
