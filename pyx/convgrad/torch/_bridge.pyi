from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

class Call:
    def __init__(
        self,
        name: str,
        *,
        stride: Sequence[int] = ...,
        padding: Sequence[int] = ...,
        dilation: Sequence[int] = ...,
        groups: int = ...,
        algorithm: str = ...,
        lengths: Sequence[int] = ...,
        mode: str = ...,
        momentum: float = ...,
        eps: float = ...,
        act: str | None = ...,
        slope: float = ...,
        padding_mode: str = ...,
    ) -> None: ...
    def __call__(self, *tensors: Tensor | None) -> None: ...

def signature_of(*values: object) -> bytes: ...
def unwatched(function: Callable[..., Any], is_watched: Callable[[], object]) -> Callable[..., Any]: ...
