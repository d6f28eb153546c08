"""Common networks in Flax, with channels last."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import linen as nn

Array = Any
ConvNorm = Callable[..., Array]


class Model(nn.Module):  # type: ignore[misc]
    body: Callable[[Array, ConvNorm], Array]

    @nn.compact  # type: ignore[untyped-decorator]
    def __call__(self, x: Array) -> Array:
        def conv_norm(x: Array, features: int, kernel: int, stride: int = 1, groups: int = 1) -> Array:
            x = nn.Conv(features, (kernel,) * (x.ndim - 2), stride, feature_group_count=groups, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not self.is_mutable_collection("batch_stats"))(x)

        return self.body(x, conv_norm)


def mnist(x: Array, _conv_norm: ConvNorm) -> Array:
    for features in (32, 64):
        x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
    return nn.Dense(10)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))


def resnet18(x: Array, conv_norm: ConvNorm) -> Array:
    x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // x.shape[-1]
        y = conv_norm(nn.relu(conv_norm(x, width, 3, stride)), width, 3)
        x = nn.relu(y + (x if stride == 1 else conv_norm(x, width, 1, stride)))
    return nn.Dense(1000)(x.mean((1, 2)))


def mobilenet(x: Array, conv_norm: ConvNorm) -> Array:
    x = nn.relu(conv_norm(x, 32, 3, 2))
    for width in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        inputs = x.shape[-1]
        x = nn.relu(conv_norm(x, inputs, 3, 2 if 64 <= inputs < width else 1, inputs))
        x = nn.relu(conv_norm(x, width, 1))
    return nn.Dense(1000)(x.mean((1, 2)))


def unet3d(x: Array, conv_norm: ConvNorm) -> Array:
    def two_convs(x: Array, width: int) -> Array:
        return nn.relu(conv_norm(nn.relu(conv_norm(x, width, 3)), width, 3))

    skips = []
    for width in (32, 64):
        skips.append(two_convs(x, width))
        x = nn.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
    x = two_convs(x, 128)
    for skip in reversed(skips):
        up = nn.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
        x = two_convs(jnp.concatenate([skip, up], -1), skip.shape[-1])
    return nn.Conv(3, (1, 1, 1))(x)


def wavenet(x: Array, _conv_norm: ConvNorm) -> Array:
    x = nn.Conv(64, (2,), padding="CAUSAL")(x)
    for level in range(8):
        signal, gate = jnp.split(nn.Conv(128, (3,), padding="CAUSAL", kernel_dilation=2**level)(x), 2, -1)
        x = x + nn.Conv(64, (1,))(jnp.tanh(signal) * nn.sigmoid(gate))
    return nn.Conv(1, (1,))(x)


def generator(x: Array, _conv_norm: ConvNorm) -> Array:
    """DCGAN's."""
    for width in (256, 128, 64):
        x = nn.relu(nn.ConvTranspose(width, (4, 4), (2, 2))(x))
    return jnp.tanh(nn.ConvTranspose(3, (4, 4), (2, 2))(x))


@dataclass(frozen=True)
class Network:
    body: Callable[[Array, ConvNorm], Array]
    batch: tuple[int, ...]
    target: float  # the speed-up that a training step should get


NETWORKS = {
    "MNIST": Network(mnist, (64, 28, 28, 1), 2.2),
    "ResNet-18": Network(resnet18, (8, 224, 224, 3), 2.0),
    "MobileNet": Network(mobilenet, (8, 128, 128, 3), 9.0),
    "3-D U-Net": Network(unet3d, (1, 32, 32, 32, 1), 20.0),
    "WaveNet": Network(wavenet, (4, 4096, 1), 1.0),
    "DCGAN generator": Network(generator, (16, 4, 4, 512), 1.0),
}
