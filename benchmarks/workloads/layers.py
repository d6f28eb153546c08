"""The layers that the benchmark runs. Shapes are channels-first; a problem may turn them."""

from dataclasses import dataclass, replace
from typing import Literal

Shape = tuple[int, ...]
Kind = Literal["3x3", "depthwise", "other"]


def per_axis(value: int | Shape, rank: int) -> Shape:
    return (value,) * rank if isinstance(value, int) else value


def output_size(size: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Shape:
    axes = zip(size, kernel, stride, padding, dilation, strict=True)
    return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)


@dataclass(frozen=True)
class Conv:
    name: str
    kind: Kind
    x: Shape
    w: Shape
    stride: int | Shape = 1
    padding: int | Shape = 0
    dilation: int | Shape = 1
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def strides(self) -> Shape:
        return per_axis(self.stride, self.rank)

    @property
    def paddings(self) -> Shape:
        return per_axis(self.padding, self.rank)

    @property
    def dilations(self) -> Shape:
        return per_axis(self.dilation, self.rank)

    @property
    def y(self) -> Shape:
        return (self.x[0], self.w[0], *output_size(self.x[2:], self.w[2:], self.strides, self.paddings, self.dilations))


@dataclass(frozen=True)
class Unit(Conv):
    """A convolution, batch normalisation, an optional added input and ReLU."""

    residual: bool = False


@dataclass(frozen=True)
class Columns:
    """One volume [C, D, H, W] under a cubic kernel."""

    name: str
    x: Shape
    kernel: int
    stride: int
    padding: int

    @property
    def col(self) -> Shape:
        kernel = (self.kernel,) * 3
        positions = output_size(self.x[1:], kernel, (self.stride,) * 3, (self.padding,) * 3, (1, 1, 1))
        return (self.x[0], *kernel, *positions)


@dataclass(frozen=True)
class Prelu:
    """One slope per channel. It also gives the shape of a batch norm with a ReLU."""

    name: str
    x: Shape


@dataclass(frozen=True)
class Slice:
    name: str
    x: Shape
    bounds: tuple[tuple[int, int], ...]

    @property
    def y(self) -> Shape:
        return tuple(stop - start for start, stop in self.bounds)

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, stop) for start, stop in self.bounds)

    @property
    def margins(self) -> list[tuple[int, int]]:
        return [(start, size - stop) for size, (start, stop) in zip(self.x, self.bounds, strict=True)]


@dataclass(frozen=True)
class Norm:
    x: Shape
    act: str
    groups: int | None = None  # None for a batch norm

    def name_in(self, layout: str) -> str:
        kind = f"{self.groups} groups" if self.groups else "batch"
        return f"{list(self.x)} {kind} {self.act} {layout.removeprefix('channels_')}"


Layer = Conv | Columns | Prelu | Slice


def stretched(layer: Layer, factor: int, axis: int = 0) -> Layer:
    """With a longer axis, by default its batch. A slice takes the whole of that."""
    layer = replace(layer, x=(*layer.x[:axis], factor * layer.x[axis], *layer.x[axis + 1 :]))
    return replace(layer, bounds=((0, layer.x[0]), *layer.bounds[1:])) if isinstance(layer, Slice) else layer


