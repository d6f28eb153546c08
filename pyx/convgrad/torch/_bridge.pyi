from collections.abc import Callable, Collection
from typing import Any

class Kernel:
    def __init__(
        self,
        name: str,
        input_type: type[tuple[Any, ...]],
        result_type: type[tuple[Any, ...]],
        *,
        conv: Any = ...,
        shortcut: Any = ...,
        columns: Any = ...,
        norm: Any = ...,
        norm_groups: int = ...,
        ignored: Collection[str] = ...,
    ) -> None: ...
    def __call__(self, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None: ...

def signature_of(*values: object) -> bytes | None: ...
def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]: ...
