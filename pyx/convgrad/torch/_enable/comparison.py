"""``report(compare=True)``: repeats a sample of the calls with convgrad and without, and drops those results."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convgrad._adapter.records import Comparison
from convgrad._adapter.report import Report
from convgrad.torch._bridge import signature_of
from convgrad.torch._report import open_reports, recorder, shapes_of

_SAMPLING_RATIO = 10  # the 1st, 10th, 100th... call of a kind is sampled, since values change as a network trains
_PIECES = 16  # of a result, which are compared one by one to save memory
_MOST_TURNS, _ENOUGH_SECONDS = 3, 0.2  # of timing each side, after a first turn that warms it up


@dataclass
class _Sample:
    """The latest measurement of one kind of call."""

    calls: int = 0
    next_measured_call: int = 1
    seconds: float = 0.0  # stays 0 if it could not be measured
    framework_seconds: float = 0.0
    difference: float = 0.0


# By the newest report that compares, so that each measures afresh.
_samples: weakref.WeakKeyDictionary[Report, dict[object, _Sample]] = weakref.WeakKeyDictionary()


def compare_if_wanted(
    operator: str, ours: Callable[..., Any], theirs: Callable[..., Any], arguments: Sequence[Any]
) -> None:
    """Calls are of one kind if they have the same shapes, strides, types and options."""
    if recorder.this_thread.is_comparing:
        return
    reports = [report for report in tuple(open_reports) if report.compares]
    if not reports or (signature := signature_of(arguments)) is None:
        return
    start = time.perf_counter()
    sample = _samples.setdefault(reports[-1], {}).setdefault((operator, signature), _Sample())
    sample.calls += 1
    if sample.calls >= sample.next_measured_call:
        sample.next_measured_call *= _SAMPLING_RATIO
        recorder.this_thread.is_comparing = True
        try:
            with suppress(Exception):  # such as running out of memory, which the program by itself would not have
                sample.seconds, sample.framework_seconds, sample.difference = _measure(ours, theirs, arguments)
        finally:
            recorder.this_thread.is_comparing = False
    overhead = time.perf_counter() - start
    recorder.this_thread.seconds += overhead  # which keeps it out of the time of an enclosing call
    if sample.seconds:
        figures = sample.seconds, sample.framework_seconds, sample.difference
        recorder.add(Comparison(operator, shapes_of(arguments), 1, *figures, overhead))


def _measure(
    ours: Callable[..., Any], theirs: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[float, float, float]:
    """The best time of each, taking turns, and the difference between their results."""
    arguments = [_with_own_memory(argument) for argument in arguments]
    difference = _difference(ours(*arguments), theirs(*arguments))
    turns: list[tuple[float, float]] = []
    while len(turns) < _MOST_TURNS and sum(map(sum, turns)) < _ENOUGH_SECONDS:
        turns.append((_seconds_of(ours, arguments), _seconds_of(theirs, arguments)))
    our_times, their_times = zip(*turns, strict=True)
    return min(our_times), min(their_times), difference


def _with_own_memory(argument: Any) -> Any:
    """Vectors are copied, with their strides. The only arguments that a kernel writes are running statistics."""
    if isinstance(argument, Tensor) and argument.ndim == 1:
        return argument.new_empty_strided(argument.shape, argument.stride()).copy_(argument)
    return argument


def _seconds_of(run: Callable[..., Any], arguments: Sequence[Any]) -> float:
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def _difference(ours: Any, theirs: Any) -> float:
    """The largest over a call's results, each relative to the norm of PyTorch's.

    Statistics and the gradients of vectors are relative to the largest result instead. They can be nothing but rounding
    error, as is the gradient of a bias before a batch norm.
    """
    results = zip(*((each,) if isinstance(each, Tensor) else each for each in (ours, theirs)), strict=True)
    pairs = [(found, expected) for found, expected in results if found is not None]
    distances, norms = zip(*(_distance_and_norm(*pair) for pair in pairs), strict=True)
    largest = 0.0
    for (found, _), distance, norm in zip(pairs, distances, norms, strict=True):
        if distance:
            scale = norm if found.ndim > 2 else max(norms)
            largest = max(largest, distance / scale if scale else math.inf)
    return largest


def _distance_and_norm(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """Over the finite elements. The distance is infinite unless those are the same ones in both."""
    distance = norm = 0.0
    axis = min(found.ndim - 1, 1)  # the channels, since a batch may be of one
    for ours, theirs in zip(found.tensor_split(_PIECES, axis), expected.tensor_split(_PIECES, axis), strict=True):
        is_alike = torch.equal(ours.isfinite(), theirs.isfinite())
        distance = math.hypot(distance, _norm(ours - theirs) if is_alike else math.inf)
        norm = math.hypot(norm, _norm(theirs))
    return distance, norm


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0.0, 0.0, 0.0), dtype=torch.float64))
