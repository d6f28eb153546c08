from typing import Any, Protocol, TypeAlias

from numpy import dtype
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Ints: TypeAlias = tuple[int, ...]
_PerAxis: TypeAlias = int | _Ints
# stride, dilation, before, after, same
_Window: TypeAlias = tuple[_PerAxis, _PerAxis, _PerAxis, _PerAxis, bool]
# window, groups, layout, algorithm, accumulate
_ConvOptions: TypeAlias = tuple[_Window, int, int, int, bool]
# window, axes, layout, accumulate
_ColumnsOptions: TypeAlias = tuple[_Window, int, int, bool]
# mode, layout, accumulate
_PreluOptions: TypeAlias = tuple[int, int, bool]
# momentum, eps, mode, relu, layout, algorithm
_UnitOptions: TypeAlias = tuple[float, float, int, bool, int, int]
# shape, strides in elements, dtype
_Outline: TypeAlias = tuple[_Ints, _Ints, dtype[Any]]

class _Branch(Protocol):
    window: _Window
    groups: int
    x: _Array
    w: _Array
    scale: _Array
    bias: _Array | None
    running_mean: _Array | None
    running_var: _Array | None
    conv: _Array | None
    mean: _Array | None
    invstd: _Array | None
    dx: _Array | None
    dw: _Array | None
    dscale: _Array | None
    dbias: _Array | None

def conv_shape(x: _Array | _Ints, w: _Array | _Ints, options: _ConvOptions) -> _Ints: ...
def conv_transpose_shape(y: _Array, w: _Array, size: _Ints | None, options: _ConvOptions) -> _Ints: ...
def vol2col_shape(vol: _Array, kernel: _Ints, options: _ColumnsOptions) -> _Ints: ...
def col2vol_shape(col: _Array, size: _Ints, options: _ColumnsOptions) -> _Ints: ...
def conv_plans(
    x: _Outline, w: _Outline, dy: _Outline, dx: _Outline, dw: _Outline, options: _ConvOptions
) -> list[dict[str, Any]]: ...
def conv(x: _Array, w: _Array, bias: _Array | None, y: _Array, options: _ConvOptions) -> None: ...
def conv_transpose(
    y: _Array, w: _Array, size: _Ints | None, bias: _Array | None, x: _Array, options: _ConvOptions
) -> None: ...
def conv_grad(
    x: _Array | _Ints,
    w: _Array | _Ints,
    dy: _Array,
    dx: _Array | None,
    dw: _Array | None,
    dbias: _Array | None,
    options: _ConvOptions,
) -> None: ...
def vol2col(vol: _Array, kernel: _Ints, col: _Array, options: _ColumnsOptions) -> None: ...
def col2vol(col: _Array, size: _Ints, vol: _Array, options: _ColumnsOptions) -> None: ...
def slice_grad(dy: _Array, dx: _Array, start: _Ints, step: _Ints, accumulate: bool) -> None: ...
def prelu(x: _Array, alpha: _Array, y: _Array, options: _PreluOptions) -> None: ...
def prelu_grad(
    x: _Array, alpha: _Array, dy: _Array, dx: _Array | None, dalpha: _Array | None, options: _PreluOptions
) -> None: ...
def resnet_unit(
    main: _Branch, shortcut: _Branch | None, z: _Array | None, y: _Array, mask: _Array | None, options: _UnitOptions
) -> None: ...
def resnet_unit_grad(
    main: _Branch,
    shortcut: _Branch | None,
    mask: _Array | None,
    dy: _Array,
    dz: _Array | None,
    options: _UnitOptions,
    accumulate: bool,
) -> None: ...
