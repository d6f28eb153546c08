"""What the adapters' `enable` and `disable` share."""

import threading
from collections.abc import Callable
from typing import NamedTuple


def expect_algorithm(algorithm: object) -> None:
    if not isinstance(algorithm, str) or algorithm not in ("auto", "direct"):
        error = ValueError if isinstance(algorithm, str) else TypeError
        raise error(f'algorithm is {algorithm!r}; expected "auto" or "direct"')


class Setting:
    """The algorithm that a framework runs on in the whole process, or None. `apply` makes a change take effect."""

    def __init__(self, apply: Callable[[str | None], None]) -> None:
        self.algorithm: str | None = None
        self._apply, self._lock = apply, threading.RLock()

    def switch(self, algorithm: str | None) -> "Undo":
        with self._lock:
            previous = self.algorithm
            if algorithm != previous:
                self._apply(algorithm)
                self.algorithm = algorithm
        return Undo(self, previous)


class Undo(NamedTuple):
    """In a ``with`` statement, it switches back when the block ends."""

    setting: Setting
    algorithm: str | None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_exception: object) -> None:
        self.setting.switch(self.algorithm)
