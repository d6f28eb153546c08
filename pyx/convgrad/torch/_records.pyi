from collections.abc import Callable, Sequence
from typing import Any

class RecordReader:
    def __init__(self, record_type: type[tuple[Any, ...]], names: Sequence[str | None]) -> None: ...
    def __call__(self, values: Sequence[Any]) -> Any: ...

class WithNewResults:
    def __init__(
        self,
        kernel: Callable[[Any, Any], None],
        result_type: type[tuple[Any, ...]],
        allocators: dict[str, Callable[[], Any]],
    ) -> None: ...
    def __call__(self, inputs: tuple[Any, ...]) -> Any: ...
