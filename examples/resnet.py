"""A small residual network with no framework: each layer keeps what its gradient needs and calls convgrad twice."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

import convgrad

Array = NDArray[np.float32]
Mode = Literal["train", "frozen", "infer"]


@dataclass
class Parameter:
    """An array to learn, and the buffer that convgrad writes its gradient into."""

    value: Array
    grad: Array = field(init=False)

    def __post_init__(self) -> None:
        self.grad = np.zeros_like(self.value)


def random_filter(rng: np.random.Generator, c_out: int, c_in: int, size: int) -> Parameter:
    """He initialisation."""
    values = rng.normal(0, np.sqrt(2 / (c_in * size * size)), (c_out, c_in, size, size))
    return Parameter(values.astype(np.float32))


class Layer(Protocol):
    parameters: list[Parameter]

    def forward(self, x: Array, mode: Mode) -> Array:
        """Maps images of shape [batch, height, width, channels] to others."""

    def backward(self, dy: Array) -> Array:
        """Overwrites the parameters' gradients, and returns that of the last `forward`'s input."""


class Conv:
    """A convolution with a bias."""

    def __init__(self, w: Parameter, padding: int) -> None:
        self.w, self.padding = w, padding
        self.bias = Parameter(np.zeros(len(w.value), np.float32))
        self.parameters = [self.w, self.bias]

    def forward(self, x: Array, mode: Mode) -> Array:
        self.x = x
        return convgrad.conv(x, self.w.value, self.bias.value, padding=self.padding, layout="NHWC")

    def backward(self, dy: Array) -> Array:
        out = (None, self.w.grad, self.bias.grad)
        dx, _, _ = convgrad.conv_grad(
            self.x, self.w.value, dy, padding=self.padding, layout="NHWC", wrt=("x", "w", "bias"), out=out
        )
        return dx


class PReLU:
    """A leaky ReLU with a learnt slope per channel."""

    def __init__(self, channels: int) -> None:
        self.alpha = Parameter(np.full(channels, 0.25, np.float32))
        self.parameters = [self.alpha]

    def forward(self, x: Array, mode: Mode) -> Array:
        self.x = x
        return convgrad.prelu(x, self.alpha.value, layout="NHWC")

    def backward(self, dy: Array) -> Array:
        dx, _ = convgrad.prelu_grad(self.x, self.alpha.value, dy, layout="NHWC", out=(None, self.alpha.grad))
        return dx


class ConvNorm:
    """A filter and the batch norm after it. The parameters share their arrays with `bn`."""

    def __init__(self, w: Parameter) -> None:
        self.w = w.value
        self.bn = convgrad.BatchNorm.identity(len(self.w))
        self.parameters = [w, Parameter(self.bn.scale), Parameter(self.bn.bias)]
        self.grads = tuple(parameter.grad for parameter in self.parameters)


class Block:
    """ResNet's basic block as two fused units. The skip path gets a 1x1 filter if the shape changes."""

    def __init__(self, rng: np.random.Generator, c_in: int, c_out: int, stride: int) -> None:
        self.stride = stride
        self.first = ConvNorm(random_filter(rng, c_out, c_in, 3))
        self.second = ConvNorm(random_filter(rng, c_out, c_out, 3))
        self.parameters = self.first.parameters + self.second.parameters
        self.shortcut: convgrad.Shortcut | None = None
        self.shortcut_grads: tuple[Array, ...] = ()
        if stride != 1 or c_in != c_out:
            skip = ConvNorm(random_filter(rng, c_out, c_in, 1))
            self.shortcut = convgrad.Shortcut(skip.w, skip.bn, stride=stride)
            self.shortcut_grads = skip.grads
            self.parameters += skip.parameters

    def forward(self, x: Array, mode: Mode) -> Array:
        hidden, self.saved_first = convgrad.resnet_unit(
            x, self.first.w, self.first.bn, stride=self.stride, padding=1, mode=mode, layout="NHWC"
        )
        y, self.saved_second = convgrad.resnet_unit(
            hidden, self.second.w, self.second.bn, z=x, shortcut=self.shortcut, padding=1, mode=mode, layout="NHWC"
        )
        return y

    def backward(self, dy: Array) -> Array:
        if self.saved_first is None or self.saved_second is None:
            raise RuntimeError('mode="infer" saves nothing for a gradient')
        # The gradients come in the order x, w, scale, bias, z, w_z, scale_z, bias_z.
        dhidden, _, _, _, dx, *_ = convgrad.resnet_unit_grad(
            self.saved_second, dy, out=(None, *self.second.grads, None, *self.shortcut_grads)
        )
        # x feeds both paths, so the main path's gradient is added to the skip path's.
        for grad in self.first.grads:
            grad.fill(0)
        convgrad.resnet_unit_grad(self.saved_first, dhidden, out=(dx, *self.first.grads), accumulate=True)
        return dx


class ResNet:
    """Maps images of shape [batch, 8, 8, 1] to scores of shape [batch, classes]."""

    def __init__(self, rng: np.random.Generator, classes: int, width: int = 32) -> None:
        self.layers: list[Layer] = [
            Conv(random_filter(rng, width, 1, 3), padding=1),
            PReLU(width),
            Block(rng, width, width, stride=1),
            Block(rng, width, 2 * width, stride=2),
            # A filter as large as the 4x4 image is a fully connected layer.
            Conv(Parameter(np.zeros((classes, 2 * width, 4, 4), np.float32)), padding=0),
        ]
        self.parameters = [parameter for layer in self.layers for parameter in layer.parameters]

    def forward(self, x: Array, mode: Mode) -> Array:
        for layer in self.layers:
            x = layer.forward(x, mode)
        return x[:, 0, 0, :]

    def backward(self, dscores: Array) -> Array:
        dy = dscores[:, None, None, :]
        for layer in reversed(self.layers):
            dy = layer.backward(dy)
        return dy
