"""Tells PyTorch's own layers and methods from those that were patched or hooked."""

import inspect
from typing import Any

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
METHODS = ("forward", "_conv_forward")  # what a layer computes is in these

# A patch may be older than this import. It can copy a function's name and module, but not its globals.
_STOCK_METHODS = tuple(
    method
    for layer_class in (*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, *BATCH_NORMS, nn.PReLU)
    for method in (getattr(layer_class, name, None) for name in METHODS)
    if getattr(method, "__globals__", None) is vars(inspect.getmodule(layer_class))
)
# Once it has met a function in that tuple, the compiler of PyTorch 2.16 no longer guards the class that holds it.
_STOCK_IDS = tuple(map(id, _STOCK_METHODS))


def is_stock(method: object) -> bool:
    return id(method) in _STOCK_IDS


def has_instance_patch(layer: nn.Module) -> bool:
    return any(name in layer.__dict__ for name in METHODS)


def has_hooks(layer: Any) -> bool:
    """Its own, or those on every module."""
    own = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(own or nn.modules.module._has_any_global_hook())
