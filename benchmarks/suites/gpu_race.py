"""convgrad against PyTorch with cuDNN on one GPU. Operands are drawn there, and results are compared there.

On the emulator it is a rehearsal, with tiny layers and PyTorch on the CPU, whose figures mean nothing.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from pycuda import driver
from torch import Tensor

import convgrad
from benchmarks.contenders import call_of, with_torch
from benchmarks.gpu.work import GROUPS, SHRINKING, name_of, on_the_gpu, shrunk, type_of
from benchmarks.measure.race import Race
from benchmarks.measure.results import SHARE_OF_LIMIT, Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall, our
from benchmarks.workloads.layers import stretched
from benchmarks.workloads.problems import Problem
from convgrad._gpu.runtime import compiler
from convgrad._gpu.runtime.device import Device, Kernel, open_device

IS_REHEARSAL = "CUDA_EMULATOR_NVCC" in os.environ
GROWTH = 16  # of the CPU's batches, to fill an H100. A volume has no batch, so it gets more channels.
CALLS_PER_TURN = 1 if IS_REHEARSAL else 5
COPY_BYTES, COPIES = 2**20 if IS_REHEARSAL else 2**30, 5
COMPARED_AT_ONCE = 2**26  # elements, which are widened to float64


class _Planned(Exception):
    """Ends a call that has chosen its kernels, before any of them runs."""


def drawn_operands(problem: Problem) -> dict[str, Tensor]:
    """On PyTorch's default device."""
    torch.manual_seed(0)
    return {
        name: torch.empty(shape, dtype=getattr(torch, type_of(problem, name))).normal_(std=1 / SHRINKING.get(name, 1))
        for name, shape in problem.operand_shapes().items()
    }


def compile_for(problems: Iterable[Problem]) -> int:
    """Compiles the variants of all these calls on every core, and returns their number."""
    variants: set[compiler.Variant] = set()

    def note(_device: Device, kernels: list[Kernel]) -> NoReturn:
        variants.update(kernel.variant for kernel in kernels)
        raise _Planned

    for problem in problems:
        with suppress(Exception):  # _Planned, or a fault that the race will report
            call = on_the_gpu(problem, drawn_operands(problem))
            with patch.object(Device, "load", note):
                call.run()
    return len(compiler.cubins_of(list(variants), open_device().architecture))


def event_seconds(run: Callable[[], object]) -> float:
    """Both libraries launch on the default stream, where the events are recorded."""
    start, end = driver.Event(), driver.Event()
    start.record()
    for _ in range(CALLS_PER_TURN):
        run()
    end.record()
    end.synchronize()
    return float(end.time_since(start) / 1e3 / CALLS_PER_TURN)


def copy_bandwidth() -> float:
    """In bytes read and written a second. The best copy counts, since a low figure would flatter a kernel's share."""
    source, target = driver.mem_alloc(COPY_BYTES), driver.mem_alloc(COPY_BYTES)
    copy = partial(driver.memcpy_dtod, target, source, COPY_BYTES)
    return 2 * COPY_BYTES / min(event_seconds(copy) for _ in range(COPIES))


def as_tensor(result: Any) -> Tensor:
    """In a rehearsal PyTorch has no GPU, and only then is the result fetched."""
    return torch.from_dlpack(result) if torch.get_default_device().type == "cuda" else torch.as_tensor(result.get())


def relative_norm(found: Tensor, expected: Tensor) -> float:
    squares = torch.zeros(2, dtype=torch.float64)
    for ours, theirs in zip(*(each.flatten().split(COMPARED_AT_ONCE) for each in (found, expected)), strict=True):
        squares += torch.stack([(ours.double() - theirs).square().sum(), theirs.double().square().sum()])
    return float((squares[0] / squares[1]).sqrt())


def _on_events(call: TimedCall, to_tensor: Callable[[Any], Tensor]) -> TimedCall:
    return TimedCall(call.run, lambda returned: list(map(to_tensor, call.export(returned))), event_seconds)


def _prepare_convgrad(problem: Problem) -> TimedCall:
    return _on_events(on_the_gpu(problem, drawn_operands(problem)), as_tensor)


def _prepare_torch(problem: Problem, function: str = "") -> TimedCall:
    return _on_events(call_of(with_torch, problem, drawn_operands(problem), function), torch.as_tensor)


def _figures(problem: Problem, bandwidth: float, race: Race) -> Figures:
    if not (ours := race.finishers.get("convgrad")):
        return {}
    share = float(f"{100 * problem.moved_bytes / ours.timing.seconds / bandwidth:.3g}")
    return {SHARE_OF_LIMIT: share, "limit": f"copy on {driver.Context.get_device().name()}, {bandwidth / 1e9:.0f} GB/s"}


def case_of(group: str, problem: Problem) -> Case:
    """The first calls plan and autotune, and are compared."""
    peers = [Contender("torch", partial(_prepare_torch, problem), "peer")]
    if problem.operation == "slice_grad":
        assigning = partial(_prepare_torch, problem, "slice_grad_by_assignment")
        peers.append(Contender("torch", assigning, "peer", form="by assignment"))
    check = Check(peers[:1], relative_norm, problem.tolerance)
    return Case(group, name_of(problem), [*peers, our(partial(_prepare_convgrad, problem))], check)


def cases(options: Options) -> Iterator[Case]:
    import pycuda.autoprimaryctx  # noqa: F401 (it makes the context current until the program ends)

    torch.set_default_device("cpu" if IS_REHEARSAL else "cuda")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    resized = shrunk if IS_REHEARSAL else partial(stretched, factor=GROWTH)
    work = [
        (group, replace(problem, layer=resized(problem.layer)))
        for group, problems in GROUPS.items()
        for problem in problems
        if options.wants(group, name_of(problem))
    ]
    print(f"{compile_for(problem for _, problem in work)} variants are compiled.", file=sys.stderr)
    bandwidth = copy_bandwidth()
    for group, problem in work:
        case = case_of(f"rehearsal of {group}" if IS_REHEARSAL else group, problem)
        yield replace(case, figures=partial(_figures, problem, bandwidth))
        torch.cuda.empty_cache()
        convgrad.cuda.empty_cache()
