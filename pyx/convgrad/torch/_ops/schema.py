"""Between an operator's records and flat lists of arguments, such as ``torch.library`` wants."""

from collections.abc import Iterator, Sequence
from typing import Any, get_type_hints

from torch import Tensor

from convgrad.torch._tensors import Ints

Names = Sequence[str]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    Ints: "SymInt[]",
    float: "float",
    str: "str",
    str | None: "str?",
    Names: "str[]",
}


class Schema:
    """The schema of a type of named tuple. A field has one of the types above, or is itself such a record."""

    def __init__(self, record_type: Any) -> None:
        self._make = record_type._make
        self._nested: list[Schema | None] = []  # for each field
        self.parameters: list[tuple[str, str]] = []  # the type and the name of each flat argument
        for name, annotation in get_type_hints(record_type).items():
            nested = None if annotation in _SCHEMA_TYPES else Schema(annotation)
            self._nested.append(nested)
            if nested is None:
                self.parameters.append((_SCHEMA_TYPES[annotation], name))
            else:
                self.parameters += [(kind, f"{name}_{inner}") for kind, inner in nested.parameters]

    def flatten(self, record: Any) -> list[Any]:
        arguments = []
        for value, nested in zip(record, self._nested, strict=True):
            arguments += [value] if nested is None else nested.flatten(value)
        return arguments

    def read(self, arguments: Iterator[Any]) -> Any:
        """Undoes `flatten`, taking as many arguments as that gave."""
        return self._make([next(arguments) if nested is None else nested.read(arguments) for nested in self._nested])
