"""`python -m benchmarks.suites.torch_steps`: whole steps in PyTorch, stock against each way of using convgrad.

Every way runs in both memory formats, each in its own process, and all take turns. A way is judged by its faster
format, and its ratio is the median over the turns.
"""

import argparse
import sys
import time

import numpy as np
import torch

from benchmarks.measure.machine import processor_name
from benchmarks.report.table import Table, times
from benchmarks.suites.runner import WAYS, Runner
from benchmarks.workloads.problems import MIB
from benchmarks.workloads.torch_networks import NETWORKS

SETTLING_SECONDS = 0.02  # for the last runner's threads to stop spinning


def start(name: str, ways: list[str], trains: bool) -> list[Runner]:
    has_formats = len(NETWORKS[name].batch) > 3
    runners = []
    for way in ways:
        # Inductor chooses its own format, and takes minutes to compile each.
        for last in (False, True) if has_formats and way != "Inductor" else (has_formats,):
            runners.append(Runner(name, way, last, trains))
            if len(runners) > 2:
                runners[-3].first_losses.result()
    for runner in runners:
        if not np.allclose(runner.first_losses.result(), runners[0].first_losses.result(), rtol=3e-2, atol=0):
            sys.exit(f"the losses of {name} differ under {runner.way}")
    return runners


def take_turn(runner: Runner) -> float:
    time.sleep(SETTLING_SECONDS)
    return runner.time()


def race(name: str, ways: list[str], trains: bool, turns: int) -> tuple[list[str], list[str]]:
    """A row of the speeds and one of the memory."""
    runners = start(name, ways, trains)
    taken = np.array([[take_turn(runner) for runner in runners] for _ in range(turns)]).T
    typical = np.median(taken, axis=1)
    best = {way: min((at for at, r in enumerate(runners) if r.way == way), key=typical.__getitem__) for way in ways}
    ratios = {way: float(np.median(taken[best["stock"]] / taken[best[way]])) for way in ways[1:]}
    memory = [f"{np.median([runners[at].weigh() for _ in range(3)]) / MIB:.0f}" for at in best.values()]
    for runner in runners:
        runner.close()
    targets = {way: target if trains else 1.0 for way, target in NETWORKS[name].targets.items() if way in ratios}
    verdicts = ", ".join("met" if ratios[way] >= target else "missed" for way, target in targets.items())
    speeds = [f"{1e3 * typical[best['stock']]:.1f}", *map(times, ratios.values())]
    return [name, *speeds, ", ".join(map(times, targets.values())), verdicts], [name, *memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", action="append", choices=list(NETWORKS), help="by default all")
    parser.add_argument("--way", action="append", choices=WAYS[1:], help="by default all")
    parser.add_argument("--inference", action="store_true", help="at batch 1, in place of training")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--markdown", action="store_true", help="print the tables of docs/performance.md")
    arguments = parser.parse_args()
    ways, trains = ["stock", *(arguments.way or WAYS[1:])], not arguments.inference
    speeds, memory = zip(*[race(n, ways, trains, arguments.turns) for n in arguments.network or NETWORKS], strict=True)
    notes = [f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"]
    title, header = "Training steps" if trains else "Inference", ["network", "stock ms", *ways[1:], "target", "verdict"]
    Table(title, header, list(speeds), notes, 1).show(arguments.markdown)
    Table("A step's peak memory, in MiB", ["network", *ways], list(memory), [], 1).show(arguments.markdown)


if __name__ == "__main__":
    main()
