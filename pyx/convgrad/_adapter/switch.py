"""The switch behind each adapter's `enable`, `disable` and `is_enabled`."""

import os
import threading
import weakref
from collections.abc import Callable

from convgrad._algorithms import ALGORITHMS


def expect_algorithm(algorithm: object) -> None:
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        error = ValueError if isinstance(algorithm, str) else TypeError
        raise error(f'algorithm is {algorithm!r}; expected "auto", "direct" or "fast"')


class Switch:
    """The algorithm that a framework runs on in the whole process, or None. `apply` makes a change take effect."""

    def __init__(self, apply: Callable[[str | None], None]) -> None:
        self.algorithm: str | None = None
        self._apply, self._lock = apply, threading.RLock()
        self._changes: list[weakref.ref[Change]] = []  # that may yet be undone, oldest first
        os.register_at_fork(before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._forked)

    def enable(self, algorithm: str) -> "Change":
        expect_algorithm(algorithm)
        return self._change(algorithm)

    def disable(self) -> None:
        self._change(None)

    @property
    def is_enabled(self) -> bool:
        return self.algorithm is not None

    def _change(self, algorithm: str | None) -> "Change":
        with self._lock:
            change = Change(self, self.algorithm)
            self._set(algorithm)
            self._changes = [weakref.ref(each) for each in (*self._live_changes(), change)]
        return change

    def undo(self, change: "Change") -> None:
        """Blocks of several threads end in any order. One that ends under a later one leaves the switching to that."""
        with self._lock:
            changes = self._live_changes()
            later = changes[changes.index(change) + 1 :] if change in changes else []
            self._changes = [weakref.ref(each) for each in changes if each is not change]
            # Another thread's change may be about to enter its block.
            successor = next((each for each in later if each.is_entered or each.thread != change.thread), None)
            if successor:
                successor.previous = change.previous
            else:
                self._set(change.previous)

    def _set(self, algorithm: str | None) -> None:
        if algorithm != self.algorithm:
            self._apply(algorithm)
            self.algorithm = algorithm

    def _live_changes(self) -> list["Change"]:
        return [change for each in self._changes if (change := each())]

    def _forked(self) -> None:
        """The other threads' blocks never end in a child."""
        self._changes = [weakref.ref(each) for each in self._live_changes() if each.thread == threading.get_ident()]
        self._lock.release()


class Change:
    """In a ``with`` statement, it is undone when the block ends."""

    def __init__(self, switch: Switch, previous: str | None) -> None:
        self.previous, self.thread, self.is_entered, self._switch = previous, threading.get_ident(), False, switch

    def __enter__(self) -> None:
        self.is_entered = True

    def __exit__(self, *_exception: object) -> None:
        self._switch.undo(self)
