"""An operation on a layer, in a type and a layout: what it reads, and what it must cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from benchmarks.workloads.layers import Columns, Conv, Layer, Prelu, Shape, Slice, Unit

LAYOUTS = ("channels_first", "channels_last")
ITEM_SIZES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2}
MIB = 2**20
# Of the norm of a result's error, over the result's own.
TOLERANCES = {"float64": 1e-11, "float32": 1e-3, "float16": 5e-3, "bfloat16": 3e-2}
MASK_TOLERANCE = 2e-2  # rounding flips a few bits of a ReLU mask, and each flip is a whole term of the gradient


@dataclass(frozen=True)
class Problem:
    operation: str
    layer: Layer
    layout: str = "channels_first"
    dtype: str = "float32"
    algorithm: str = "auto"  # of convgrad's conv and conv_grad

    @property
    def name(self) -> str:
        if isinstance(self.layer, Slice):
            return self.layer.name
        return f"{self.layer.name} {self.layout.removeprefix('channels_')}"

    @property
    def tolerance(self) -> float:
        return MASK_TOLERANCE if self.operation == "resnet_unit_grad" else TOLERANCES[self.dtype]

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"

    @property
    def kind(self) -> str:
        return self.layer.kind if isinstance(self.layer, Conv) else ""

    def _turned(self, shape: Shape, channel_axis: int = 1) -> Shape:
        if not self.channels_last:
            return shape
        return (*shape[:channel_axis], *shape[channel_axis + 1 :], shape[channel_axis])

    def operand_shapes(self) -> dict[str, Shape]:
        """The shapes of the C-contiguous operands. Filters are [C_out, C_in / groups, *kernel] in both layouts."""
        match self.layer:
            case Conv() as conv:
                shapes = {"x": self._turned(conv.x), "w": conv.w}
                if isinstance(conv, Unit):
                    shapes |= {"scale": conv.w[:1], "bias": conv.w[:1]}
                    shapes |= {"z": self._turned(conv.y)} if conv.residual else {}
                return shapes | ({"dy": self._turned(conv.y)} if self.operation.endswith("_grad") else {})
            case Columns() as columns:
                return {"x": self._turned(columns.x, 0)} if self.operation == "vol2col" else {"col": columns.col}
            case Prelu() as norm if self.operation == "normalize":
                return {"x": self._turned(norm.x), "scale": norm.x[1:2], "bias": norm.x[1:2]}
            case Prelu() as prelu:
                return {"x": self._turned(prelu.x), "alpha": prelu.x[1:2], "dy": self._turned(prelu.x)}
            case Slice() as sliced:
                return {"dy": sliced.y}

    @property
    def flops(self) -> int:
        """Of the direct method, so Winograd can pass 100% of the peak."""
        if not isinstance(self.layer, Conv):
            return 0
        passes = 2 if self.operation.endswith("_grad") else 1
        return passes * 2 * prod(self.layer.y) * prod(self.layer.w[1:])

    @property
    def moved_bytes(self) -> int:
        """The least traffic: each array once, but for those that batch statistics force through twice."""
        match self.layer:
            case Unit() as unit:
                x, w, y = prod(unit.x), prod(unit.w), prod(unit.y)
                elements = x + w + 3 * y if self.operation == "resnet_unit" else 2 * x + 2 * w + 4 * y
                elements += unit.residual * y
            case Conv() as conv:
                passes = 2 if self.operation == "conv_grad" else 1
                elements = passes * (prod(conv.x) + prod(conv.w)) + prod(conv.y) - _skipped_by_stride(conv)
            case Columns() as columns:
                elements = prod(columns.x) + prod(columns.col)
            case Prelu() as prelu:
                elements = 3 * prod(prelu.x)
            case Slice() as sliced:
                elements = prod(sliced.x) + prod(sliced.y)
        return elements * ITEM_SIZES[self.dtype]

    @property
    def saved_bytes(self) -> int:
        """What the fused unit keeps between its passes, which is not extra memory."""
        if not isinstance(self.layer, Unit):
            return 0
        outputs = prod(self.layer.y)
        images = 2 if self.operation == "resnet_unit_grad" else 1  # the convolution's result, and then y too
        return images * outputs * ITEM_SIZES[self.dtype] + outputs // 8  # the ReLU's mask has a bit for each

    def memory_bound(self, threads: int) -> int:
        """The extra memory that convgrad's contract allows."""
        filter_size = prod(self.layer.w) if isinstance(self.layer, Conv) else 0
        return 64 * MIB + 4 * MIB * threads + 16 * filter_size * max(ITEM_SIZES[self.dtype], 4)


def problems_of(
    operation: str, layers: Iterable[Layer], dtype: str = "float32", layouts: tuple[str, ...] = LAYOUTS
) -> list[Problem]:
    """Each layer in each layout. A slice knows no channels, so it comes once."""
    return [
        Problem(operation, layer, layout, dtype)
        for layer in layers
        for layout in (LAYOUTS[:1] if isinstance(layer, Slice) else layouts)
    ]


def _skipped_by_stride(conv: Conv) -> int:
    axes = zip(conv.x[2:], conv.w[2:], conv.y[2:], strict=True)
    return prod(conv.x) - prod(conv.x[:2]) * prod(min(size, taps * outputs) for size, taps, outputs in axes)
