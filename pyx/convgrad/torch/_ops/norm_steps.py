"""What `normalize` and `resnet_unit` share: a norm, an added tensor `z`, and an activation.

Outside "infer", both return state for their gradient after `y`: the mean and the inverse standard deviation that they
used, and for a ReLU of any kind a mask with one bit per output, in the order that the norm's input has in memory.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad._activations import C_ACTIVATIONS
from convgrad.torch._ops.operator import Inputs, Kernel, Results
from convgrad.torch._tensors import Ints, dense_strides, new_image, new_tensor, sum_type


class NormOptions(NamedTuple):
    mode: str  # "train" uses the batch's statistics, and updates any running ones. "frozen" and "infer" use those.
    eps: float = 0.0
    momentum: float = 0.0  # as in PyTorch: the weight of the new batch
    act: str | None = None
    slope: float = 0.0
    label: str = ""  # what a report shows after the operator's name


def is_training(options: Any) -> bool:
    return bool(options.norm.mode == "train")


def label_of(options: Any) -> str:
    return str(options.norm.label)


def new_statistic(image: Tensor, shape: Ints) -> Tensor:
    return new_tensor(image, shape, sum_type(image))


def new_mask(y: Tensor, norm: NormOptions, parts: int = 1) -> Tensor | None:
    """Each of the equal `parts` of `y` starts a new byte."""
    if not C_ACTIVATIONS[norm.act].saves_mask:
        return None
    return new_tensor(y, [parts * ((y.numel() // parts + 7) // 8)], torch.uint8)


def on_dense_inputs(
    kernel: Kernel[Inputs, Results], inputs: Inputs, channels_last: Mapping[str, bool]
) -> Kernel[Inputs, Results]:
    """The kernel, on dense copies of those of the named inputs that are not dense in the given memory order.

    The mask follows that order. But a saved-tensor hook may return other strides, and a traced graph be given them.
    """
    strided = {
        name: is_last
        for name, is_last in channels_last.items()
        if (tensor := getattr(inputs, name)) is not None and tensor.stride() != dense_strides(tensor.shape, is_last)
    }

    def kernel_on_copies(inputs: Inputs, results: Results) -> None:
        copies = {}
        for name, is_last in strided.items():
            tensor = getattr(inputs, name).detach()
            copies[name] = new_image(tensor, tensor.shape, is_last).copy_(tensor)
        kernel(inputs._replace(**copies), results)

    return kernel_on_copies if strided else kernel
