from collections.abc import Hashable, Sequence
from typing import Any

from convgrad._gpu.runtime.launches import Launches

plans: dict[Hashable, Launches]

class PlanExecution:
    launches: Launches | None
    def __init__(self, options: Hashable, read: Sequence[Any], written: Sequence[Any]) -> None: ...
    def run(self) -> None: ...
