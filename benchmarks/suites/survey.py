"""`python -m benchmarks.suites.survey`: random layers against PyTorch, taking turns, to find the slow ones."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

import convgrad
from benchmarks.contenders import Form, Forms, with_convgrad, with_torch
from benchmarks.measure.machine import processor_name
from benchmarks.measure.process import keep_freed_memory
from benchmarks.measure.stopwatch import seconds
from benchmarks.report.table import Table, percent, times
from benchmarks.workloads.layers import Conv
from benchmarks.workloads.operands import Operands, make_operands
from benchmarks.workloads.problems import Case
from benchmarks.workloads.random_layers import random_case
from convgrad._cpu.conv import chooser

TURNS = 7
LONGEST_RACE = 0.15  # seconds, after which the turns so far have to do
LONGEST_CASE = 60  # seconds, after which the process is ended: with a corrupt heap it can spin for ever
SLOW = 0.9
WRONG_CHOICE = 1.2  # the chosen variant's time over the best one's


@dataclass
class Outcome:
    case: Case
    seconds: float
    speed_up: float
    ran: str
    regret: float = 1  # its time over that of the best variant
    better: str = ""


def best_seconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    turns: list[list[float]] = []
    while len(turns) < 2 or (len(turns) < TURNS and np.sum(turns) < LONGEST_RACE):
        turns.append([seconds(call) for call in calls])
    return list(np.min(turns, axis=0))


def forced(variant: str | None, form: Form) -> Callable[[], object]:
    def call() -> None:
        chooser.force(variant)
        form.run()
        chooser.force(None)

    return call


def form_of(contender: Any, case: Case, operands: Operands) -> Form:
    forms: Forms = getattr(contender, case.operation)(case, case.layer, operands)
    return next(iter(forms.values()))


def agree(ours: Form, theirs: Form) -> bool:
    pairs = zip(ours.export(ours.run()), theirs.export(theirs.run()), strict=True)
    return all(np.abs(found - expected).max() <= 1e-3 * np.abs(found).max() for found, expected in pairs)


def race(case: Case, tries_variants: bool) -> Outcome:
    signal.alarm(LONGEST_CASE)
    operands = make_operands(case)
    ours, theirs = form_of(with_convgrad, case, operands), form_of(with_torch, case, operands)
    chooser.last_run()
    if not agree(ours, theirs):  # PyTorch's own float32 dw is wrong on some depthwise volumes
        wide = {name: array.astype(np.float64) for name, array in operands.items()}
        assert agree(ours, form_of(with_torch, case, wide)), f"{case} differs from PyTorch"
    ran = chooser.last_run()
    our_time, their_time = best_seconds([ours.run, theirs.run])
    outcome = Outcome(case, our_time, their_time / our_time, " + ".join(ran.values()))
    for variant in chooser.variants() if tries_variants else ():
        forced(variant, ours)()
        if chooser.last_run() != ran:
            chosen, other = best_seconds([forced(None, ours), forced(variant, ours)])
            if chosen / other > outcome.regret:
                outcome.regret, outcome.better = chosen / other, variant
    return outcome


def race_all(cases: Sequence[Case], tries_variants: bool) -> Iterator[Outcome]:
    """In a child process, since PyTorch corrupts its heap on a few layers. Those are shown, and left out."""
    pool = ProcessPoolExecutor(1)
    for case in cases:
        try:
            yield pool.submit(race, case, tries_variants).result()
        except BrokenProcessPool:
            print(f"the process died in or just before {case}", file=sys.stderr)
            pool = ProcessPoolExecutor(1)
    pool.shutdown()


def detail(outcome: Outcome) -> list[str]:
    case, layer = outcome.case, outcome.case.layer
    assert isinstance(layer, Conv)
    shape = f"x {layer.x} w {layer.w} s {layer.stride} p {layer.padding} d {layer.dilation}".replace(", ", ",")
    better = f"{outcome.better} {times(outcome.regret)}" if outcome.regret > WRONG_CHOICE else ""
    labels = [layer.name, case.operation, case.layout.removeprefix("channels_"), shape, outcome.ran, better]
    return [*labels, f"{1e3 * outcome.seconds:.2f}", times(outcome.speed_up)]


def summary(operation: str, outcomes: list[Outcome], tries_variants: bool) -> list[str]:
    ratios = [outcome.speed_up for outcome in outcomes]
    slow, wrong = np.less(ratios, SLOW).mean(), np.mean([outcome.regret > WRONG_CHOICE for outcome in outcomes])
    figures = times(geometric_mean(ratios)), percent(slow), times(min(ratios))
    return [operation, *figures, percent(float(wrong) if tries_variants else None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=(10_500, 11_000), help="tune below 10000, and report above"
    )
    parser.add_argument("--variants", action="store_true", help="force each variant too, to judge the chooser")
    given: Any = parser.parse_args()
    keep_freed_memory()
    outcomes = {
        operation: list(race_all([random_case(seed, operation) for seed in range(*given.seeds)], given.variants))
        for operation in ("conv", "conv_grad")
    }
    slow = sorted((each for run in outcomes.values() for each in run if each.speed_up < SLOW), key=lambda o: o.speed_up)
    header = ["layer", "call", "channels", "shape", "ran", "faster variant", "ms", "speed-up"]
    print(Table("Slower than PyTorch", header, list(map(detail, slow)), [], 6).text(), end="\n\n")
    rows = [summary(operation, run, given.variants) for operation, run in outcomes.items()]
    header = ["call", "mean", f"under {SLOW}x", "worst", f"another variant {WRONG_CHOICE}x faster"]
    notes = [f"{processor_name()}, {convgrad.get_num_threads()} threads, torch {torch.__version__}"]
    print(Table("Random layers against PyTorch", header, rows, notes, 1).markdown())


if __name__ == "__main__":
    main()
