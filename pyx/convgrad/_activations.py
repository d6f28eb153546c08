"""The activations that a convolution, a norm or the fused unit can apply to its result."""

from typing import NamedTuple


class Activation(NamedTuple):
    code: int  # its CONVGRAD_ACT_* value in convgrad.h
    # What its gradient needs. A ReLU of any kind saves one bit per element: whether it passed its input on.
    saves_mask: bool = False
    # A smooth one computes its input again, and so reads the biases and the added input in the backward pass too.
    needs_input: bool = False


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(0),
    "relu": Activation(1, saves_mask=True),
    "relu6": Activation(2, saves_mask=True),
    "leaky_relu": Activation(3, saves_mask=True),
    "silu": Activation(4, needs_input=True),
    "hardswish": Activation(5, needs_input=True),
    "gelu": Activation(6, needs_input=True),
}
# The C table also has a PReLU, whose slopes are a tensor.
C_ACTIVATIONS = ACTIVATIONS | {"prelu": Activation(7, needs_input=True)}
