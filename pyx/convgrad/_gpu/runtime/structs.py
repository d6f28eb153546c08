"""The C++ types that a kernel's argument is made of. Each can declare itself to the compiler, and pack a value.

Every leaf is one word of 8 bytes, so a struct has no padding, and its words lie in the order of its fields.
Pointers stay Views in what is packed, as their addresses change from call to call.
"""

import copy
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

from convgrad._gpu.runtime.views import View

Words: TypeAlias = list[bytes | View]
Constants: TypeAlias = Mapping[str, Any]  # a variant's macros, and within a template its parameter
Length: TypeAlias = int | str  # a number, or the name of a constant
Type: TypeAlias = "Leaf | Array | Struct"

pack_number = struct.Struct("q").pack
_ZERO = pack_number(0)


def _value_of(length: Length, constants: Constants) -> int:
    return constants[length] if isinstance(length, str) else length


class Leaf(NamedTuple):
    spelling: str
    to_word: Callable[[Any], bytes | View]

    def declare(self, name: str) -> str:
        return f"{self.spelling} {name}"

    def count_words(self, constants: Constants) -> int:
        return 1

    def pack(self, given: Any, constants: Constants) -> Words:
        return [self.to_word(given)]


NUMBER = Leaf("Number", pack_number)  # an int64, which a kernel reads as its Index
DOUBLE = Leaf("double", struct.Struct("d").pack)


def pointer(target: str) -> Leaf:
    """It is given as a View, or as None for a null pointer."""
    return Leaf(f"{target} *", lambda view: _ZERO if view is None else view)


class Array(NamedTuple):
    """It is given as a sequence. If that `may_be_short`, zeros follow it."""

    entry: Type
    length: Length
    may_be_short: bool = False

    def declare(self, name: str) -> str:
        return self.entry.declare(f"{name}[{self.length}]")

    def count_words(self, constants: Constants) -> int:
        return _value_of(self.length, constants) * self.entry.count_words(constants)

    def pack(self, given: Any, constants: Constants) -> Words:
        length = _value_of(self.length, constants)
        if len(given) > length or (len(given) < length and not self.may_be_short):
            raise TypeError(f"an array is given {len(given)} entries; expected {length}")
        words = [word for value in given for word in self.entry.pack(value, constants)]
        return words + [_ZERO] * ((length - len(given)) * self.entry.count_words(constants))


class Struct:
    """It is given as a dict with exactly its fields, or as None for zeros.

    With `to_fields`, it is given as something simpler, from which that function makes the dict.
    A struct without a name is declared in place, within the one that holds it.
    """

    def __init__(
        self, name: str = "", to_fields: Callable[[Any, Constants], dict[str, Any]] | None = None, /, **fields: Type
    ) -> None:
        self.name, self.fields, self._to_fields = name, fields, to_fields
        self._arrays: Length | None = None

    def of(self, arrays: Length) -> Self:
        """An instance of a struct that is a `template <int ARRAYS>`."""
        instance = copy.copy(self)
        instance.name, instance._arrays = f"{self.name}<{arrays}>", arrays
        return instance

    def constants_within(self, constants: Constants) -> Constants:
        return constants if self._arrays is None else {**constants, "ARRAYS": _value_of(self._arrays, constants)}

    def declare_fields(self) -> str:
        """Without the last semicolon."""
        return "; ".join(field.declare(name) for name, field in self.fields.items())

    def declare(self, name: str) -> str:
        return f"{self.name} {name}" if self.name else f"struct {{ {self.declare_fields()}; }} {name}"

    def count_words(self, constants: Constants) -> int:
        return sum(field.count_words(self.constants_within(constants)) for field in self.fields.values())

    def pack(self, given: Any, constants: Constants) -> Words:
        if given is None:
            return [_ZERO] * self.count_words(constants)
        constants = self.constants_within(constants)
        values = self._to_fields(given, constants) if self._to_fields else given
        if values.keys() != self.fields.keys():
            raise TypeError(
                f"{self.name or 'a struct'} is given the fields {list(values)}; expected {list(self.fields)}"
            )
        return [word for name, field in self.fields.items() for word in field.pack(values[name], constants)]
