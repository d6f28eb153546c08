"""One timed call (an operation on a layer, in a type and a layout): what it reads, and what it must cost."""

from dataclasses import dataclass
from math import prod

from benchmarks.workloads.layers import Columns, Conv, Layer, Prelu, Shape, Slice, Unit

OPERATIONS = ("conv", "conv_grad", "resnet_unit", "resnet_unit_grad", "vol2col", "col2vol", "prelu_grad", "slice_grad")
LAYOUTS = ("channels_first", "channels_last")
ITEM_SIZES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2}
MIB = 2**20


@dataclass(frozen=True)
class Case:
    operation: str
    layer: Layer
    layout: str = "channels_first"
    dtype: str = "float32"
    wrt: tuple[str, ...] = ("x", "w")  # of conv_grad
    algorithm: str = "auto"  # of convgrad's conv and conv_grad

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
        passes = len(self.wrt) if self.operation.endswith("_grad") else 1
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
                passes = len(self.wrt) if self.operation == "conv_grad" else 1
                elements = passes * (prod(conv.x) + prod(conv.w)) + prod(conv.y)
                if self.operation == "conv" or "w" in self.wrt:
                    elements -= _skipped_by_stride(conv)
            case Columns() as columns:
                elements = prod(columns.x) + prod(columns.col)
            case Prelu() as prelu:
                elements = 3 * prod(prelu.x)
            case Slice() as sliced:
                elements = prod(sliced.x) + prod(sliced.y)
        return elements * ITEM_SIZES[self.dtype]

    def memory_bound(self, threads: int) -> int:
        """The extra memory that convgrad's contract allows."""
        filter_size = prod(self.layer.w) if isinstance(self.layer, Conv) else 0
        return 64 * MIB + 4 * MIB * threads + 16 * filter_size * max(ITEM_SIZES[self.dtype], 4)


def _skipped_by_stride(conv: Conv) -> int:
    axes = zip(conv.x[2:], conv.w[2:], conv.y[2:], strict=True)
    return prod(conv.x) - prod(conv.x[:2]) * prod(min(size, taps * outputs) for size, taps, outputs in axes)
