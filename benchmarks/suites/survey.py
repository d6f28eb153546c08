"""Random layers against PyTorch, to find the slow ones."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.contenders import call_of, prepare, started
from benchmarks.measure.checks import largest_relative_error
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall, our
from benchmarks.workloads.layers import Conv
from benchmarks.workloads.operands import make_operands
from benchmarks.workloads.problems import Problem
from benchmarks.workloads.random_layers import random_problem

TOLERANCE = 1e-3


def _torch_in_float64(problem: Problem) -> TimedCall:
    operands = {name: array.astype(np.float64) for name, array in make_operands(problem).items()}
    return call_of(started("torch"), problem, operands)


def _shape(layer: Conv, _race: Race) -> Figures:
    shape = f"x {layer.x} w {layer.w} stride {layer.stride} padding {layer.padding} dilation {layer.dilation}"
    return {"shape": shape.replace(", ", ",")}


def random_problems(options: Options) -> list[Problem]:
    return [random_problem(seed, operation) for operation in ("conv", "conv_grad") for seed in options.seeds]


def case_of(problem: Problem) -> Case:
    assert isinstance(problem.layer, Conv)
    torch = Contender("torch", partial(prepare, "torch", problem), "peer")
    # PyTorch's own float32 dw is wrong on some depthwise volumes.
    references = [torch, Contender("torch in float64", partial(_torch_in_float64, problem), "peer")]
    contenders = [torch, our(partial(prepare, "convgrad", problem))]
    check = Check(references, largest_relative_error, TOLERANCE)
    return Case(problem.operation, problem.name, contenders, check, partial(_shape, problem.layer))


def cases(options: Options) -> Iterator[Case]:
    return map(case_of, random_problems(options))
