"""The fused unit under torch.compile."""

import torch
import torch._functorch.config

from benchmarks.contenders import with_torch
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.layers import Unit
from benchmarks.workloads.operands import Operands
from benchmarks.workloads.problems import Problem


def start(threads: int) -> None:
    torch._functorch.config.donated_buffer = False  # or the backward pass could run only once per forward pass
    with_torch.start(threads)


def resnet_unit(problem: Problem, layer: Unit, operands: Operands) -> TimedCall:
    torch.compiler.reset()  # past its limit on recompiles, PyTorch would quietly run eagerly
    return with_torch.timed_unit(
        problem, layer, operands, lambda unit: torch.compile(unit, dynamic=False, fullgraph=True)
    )


resnet_unit_grad = resnet_unit
