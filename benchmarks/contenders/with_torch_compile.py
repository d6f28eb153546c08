"""The fused unit under torch.compile."""

import torch
import torch._functorch.config

from benchmarks.contenders import Forms, with_torch
from benchmarks.workloads.layers import Unit
from benchmarks.workloads.operands import Operands
from benchmarks.workloads.problems import Case


def start(threads: int) -> str:
    torch._functorch.config.donated_buffer = False  # or the backward pass could run only once per forward pass
    return with_torch.start(threads)


def resnet_unit(case: Case, layer: Unit, operands: Operands) -> Forms:
    torch.compiler.reset()  # past its limit on recompiles, PyTorch would quietly run eagerly
    form = with_torch.unit_form(case, layer, operands, lambda unit: torch.compile(unit, dynamic=False, fullgraph=True))
    return {"inductor": form}


resnet_unit_grad = resnet_unit
