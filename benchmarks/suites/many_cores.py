"""A model of how calls would scale on a team larger than this machine's.

A call is planned for the team, and one thread runs and times each of its tasks, with whatever packing they repeat. The
model deals those times out as the queue would, and adds the time between the passes. Its efficiency is the time of the
plan for one thread, over that of all threads of the team. It leaves out the memory that cores share, and waking them.
"""

import heapq
import statistics
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import convgrad
from benchmarks.contenders import call_of, with_convgrad
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Options
from benchmarks.workloads.layers import CONVS, NORMS, UNITS, Norm
from benchmarks.workloads.operands import make_operands
from benchmarks.workloads.problems import LAYOUTS, Problem, problems_of
from convgrad._cpu.runtime.rehearsal import rehearse

BATCH = 32
TEAMS = (8, 20, 48, 64)
REHEARSALS = 3  # of which each time is the shortest

Call = Callable[[], object]


def pass_seconds(threads: int, tasks_per_grab: int, task_seconds: list[float]) -> float:
    """Whichever thread is free first takes the next tasks."""
    free_at = [0.0] * threads
    for first in range(0, len(task_seconds), tasks_per_grab):
        heapq.heapreplace(free_at, free_at[0] + sum(task_seconds[first : first + tasks_per_grab]))
    return max(free_at)


class _Timings:
    """The shortest times so far of a call's tasks, and of all that lies between them."""

    def __init__(self, calls: list[Call], threads: int) -> None:
        self.calls, self.threads = calls, threads
        self.serial = float("inf")
        self.passes: list[tuple[int, int, list[float]]] = []

    def rehearse(self) -> None:
        with convgrad.threads(self.threads):
            for call in self.calls:  # since a smaller team may have given back the scratch
                rehearse(call)
            rehearsals = [rehearse(call) for call in self.calls]
        passes = [each for _, of_call in rehearsals for each in of_call]
        self.serial = min(self.serial, sum(total for total, _ in rehearsals) - sum(sum(each[2]) for each in passes))
        self.passes = [
            (threads, grab, list(map(min, seconds, best[2])))
            for (threads, grab, seconds), best in zip(passes, self.passes or passes, strict=True)
        ]

    @property
    def modelled_seconds(self) -> float:
        return self.serial + sum(pass_seconds(*each) for each in self.passes)


def _seconds(calls: list[Call], threads: int) -> float:
    """The shortest of several, since a thread that has slept through the rehearsals is slow to get a core."""
    with convgrad.threads(threads):
        return min(timeit.repeat(lambda: [call() for call in calls], number=1, repeat=REHEARSALS))


def model(calls: list[Call]) -> Figures:
    timings = {threads: _Timings(calls, threads) for threads in (1, 2, *TEAMS)}
    measured = []
    for _ in range(REHEARSALS):
        for each in timings.values():
            each.rehearse()
        measured.append(_seconds(calls, 1) / _seconds(calls, 2))
    speed_ups = {threads: timings[1].modelled_seconds / each.modelled_seconds for threads, each in timings.items()}
    return {f"{threads} threads %": round(100 * speed_ups[threads] / threads) for threads in TEAMS} | {
        "2 over 1, modelled": round(speed_ups[2], 2),
        "2 over 1, measured": round(statistics.median(measured), 2),
        "target": "85%",
    }


def _model_problem(problem: Problem) -> Figures:
    return model([call_of(with_convgrad, problem, make_operands(problem)).run])


def _model_norm(norm: Norm, layout: str) -> Figures:
    forward, dy = with_convgrad.norm_and_dy(norm, layout)
    return model([forward, partial(convgrad.normalize_grad, forward()[1], dy)])


def _apart(function: Callable[[], Figures], race: Race) -> Figures:
    return race.processes.call_apart("convgrad", function)


def cases(options: Options) -> Iterator[Case]:
    for operations, layers in ((("conv", "conv_grad"), CONVS), (("resnet_unit", "resnet_unit_grad"), UNITS)):
        batched = [replace(layer, x=(BATCH, *layer.x[1:])) for layer in layers]
        for operation in operations:
            for problem in problems_of(operation, batched):
                yield Case(operation, problem.name, figures=partial(_apart, partial(_model_problem, problem)))
    for norm, layout in product(NORMS, LAYOUTS):
        norm = replace(norm, x=(BATCH, *norm.x[1:]))
        figures = partial(_apart, partial(_model_norm, norm, layout))
        yield Case("normalize, both passes", norm.name_in(layout), figures=figures)