CONVS = (
    Conv("resnet_stem", "other", (16, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    Conv("resnet_56", "3x3", (16, 64, 56, 56), (64, 64, 3, 3), padding=1),
    Conv("resnet_28", "3x3", (16, 128, 28, 28), (128, 128, 3, 3), padding=1),
    Conv("resnet_14", "3x3", (16, 256, 14, 14), (256, 256, 3, 3), padding=1),
    Conv("resnet_7", "3x3", (16, 512, 7, 7), (512, 512, 3, 3), padding=1),
    Conv("resnet_down", "other", (16, 128, 56, 56), (128, 128, 3, 3), stride=2, padding=1),
    Conv("resnet_expand", "other", (16, 64, 56, 56), (256, 64, 1, 1)),
    Conv("resnet_reduce", "other", (16, 1024, 14, 14), (256, 1024, 1, 1)),
    Conv("resnet_shortcut", "other", (16, 256, 56, 56), (512, 256, 1, 1), stride=2),
    Conv("resnext_grouped", "other", (16, 256, 28, 28), (256, 8, 3, 3), padding=1, groups=32),
    Conv("mobilenet_dw", "depthwise", (16, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144),
    Conv("mobilenet_dw_down", "depthwise", (16, 96, 112, 112), (96, 1, 3, 3), stride=2, padding=1, groups=96),
    Conv("convnext_dw7", "depthwise", (16, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96),
    Conv("x3d_dw", "depthwise", (2, 54, 16, 56, 56), (54, 1, 3, 3, 3), padding=1, groups=54),
    Conv("unet3d_input", "other", (2, 1, 64, 64, 64), (32, 1, 3, 3, 3), padding=1),
    Conv("unet3d_48", "3x3", (2, 32, 48, 48, 48), (32, 32, 3, 3, 3), padding=1),
    Conv("unet3d_16", "3x3", (2, 128, 16, 16, 16), (128, 128, 3, 3, 3), padding=1),
    Conv("unet3d_down", "other", (2, 32, 48, 48, 48), (64, 32, 3, 3, 3), stride=2, padding=1),
)


def _square(ins: int, outs: int, side: int, kernel: int = 1, stride: int = 1) -> Conv:
    name = f"{ins} to {outs} on {side}x{side}, {kernel}x{kernel} at stride {stride}"
    return Conv(name, "other", (16, ins, side, side), (outs, ins, kernel, kernel), stride, kernel // 2)


# 1x1 and strided layers from each stage of ResNet-50.
RESNET_50_DIRECT = (
    _square(64, 256, 56),
    _square(256, 64, 56),
    _square(256, 128, 56),
    _square(128, 128, 56, kernel=3, stride=2),
    _square(256, 512, 56, stride=2),
    _square(128, 512, 28),
    _square(512, 128, 28),
    _square(256, 256, 28, kernel=3, stride=2),
    _square(256, 1024, 14),
    _square(1024, 256, 14),
    _square(512, 512, 14, kernel=3, stride=2),
    _square(1024, 2048, 14, stride=2),
    _square(512, 2048, 7),
    _square(2048, 512, 7),
)

# Two of the strided layers of wav2vec2's feature encoder, on a second of sound.
WAV2VEC2_ENCODER = (
    Conv("512_3199_k3_s2", "other", (4, 512, 3199), (512, 512, 3), stride=2),
    Conv("512_199_k2_s2", "other", (4, 512, 199), (512, 512, 2), stride=2),
)

CONVS_AT_BATCH_1 = tuple(replace(layer, x=(1, *layer.x[1:])) for layer in CONVS)

TINY = Conv("tiny", "3x3", (1, 4, 8, 8), (4, 4, 3, 3), padding=1)

UNITS = (
    Unit("basic_56", "3x3", (16, 64, 56, 56), (64, 64, 3, 3), padding=1, residual=True),
    Unit("basic_14", "3x3", (16, 256, 14, 14), (256, 256, 3, 3), padding=1, residual=True),
    Unit("expand_56", "other", (16, 64, 56, 56), (256, 64, 1, 1), residual=True),
    Unit("reduce_28", "other", (16, 512, 28, 28), (128, 512, 1, 1)),
)

NORMS = (
    Norm((16, 64, 56, 56), "relu"),
    Norm((16, 144, 56, 56), "relu6"),
    Norm((16, 256, 14, 14), "relu"),
    Norm((16, 960, 7, 7), "hardswish"),
    Norm((1, 32, 64, 64, 64), "leaky_relu", groups=32),
    Norm((4, 128, 64, 64), "silu", groups=32),
    Norm((8, 256, 16, 16), "silu", groups=32),
    Norm((8, 192, 28, 28), "gelu", groups=8),
)

COLUMNS = (
    Columns("k3", (16, 48, 48, 48), kernel=3, stride=1, padding=1),
    Columns("k3_stride2", (32, 64, 64, 64), kernel=3, stride=2, padding=1),
    Columns("patches", (1, 192, 192, 192), kernel=16, stride=8, padding=0),
)

# Its rows are no whole number of a CPU's vectors, or of its cache lines.
SHORT_ROWS = Columns("short_rows", (6, 30, 30, 27), kernel=5, stride=1, padding=0)

PRELUS = (
    Prelu("vnet", (2, 32, 64, 64, 64)),
    Prelu("face", (64, 64, 56, 56)),
)

SLICES = (
    Slice("crop", (2, 32, 72, 72, 72), ((0, 2), (0, 32), (4, 68), (4, 68), (4, 68))),
    Slice("channel_split", (32, 56, 56, 232), ((0, 32), (0, 56), (0, 56), (116, 232))),
)
