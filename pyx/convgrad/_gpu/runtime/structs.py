"""Packs a kernel's argument by name, in the layout that its source declares. Every leaf has 8 bytes.

A struct is a dict with exactly its fields, or None for zeros, and an array is a sequence. A pointer, an Image and a
Vector are given as a View, and a Divisor as its value. Pointers stay Views in the result, as their addresses change
from call to call.
"""

import functools
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from convgrad._gpu.runtime.sources import text_with_headers
from convgrad._gpu.runtime.views import View, kind_of

_FIELD = re.compile(r"\s*(?:struct \{(?P<body>.*?)\}|(?:const |unsigned )*(?P<type>[\w<>]+)) (?P<names>[^;(]+);", re.S)

Words: TypeAlias = list[bytes | View]


class Layout(NamedTuple):
    size: int
    pack: Callable[[Any], Words]


pack_number = struct.Struct("q").pack
_POINTER = Layout(8, lambda view: [bytes(8) if view is None else view])
_LEAVES = {
    "Number": Layout(8, lambda value: [pack_number(value)]),
    "double": Layout(8, lambda value: [struct.pack("d", value)]),
}


def _divisor(value: int, bits: int) -> dict[str, int]:
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << bits) // value + 1
    return dict(value=value, multiplier=multiplier - (multiplier >> 63 << 64), shift=shift)


def _image(view: View) -> dict[str, Any]:
    return dict(data=view, batch_step=view.steps[0], channel_step=view.steps[1], step=view.steps[2:])


def _vector(view: View) -> dict[str, Any]:
    return dict(data=view, kind=kind_of(view.dtype), step=view.steps[0])


def _struct(name: str, fields: dict[str, Layout], spell_out: Callable[[Any], Any] | None = None) -> Layout:
    size, packers = sum(field.size for field in fields.values()), [(key, field.pack) for key, field in fields.items()]

    def pack(given: Any) -> Words:
        if given is None:
            return [bytes(size)]
        values = spell_out(given) if spell_out else given
        if values.keys() != fields.keys():
            raise TypeError(f"{name} is given the fields {list(values)}; expected {list(fields)}")
        return [word for key, pack_field in packers for word in pack_field(values[key])]

    return Layout(size, pack)


def _array(name: str, entry: Layout, length: int, may_be_short: bool) -> Layout:
    def pack(given: Any) -> Words:
        if len(given) > length or (len(given) < length and not may_be_short):
            raise TypeError(f"{name} is given {len(given)} entries; expected {length}")
        return [*(word for value in given for word in entry.pack(value)), bytes((length - len(given)) * entry.size)]

    return Layout(length * entry.size, pack)


def _read_fields(source: str, body: str, constants: dict[str, Any]) -> dict[str, Layout]:
    """The fields at the start of `body`. Methods come after them."""
    fields = {}
    while declaration := _FIELD.match(body):
        body = body[declaration.end() :]
        for pointer, name, length in re.findall(r"(\*?)(\w+)(?:\[(\w+)\])?", declaration["names"]):
            if declaration["body"]:
                field = _struct(name, _read_fields(source, declaration["body"], constants))
            else:
                field = _POINTER if pointer else _read_type(source, declaration["type"], constants)
            if length:
                field = _array(name, field, int(constants.get(length, length)), may_be_short=length == "MOST_AXES")
            fields[name] = field
    return fields


def _read_type(source: str, spelling: str, constants: dict[str, Any]) -> Layout:
    if spelling in _LEAVES:
        return _LEAVES[spelling]
    name, _, argument = spelling.rstrip(">").partition("<")
    ((parameter, body),) = re.findall(rf"^(?:template <int (\w+)> )?struct {name} \{{(.*?)^\}};", source, re.S | re.M)
    constants = constants | {parameter: constants.get(argument, argument)}
    divisor = functools.partial(_divisor, bits=constants["INDEX_BITS"])
    spellers: dict[str, Callable[[Any], Any]] = {"Divisor": divisor, "Image": _image, "Vector": _vector}
    return _struct(name, _read_fields(source, body, constants), spellers.get(name))


@functools.cache
def layout_of(sources: Path, file: str, kernel: str, defines: tuple[tuple[str, Any], ...]) -> Layout:
    source, constants = re.sub(r" *//.*", "", text_with_headers(sources, file)), dict(defines)
    for first, later in re.findall(r"enum \{ \w+ = (\d+), (.*?) \}", source):
        constants |= {name: value for value, name in enumerate(later.split(", "), int(first) + 1)}
    (name,) = re.findall(rf"\b{kernel}\(ARGUMENTS (\w+) ", source)
    return _read_type(source, name, constants)
