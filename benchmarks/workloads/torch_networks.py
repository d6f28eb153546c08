"""Common networks with random weights: some with the layer shapes of their papers, and some from libraries."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

CLASSES = 1000


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _pool() -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet18() -> nn.Module:
    layers = [_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for inputs, width in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        stride = width // inputs
        body = nn.Sequential(_conv_norm(inputs, width, 3, stride), nn.ReLU(inplace=True), _conv_norm(width, width, 3))
        layers += [Residual(body, _conv_norm(inputs, width, 1, 2) if stride == 2 else None), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, _pool(), nn.Linear(512, CLASSES))


def mobilenet_v2() -> nn.Module:
    layers, inputs = [_conv_norm(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, outputs, blocks, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            hidden = inputs * expansion
            expand = [_conv_norm(inputs, hidden, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
            depthwise = [_conv_norm(hidden, hidden, 3, stride, hidden), nn.ReLU6(inplace=True)]
            body = nn.Sequential(*expand, *depthwise, _conv_norm(hidden, outputs, 1))
            layers.append(Residual(body) if inputs == outputs else body)
            inputs = outputs
    layers += [_conv_norm(inputs, 1280, 1), nn.ReLU6(inplace=True)]
    return nn.Sequential(*layers, _pool(), nn.Dropout(0.2), nn.Linear(1280, CLASSES))


class ChannelNorm(nn.LayerNorm):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.gain = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.gain * self.mix(self.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def convnext_tiny() -> nn.Module:
    layers = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96)]
    for width, blocks in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)]
        layers += [ConvNextBlock(width) for _ in range(blocks)]
    return nn.Sequential(*layers, _pool(), nn.LayerNorm(768), nn.Linear(768, CLASSES))


def _two_convs(*widths: int) -> nn.Sequential:
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv3d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):  # type: ignore[misc]
    """Four levels of 32 to 256 channels, with max pooling down and transposed convolutions up."""

    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64, 128, 256)
        self.down = nn.ModuleList(_two_convs(inputs, width, width) for inputs, width in pairwise((1, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in widths[2::-1])
        self.merge = nn.ModuleList(_two_convs(2 * width, width, width) for width in widths[2::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for level in self.down[1:]:
            skips.append(level(nn.functional.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Borrowed(nn.Module):  # type: ignore[misc]
    """A library's model, as a function from one tensor to another."""

    def __init__(self, model: nn.Module, *others: Any) -> None:
        super().__init__()
        self.model, self.others = model, others

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, *self.others, return_dict=False)[0]


def diffusion_unet() -> nn.Module:
    """The shape of DDPM's network for CIFAR-10."""
    from diffusers import UNet2DModel

    down = ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"]
    up = [name.replace("Down", "Up") for name in reversed(down)]
    widths = (128, 256, 256, 256)
    model = UNet2DModel(
        32, down_block_types=down, up_block_types=up, block_out_channels=widths, attention_head_dim=None
    )
    return Borrowed(model, 500)


def hifi_gan() -> nn.Module:
    """A vocoder, from 80 mel bands to 256 samples a frame."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig(initializer_range=0.02))


def small_resnet() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}
    return Borrowed(
        ResNetForImageClassification(ResNetConfig(num_channels=1, layer_type="basic", num_labels=10, **sizes))
    )


def monai_unet() -> nn.Module:
    """As MONAI's tutorials configure it, with its default instance norms and PReLUs."""
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    from monai.losses import DiceLoss

    return DiceLoss(to_onehot_y=True, softmax=True)(logits, labels.unsqueeze(1))


def dqn() -> nn.Module:
    """For four frames of an Atari game."""
    layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 6))


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    batch: tuple[int, ...]
    targets: dict[str, float]  # the speed-ups that a training step should get
    classifies: bool = True  # or else it is trained on squared errors
    label_loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy  # if it does


NETWORKS = {
    "ResNet-18": Network(resnet18, (16, 3, 224, 224), {"enable": 1.8, "backend": 2.0}),
    "3-D U-Net": Network(UNet3d, (1, 1, 64, 64, 64), {"enable": 2.6, "backend": 3.0}),
    "MONAI U-Net": Network(monai_unet, (2, 1, 96, 96, 96), {"backend": 3.0}, label_loss=dice_loss),
    "MobileNetV2": Network(mobilenet_v2, (16, 3, 224, 224), {"enable": 1.25, "backend": 1.6}),
    "diffusion U-Net": Network(diffusion_unet, (8, 3, 32, 32), {"enable": 1.9, "backend": 2.1}, False),
    "HiFi-GAN": Network(hifi_gan, (4, 32, 80), {"enable": 1.5, "backend": 1.6}, False),
    "small ResNet": Network(small_resnet, (32, 1, 28, 28), {"enable": 1.15, "backend": 1.15}),
    "DQN": Network(dqn, (32, 4, 84, 84), {"backend": 1.15}, False),
    "ConvNeXt-T": Network(convnext_tiny, (8, 3, 224, 224), {"enable": 1.0, "backend": 1.0}),
}
