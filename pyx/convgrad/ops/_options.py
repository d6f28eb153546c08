"""Reads options in all their spellings. The core checks their ranges."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from convgrad._activations import ACTIVATIONS
from convgrad._algorithms import ALGORITHMS
from convgrad._borders import MODES, NAMES, read_padding_mode
from convgrad.ops._types import Shape

Choice = TypeVar("Choice")
PerAxis: TypeAlias = int | tuple[int, ...]
Window: TypeAlias = tuple[PerAxis, PerAxis, PerAxis, PerAxis, bool]  # stride, dilation, before, after, same
ConvOptions: TypeAlias = tuple[Window, int, int, int, bool, int]  # then groups, layout, algorithm, accumulate, border

# The numbers are those of convgrad.h.
CHANNELS_FIRST = 0
CHANNELS_LAST = 1
_ACT_NAMES = {name: name for name in ACTIVATIONS}

_LAYOUTS = {
    **dict.fromkeys(("channels_first", "nc", "ncl", "nchw", "ncdhw"), CHANNELS_FIRST),
    **dict.fromkeys(("channels_last", "nlc", "nhwc", "ndhwc"), CHANNELS_LAST),
}

# Other libraries' names for borders.
_BORDERS = NAMES | {"zero": "zeros", "nearest": "edge", "mirror": "reflect"}
_PADDING_REMEDIES = {
    **{
        name: f'give the width here, and padding_mode="{mode}"; the fused unit has only zeros, so numpy.pad its x'
        for name, mode in _BORDERS.items()
    },
    "full": "give dilation * (kernel - 1) for each axis",
    "causal": "give the pair (dilation * (kernel - 1), 0) for each axis",
}


def shown(value: object) -> str:
    """A value for a message, however large it is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    return reprlib.repr(value)


def read_index(name: str, value: Any, expected: str = "an int") -> int:
    """An int of any size. A bool is refused, since it is nearly always a misplaced argument."""
    if not isinstance(value, (bool, np.bool_)):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is {shown(value)}; expected {expected}")


def read_int(name: str, value: Any, expected: str = "an int") -> int:
    """An int that fits in 64 bits."""
    number = value if type(value) is int else read_index(name, value, expected)
    if -(2**63) <= number < 2**63:
        return number
    raise ValueError(f"{name} is {shown(number)}, which is out of range; expected a magnitude under 2^63")


def is_sequence(value: object) -> bool:
    if isinstance(value, (tuple, list)):  # PyTorch 2.9 compiles this file, and cannot trace a union of types
        return True
    if isinstance(value, Sequence):
        return not isinstance(value, (str, bytes, bytearray))
    return getattr(value, "ndim", 0) > 0


def read_ints(name: str, value: Any) -> tuple[int, ...]:
    if not is_sequence(value):
        raise TypeError(f"{name} is {shown(value)}; expected a sequence of ints")
    entry_name = f"an entry of {name}"
    return tuple([read_int(entry_name, entry) for entry in value])


def read_shape(name: str, value: Any) -> Shape:
    shape = read_ints(name, value) if is_sequence(value) else (read_int(name, value, "a sequence of ints"),)
    if len(shape) > 64 or any(length < 0 for length in shape):
        raise ValueError(f"{name} is {shape}; expected at most 64 lengths, none of them negative")
    return shape


def read_per_axis(name: str, value: Any, axes: int) -> PerAxis:
    if type(value) is int or not is_sequence(value):
        return read_int(name, value, "an int, or one per spatial axis")
    if len(value) != axes:
        raise ValueError(f"{name} is {shown(value)}; expected an int, or {axes} of them, one per spatial axis")
    return read_ints(name, value)


def read_lengths(name: str, value: Any, axes: int) -> Shape:
    lengths = read_per_axis(name, value, axes)
    return lengths if isinstance(lengths, tuple) else (lengths,) * axes


