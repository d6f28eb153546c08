"""Counts and times the calls that convgrad was offered."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from convgrad.torch._private import next_node_number, nodes_since

Shapes = tuple[tuple[int, ...], ...]

_SHOWN_TENSORS = 3
_TAKEN_NODES = ("Convolution", "BatchNorm", "GroupNorm", "Prelu")  # in the names of the gradients that convgrad has
_open_reports: list["Report"] = []
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Clock(threading.local):
    counted = 0.0  # the seconds that this thread's calls have taken so far


_clock = _Clock()


class Entry(NamedTuple):
    """The calls of one operator on one set of shapes that went the same way."""

    operator: str
    shapes: Shapes
    reason: str | None
    """Why they were left to PyTorch. None if they ran on convgrad."""
    calls: int
    seconds: float
    """In all, less that of any listed calls that they made."""


class Report:
    """What `report` returns. ``print`` shows it as a table."""

    def __init__(self) -> None:
        self._totals: dict[tuple[Any, ...], tuple[int, float]] = {}

    def __enter__(self) -> Self:
        _open_reports.append(self)
        return self

    def __exit__(self, *_exception: object) -> None:
        _open_reports.remove(self)

    def _add(self, key: tuple[Any, ...], seconds: float) -> None:
        with _lock:
            calls, total = self._totals.get(key, (0, 0.0))
            self._totals[key] = calls + 1, total + seconds

    @property
    def entries(self) -> list[Entry]:
        """The longest first."""
        with _lock:
            entries = [Entry._make(key + totals) for key, totals in self._totals.items()]
        return sorted(entries, key=lambda entry: -entry.seconds)

    def __str__(self) -> str:
        entries, lines = self.entries, []
        for title, left in ("On convgrad", False), ("Left to PyTorch", True):
            chosen = [entry for entry in entries if (entry.reason is not None) == left]
            calls, seconds = sum(entry.calls for entry in chosen), sum(entry.seconds for entry in chosen)
            lines.append(f"{title}: {calls} call{'s' * (calls != 1)}, {1e3 * seconds:.2f} ms")
            for entry in chosen:
                shapes = " ".join(str(list(shape)) for shape in entry.shapes)
                line = f"{entry.calls:7} {1e3 * entry.seconds:10.2f} ms  {entry.operator}  {shapes}"
                lines.append(f"{line}: {entry.reason}" if left else line)
        return "\n".join(lines)


def report() -> Report:
    """List the calls that run on convgrad within a ``with`` block, and those that it leaves to PyTorch.

    It covers every thread, and `enable`, the compiler's backend, `accelerate` and this module's functions alike. The
    result prints as a table. Its ``entries`` are named tuples of ``operator``, ``shapes``, ``reason`` (None for calls
    that ran on convgrad), ``calls`` and ``seconds``.
    """
    return Report()


def is_reporting() -> bool:
    return bool(_open_reports)


class _Stopwatch:
    """Times one call, less the listed calls that it makes."""

    def __init__(self) -> None:
        self._counted, self._start = _clock.counted, time.perf_counter()

    @property
    def saw_listed_calls(self) -> bool:
        return _clock.counted != self._counted

    def enter(self, operator: str, shapes: Shapes, reason: str | None) -> None:
        seconds = time.perf_counter() - self._start
        inner, _clock.counted = _clock.counted - self._counted, self._counted + seconds
        for each in tuple(_open_reports):
            each._add((operator, shapes, reason), seconds - inner)


def _shapes_of(arguments: Sequence[Any]) -> Shapes:
    tensors = [value for value in arguments if isinstance(value, Tensor) and not value.is_nested]
    return tuple([tuple(tensor.shape) for tensor in tensors[:_SHOWN_TENSORS]])


def recorded(operator: str, reason: str | None, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """``run(*arguments)``, entered in the open reports unless it fails."""
    if not _open_reports:
        return run(*arguments)
    stopwatch = _Stopwatch()
    results = run(*arguments)
    stopwatch.enter(operator, _shapes_of(arguments), reason)
    return results


def left_with_gradient(operator: str, reason: str, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`recorded`, for a call that is handed back above autograd. Its gradient is entered when that runs.

    Either is left out if it has made listed calls, as under `enable`: those tell where it really ran.
    """
    stopwatch, first_node = _Stopwatch(), next_node_number()
    result = run(*arguments)
    if _open_reports and not stopwatch.saw_listed_calls:
        stopwatch.enter(operator, _shapes_of(arguments), reason)
    for node in nodes_since(first_node, [result]):
        if any(name in node.name() for name in _TAKEN_NODES):
            kind, space, steps = operator.partition(" ")
            _time_node(node, f"{kind}_grad{space}{steps}", _shapes_of(arguments), reason)
    return result


def _time_node(node: Any, operator: str, shapes: Shapes, reason: str) -> None:
    running: list[_Stopwatch] = []

    def stop(*_gradients: object) -> None:
        if not (stopwatch := running.pop()).saw_listed_calls:
            stopwatch.enter(operator, shapes, reason)

    node.register_prehook(lambda _gradients: running.append(_Stopwatch()))
    node.register_hook(stop)
