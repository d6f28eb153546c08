"""What the planner decides. No public call tells that, so these suites use private names."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import convgrad
from benchmarks.contenders import call_of, with_convgrad
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Contender, Options, TimedCall, our
from benchmarks.suites import survey
from benchmarks.workloads.layers import CONVS_AT_BATCH_1, Conv
from benchmarks.workloads.operands import make_operands
from benchmarks.workloads.problems import Problem, problems_of
from convgrad._cpu.conv import chooser
from convgrad._cpu.runtime.team import tasks_run
from convgrad.ops.explain import _plans

PLANNED_THREADS = 64
PASSES = {"conv": ("y",), "conv_grad": ("dx", "dw")}


def _count_tasks(problem: Problem) -> Figures:
    """Those of the plan, beside those that a real call executes."""
    assert isinstance(problem.layer, Conv)
    operands = make_operands(problem)
    with convgrad.threads(PLANNED_THREADS):
        plans = _plans(operands["x"], operands["w"], **with_convgrad.conv_options(problem, problem.layer))
        call_of(with_convgrad, problem, operands).run()
        executed = tasks_run()
    # A dx that is made in dw's pass has no tasks of its own.
    plans = [plan for plan in plans if plan["pass"] in PASSES[problem.operation] and not plan["with_dw"]]
    planned = [plan["tasks"] for plan in plans]
    return {
        "algorithm": ", ".join(dict.fromkeys(plan["algorithm"] for plan in plans)),
        "planned": " + ".join(map(str, planned)),
        "fewest in a pass": min(planned),
        "largest over the mean": round(max(plan["largest"] for plan in plans), 2),
        "executed less planned": executed - sum(planned),
        "target": f"fewest {PLANNED_THREADS}, largest 2, all executed",
    }


def _tasks_figures(problem: Problem, race: Race) -> Figures:
    return race.processes.call_apart("convgrad", partial(_count_tasks, problem))


def tasks(options: Options) -> Iterator[Case]:
    for operation in PASSES:
        for problem in problems_of(operation, CONVS_AT_BATCH_1):
            figures = partial(_tasks_figures, problem)
            yield Case(f"{PLANNED_THREADS} threads at batch 1", f"{operation} {problem.name}", figures=figures)


def _kernels_run(call: TimedCall, variant: str | None) -> str:
    """Leaves the variant forced."""
    chooser.force(variant)
    chooser.last_run()
    call.run()
    return " + ".join(chooser.last_run().values())


def _prepare_variant(problem: Problem, variant: str | None) -> TimedCall | None:
    """Nothing for a variant that the chooser takes anyway, or that cannot do this layer."""
    call = call_of(with_convgrad, problem, make_operands(problem))
    chosen = _kernels_run(call, None)
    if variant is None:
        return replace(call, inspect=lambda: chosen)
    return call if _kernels_run(call, variant) != chosen else None


def _variant_figures(surveyed: Case, race: Race) -> Figures:
    assert surveyed.figures
    ours = race.finishers.get("convgrad")
    return surveyed.figures(race) | {"chosen": ours.inspect() if ours else ""}


def variants(options: Options) -> Iterator[Case]:
    """The forced variants are the peers, so a speed-up under 1 is a wrong choice."""
    for problem in survey.random_problems(options):
        forced = [Contender(name, partial(_prepare_variant, problem, name), "peer") for name in chooser.variants()]
        contenders, surveyed = [*forced, our(partial(_prepare_variant, problem, None))], survey.case_of(problem)
        yield replace(surveyed, contenders=contenders, figures=partial(_variant_figures, surveyed))
