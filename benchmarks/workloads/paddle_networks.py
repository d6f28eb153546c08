"""Networks in Paddle, each with the shape of its batch. Most are those of `paddle.vision`, as they come."""

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import nn
from paddle.vision import models

Layer = Any
Tensor = Any


class Network(NamedTuple):
    build: Callable[[], Layer]
    batch: tuple[int, ...]
    target: float | None = None  # for those that have one of their own


def _stage(convolution: Layer, norm: Layer, activation: Layer) -> Layer:
    return nn.Sequential(convolution, norm, activation)


class VNet(nn.Layer):  # type: ignore[misc]
    """Segments volumes. Its convolutions have Paddle's default bias."""

    def __init__(self) -> None:
        super().__init__()

        def stage(convolution: Layer, channels: int) -> Layer:
            return _stage(convolution, nn.BatchNorm3D(channels), nn.PReLU(channels))

        self.first = stage(nn.Conv3D(1, 16, 3, padding=1), 16)
        self.encode = stage(nn.Conv3D(16, 16, 3, padding=1), 16)
        self.coarse = nn.Sequential(
            stage(nn.Conv3D(16, 32, 2, stride=2), 32),
            *(stage(nn.Conv3D(32, 32, 3, padding=1), 32) for _ in range(2)),
            stage(nn.Conv3DTranspose(32, 16, 2, stride=2), 16),
        )
        self.decode = nn.Sequential(stage(nn.Conv3D(16, 16, 3, padding=1), 16), nn.Conv3D(16, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.encode(self.first(x))
        return self.decode(fine + self.coarse(fine))


class UNet(nn.Layer):  # type: ignore[misc]
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()

        def double(ins: int, outs: int) -> Layer:
            convolutions = nn.Conv2D(ins, outs, 3, padding=1), nn.Conv2D(outs, outs, 3, padding=1)
            return nn.Sequential(*(_stage(each, nn.BatchNorm2D(outs), nn.ReLU()) for each in convolutions))

        self.down = nn.LayerList(map(double, (3, *widths), widths))
        self.enlarge = nn.LayerList(nn.Conv2DTranspose(2 * width, width, 2, stride=2) for width in widths[-2::-1])
        self.up = nn.LayerList(double(2 * width, width) for width in widths[-2::-1])
        self.last = nn.Conv2D(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for layers in self.down:
            x = layers(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for enlarge, layers, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = layers(paddle.concat([skip, enlarge(x)], axis=1))
        return self.last(x)


def dcgan_generator() -> Layer:
    def stage(ins: int, outs: int, stride: int, padding: int) -> Layer:
        convolution = nn.Conv2DTranspose(ins, outs, 4, stride, padding, bias_attr=False)
        return _stage(convolution, nn.BatchNorm2D(outs), nn.ReLU())

    doublings = [stage(2 * width, width, 2, 1) for width in (256, 128, 64)]
    return nn.Sequential(stage(100, 512, 1, 0), *doublings, nn.Conv2DTranspose(64, 3, 4, 2, 1), nn.Tanh())


def dilated_signal_network() -> Layer:
    def stage(ins: int, dilation: int) -> Layer:
        return _stage(nn.Conv1D(ins, 64, 3, padding=dilation, dilation=dilation), nn.BatchNorm1D(64), nn.ReLU())

    return nn.Sequential(stage(1, 1), *(stage(64, 2**level) for level in range(1, 7)), nn.Conv1D(64, 1, 1))


IMAGES = (8, 3, 224, 224)

NETWORKS = {
    "ResNet-18": Network(models.resnet18, IMAGES, target=4.4),
    "MobileNetV2": Network(models.mobilenet_v2, IMAGES, target=3.0),
    "V-Net": Network(VNet, (2, 1, 32, 32, 32), target=4.8),
    "ResNet-50": Network(models.resnet50, IMAGES),
    "ResNeXt-50": Network(models.resnext50_32x4d, IMAGES),
    "VGG-11": Network(models.vgg11, IMAGES),
    "DenseNet-121": Network(models.densenet121, IMAGES),
    "Inception v3": Network(models.inception_v3, (4, 3, 299, 299)),
    "SqueezeNet": Network(models.squeezenet1_1, IMAGES),
    "MobileNetV1": Network(models.mobilenet_v1, IMAGES),
    "MobileNetV3": Network(models.mobilenet_v3_large, IMAGES),
    "ShuffleNetV2": Network(models.shufflenet_v2_x1_0, IMAGES),
    "AlexNet": Network(models.alexnet, (16, 3, 224, 224)),
    "LeNet": Network(models.LeNet, (64, 1, 28, 28)),
    "U-Net": Network(UNet, (4, 3, 128, 128)),
    "DCGAN generator": Network(dcgan_generator, (16, 100, 1, 1)),
    "dilated 1-D": Network(dilated_signal_network, (4, 1, 4096)),
}
