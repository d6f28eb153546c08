"""Type aliases for the public signatures."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

ArrayInput: TypeAlias = ArrayLike | SupportsDLPack
Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | NDArray[np.integer[Any]]
Padding: TypeAlias = Ints | Sequence[Sequence[SupportsIndex]] | str
# Not Sequence[str], which one name would match too.
Names: TypeAlias = tuple[str, ...] | list[str]
Outs: TypeAlias = Sequence[Array | None]


class ConvKeywords(TypedDict, total=False):
    """What the overloads of a function have in common."""

    stride: Ints
    padding: Padding
    dilation: Ints
    groups: int
    layout: str
    algorithm: str
