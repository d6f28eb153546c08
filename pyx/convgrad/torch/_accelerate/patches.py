"""Tells PyTorch's own layers and methods from those that were patched."""

import inspect

from torch import nn

from convgrad.torch._private import CONV_FORWARD

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
METHODS = ("forward", CONV_FORWARD)  # what a layer computes is in these

# A patch may be older than this import. It can copy a function's name and module, but not its globals.
_PYTORCH_METHODS = tuple(
    method
    for layer_class in (*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, *BATCH_NORMS, nn.PReLU)
    for method in (getattr(layer_class, name, None) for name in METHODS)
    if getattr(method, "__globals__", None) is vars(inspect.getmodule(layer_class))
)
# Once it has met a function in that tuple, the compiler of PyTorch 2.16 no longer guards the class that holds it.
_PYTORCH_IDS = tuple(map(id, _PYTORCH_METHODS))


def is_unpatched(method: object) -> bool:
    return id(method) in _PYTORCH_IDS


def has_instance_patch(layer: nn.Module) -> bool:
    return any(name in layer.__dict__ for name in METHODS)
