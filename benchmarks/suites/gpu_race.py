"""One call of convgrad against PyTorch's on one GPU. Operands are drawn there, and results are compared there."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from pycuda import driver
from torch import Tensor

from benchmarks.contenders import Forms, with_torch
from benchmarks.gpu.work import SHRINKING, on_the_gpu, type_of
from benchmarks.measure.sketch import tolerance_of
from benchmarks.workloads.problems import Case
from convgrad._gpu.runtime import compiler
from convgrad._gpu.runtime.device import Device, Kernel, open_device

COMPARED_AT_ONCE = 2**26  # elements, which are widened to float64


class WrongResult(Exception):
    pass


class _Planned(Exception):
    """Ends a call that has chosen its kernels, before any of them runs."""


def drawn_operands(case: Case) -> dict[str, Tensor]:
    """On PyTorch's default device."""
    torch.manual_seed(0)
    return {
        name: torch.empty(shape, dtype=getattr(torch, type_of(case, name))).normal_(std=1 / SHRINKING.get(name, 1))
        for name, shape in case.operand_shapes().items()
    }


def compile_for(cases: Iterable[Case]) -> int:
    """Compiles the variants of all these calls on every core, and returns their number."""
    variants: set[compiler.Variant] = set()

    def note(_device: Device, kernels: list[Kernel]) -> NoReturn:
        variants.update(kernel.variant for kernel in kernels)
        raise _Planned

    for case in cases:
        with suppress(Exception):  # _Planned, or a fault that the race will report
            call = on_the_gpu(case, drawn_operands(case))
            with patch.object(Device, "load", note):
                call.run()
    return len(compiler.cubins_of(list(variants), open_device().architecture))


def best_seconds(run: Callable[[], object], turns: int, calls: int) -> float:
    """Both libraries launch on the default stream, where the events are recorded."""
    start, end = driver.Event(), driver.Event()
    best = float("inf")
    for _ in range(turns):
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        best = min(best, end.time_since(start) / 1e3 / calls)
    return best


def as_tensor(result: Any) -> Tensor:
    """In a rehearsal PyTorch has no GPU, and only then is the result fetched."""
    return torch.from_dlpack(result) if torch.get_default_device().type == "cuda" else torch.as_tensor(result.get())


def relative_error(result: Tensor, expected: Tensor) -> float:
    if result.shape != expected.shape:
        return math.inf
    squares = torch.zeros(2, dtype=torch.float64)
    for ours, theirs in zip(*(each.flatten().split(COMPARED_AT_ONCE) for each in (result, expected)), strict=True):
        squares += torch.stack([(ours.double() - theirs).square().sum(), theirs.double().square().sum()])
    return float((squares[0] / squares[1]).sqrt())


def race(case: Case, turns: int, calls: int) -> tuple[float, float]:
    """The seconds of convgrad and of PyTorch's best form. The first calls plan and autotune, and are compared."""
    operands = drawn_operands(case)
    ours = on_the_gpu(case, operands)
    theirs: Forms = getattr(with_torch, case.operation)(case, case.layer, operands)
    results = [as_tensor(result) for result in ours.export(ours.run())]
    for name, form in theirs.items():
        for number, (result, expected) in enumerate(zip(results, form.export(form.run()), strict=True)):
            if not (error := relative_error(result, torch.as_tensor(expected))) <= tolerance_of(case):
                raise WrongResult(f"result {number} is {error:.1e} from PyTorch's {name}")
    del results, result, expected  # so that the timed calls find their memory in the pools
    return best_seconds(ours.run, turns, calls), min(best_seconds(form.run, turns, calls) for form in theirs.values())
