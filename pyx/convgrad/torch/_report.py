"""Lists PyTorch's calls in the adapters' report."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from convgrad._adapter.records import Shapes
from convgrad._adapter.report import Recorder, Report, Stopwatch
from convgrad.torch._private import next_node_number, nodes_since

_SHOWN_TENSORS = 3
_LISTED_NODES = ("Convolution", "BatchNorm", "GroupNorm", "Prelu")  # in the names of the gradients that convgrad has

recorder = Recorder("PyTorch")
open_reports = recorder.open_reports  # while there are none, a call can skip this module


def report(*, compare: bool = False) -> Report:
    """List the calls that run on convgrad within a ``with`` block, and those that it leaves to PyTorch.

    It covers every thread, and `enable`, the compiler's backend, `accelerate` and this module's functions alike. The
    result prints as a table. Its ``entries`` are named tuples of ``operator``, ``shapes``, ``reason`` (None for calls
    that ran on convgrad), ``calls`` and ``seconds``.

    With `compare`, a sample of the calls under `enable` is repeated with convgrad and without, which changes no
    result. ``comparisons`` then has named tuples of ``operator``, ``shapes``, ``calls``, ``seconds``,
    ``framework_seconds``, the relative ``difference`` of the results, and ``overhead_seconds``.
    """
    return Report(recorder, compare)


def recorded(operator: str, reason: str | None, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """``run(*arguments)``, listed in the open reports unless it fails. `reason` is None if `run` is convgrad's."""
    if not open_reports or recorder.this_thread.is_comparing:
        return run(*arguments)
    stopwatch = Stopwatch(recorder)
    results = run(*arguments)
    stopwatch.record(operator, shapes_of(arguments), reason)
    return results


def recorded_with_gradient(operator: str, reason: str, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`recorded`, for a call that falls back to PyTorch above autograd. Its gradient is listed when that runs.

    Either is left out if it has made listed calls, as under `enable`: those tell where it really ran.
    """
    stopwatch, first_node = Stopwatch(recorder), next_node_number()
    result = run(*arguments)
    if open_reports and not stopwatch.saw_listed_calls:
        stopwatch.record(operator, shapes_of(arguments), reason)
    for node in nodes_since(first_node, [result]):
        if any(name in node.name() for name in _LISTED_NODES):
            kind, space, steps = operator.partition(" ")
            _time_node(node, f"{kind}_grad{space}{steps}", shapes_of(arguments), reason)
    return result


def shapes_of(arguments: Sequence[Any]) -> Shapes:
    """Of the first tensors, which may stand in a record."""
    values = [value for each in arguments for value in (each if isinstance(each, tuple) else (each,))]
    tensors = [value for value in values if isinstance(value, Tensor) and not value.is_nested]
    return tuple([tuple(tensor.shape) for tensor in tensors[:_SHOWN_TENSORS]])


def _time_node(node: Any, operator: str, shapes: Shapes, reason: str) -> None:
    running: list[Stopwatch] = []

    def stop(*_gradients: object) -> None:
        if not (stopwatch := running.pop()).saw_listed_calls:
            stopwatch.record(operator, shapes, reason)

    node.register_prehook(lambda _gradients: running.append(Stopwatch(recorder)))
    node.register_hook(stop)