def read_window(axes: int, stride: Any, padding: Any, dilation: Any, owner: str = "") -> Window:
    if _are_plain(axes, stride, padding, dilation):
        return stride, dilation, padding, padding, False
    before, after, same = _read_padding(owner + "padding", padding, axes)
    stride = read_per_axis(owner + "stride", stride, axes)
    return stride, read_per_axis(owner + "dilation", dilation, axes), before, after, same


def _are_plain(axes: int, *options: Any) -> bool:
    """Whether each is a modest Python int, or a tuple of one per axis: the usual spellings, which need no reading."""
    for option in options:
        entries = option if type(option) is tuple and len(option) == axes else (option,)
        for entry in entries:
            if type(entry) is not int or not 0 <= entry < 2**30:
                return False
    return True


def _read_padding(name: str, padding: Any, axes: int) -> tuple[PerAxis, PerAxis, bool]:
    if isinstance(padding, str):
        if padding.lower() in ("valid", "same"):
            return 0, 0, padding.lower() == "same"
        if remedy := _PADDING_REMEDIES.get(padding.lower()):
            raise ValueError(f'{name} is {shown(padding)}; expected widths, "valid" or "same": {remedy}')
    elif not is_sequence(padding):
        everywhere = read_int(name, padding, 'an int, a sequence, "valid" or "same"')
        return everywhere, everywhere, False
    elif len(padding) == axes and all(map(is_sequence, padding)):
        if all(len(pair) == 2 for pair in padding):
            before, after = zip(*(read_ints(name, pair) for pair in padding), strict=True)
            return before, after, False
    elif len(padding) in (axes, 2 * axes) and not any(map(is_sequence, padding)):
        flat = read_ints(name, padding)
        return (flat, flat, False) if len(flat) == axes else (flat[::2], flat[1::2], False)
    raise ValueError(
        f"{name} is {shown(padding)}; expected an int, {axes} ints, {axes} (before, after) pairs, "
        f'{2 * axes} ints for those pairs, "valid" or "same"'
    )


def read_layout(layout: Any, name: str = "layout") -> int:
    expected = '"channels_first", "channels_last", NC, NCL, NCHW, NCDHW, NLC, NHWC or NDHWC'
    if not isinstance(layout, str):
        raise TypeError(f"{name} is {shown(layout)}; expected {expected}")
    code = _LAYOUTS.get(layout.lower())
    if code is None:
        raise ValueError(f"{name} is {shown(layout)}; expected {expected}")
    return code


def read_choice(name: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    try:
        return choices[value]
    except (KeyError, TypeError):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {shown(value)}; expected one of {', '.join(map(repr, choices))}") from None


def read_act(value: Any) -> str | None:
    """The activation's name in ACTIVATIONS."""
    return read_choice("act", value, _ACT_NAMES)


def read_flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if isinstance(value, (np.bool_, int, np.integer)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} is {shown(value)}; expected True or False")


def read_float(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, (bool, np.bool_, str, bytes, np.complexfloating)):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{name} is {shown(value)}; expected a finite number") from None
        except (TypeError, ValueError):
            pass
    raise TypeError(f"{name} is {shown(value)}; expected a real number")


def count_spatial_axes(name: str, shape: Shape) -> int:
    if 3 <= len(shape) <= 5:
        return len(shape) - 2
    message = f"{name} has shape {shape}; expected a batch, a channel and 1 to 3 spatial axes"
    if len(shape) < 3:
        message += f": a bare image goes in as {name}[None, None], or with channels last as {name}[None, ..., None]"
    raise ValueError(message)


def read_border(padding_mode: Any) -> int:
    return 0 if type(padding_mode) is str and padding_mode == "zeros" else MODES.index(read_padding_mode(padding_mode))


def read_conv_options(
    axes: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    layout: Any,
    algorithm: Any,
    accumulate: bool,
    mode: Any,
) -> ConvOptions:
    return (
        read_window(axes, stride, padding, dilation),
        read_int("groups", groups),
        read_layout(layout),
        read_choice("algorithm", algorithm, ALGORITHMS),
        accumulate,
        read_border(mode),
    )
