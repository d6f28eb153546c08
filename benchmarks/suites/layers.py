"""Single operations on the layers of common networks, with their share of the roofline and their memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from benchmarks.contenders import call_of, prepare, started
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.machine import Roofline, measure_roofline
from benchmarks.measure.memory import in_a_fork, peak_growth
from benchmarks.measure.process import Processes
from benchmarks.measure.race import Race
from benchmarks.measure.results import SHARE_OF_LIMIT, Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, Setup, our
from benchmarks.workloads.held_out import HELD_OUT
from benchmarks.workloads.layers import (
    COLUMNS,
    CONVS,
    CONVS_AT_BATCH_1,
    PRELUS,
    SHORT_ROWS,
    SLICES,
    TINY,
    UNITS,
    Layer,
    stretched,
)
from benchmarks.workloads.operands import make_operands
from benchmarks.workloads.problems import MIB, Problem, problems_of

PEERS = ("torch", "paddle", "jax", "numpy")
SETUPS = {
    "jax": Setup(environment={"MALLOC_ARENA_MAX": "1"}),  # XLA allocates on other threads, whose arenas give back
    "torch.compile": Setup(environment={"TORCHINDUCTOR_COMPILE_THREADS": "1"}),  # no pool of compilers to leave running
}
COMPUTE_BOUND_FLOPS_PER_BYTE = 50
GROWTH = 10  # of the work, in the suite `scaling`


def _peers(problem: Problem, libraries: Iterable[str]) -> Iterator[Contender]:
    for library in libraries:
        peer = Contender(library, partial(prepare, library, problem), "peer", setup=SETUPS.get(library, Setup()))
        yield peer
        if problem.operation == "slice_grad":
            assigning = partial(prepare, library, problem, "slice_grad_by_assignment")
            yield replace(peer, prepare=assigning, form="by assignment")


def _baseline(name: str, problem: Problem, library: str = "convgrad") -> Contender:
    return Contender(name, partial(prepare, library, problem), "baseline", setup=SETUPS.get(library, Setup()))


def _check(problem: Problem, reference_name: str = "torch") -> Check:
    """Against PyTorch's results, in float32 where the type is narrower."""
    if problem.dtype == "bfloat16":
        reference = _baseline("torch in float32", replace(problem, dtype="float32"), "torch")
    else:
        reference = _baseline(reference_name, problem, "torch")
    return Check([reference], relative_norm, problem.tolerance, sketched=True)


def _extra_bytes(problem: Problem) -> int:
    """A first call's peak memory beyond its operands, results and saved state."""
    library, operands, result_bytes = started("convgrad"), make_operands(problem), 0

    def run() -> None:
        nonlocal result_bytes
        call = call_of(library, problem, operands)
        result_bytes = sum(array.nbytes for array in call.export(call.run()))

    growth = peak_growth(run)
    return max(growth - result_bytes - problem.saved_bytes, 0)


def _import_convgrad() -> None:
    started("convgrad")


def _extra_mebibytes(problem: Problem, race: Race) -> float:
    race.processes.call_apart("memory", _import_convgrad)  # once, and not in every fork
    return round(race.processes.call_apart("memory", partial(in_a_fork, partial(_extra_bytes, problem))) / MIB, 1)


@cache
def _roofline(processes: Processes, _operation: str) -> Roofline:
    """A virtual machine's bandwidth drifts over minutes, so it is measured again for each operation."""
    return processes.call_apart("roofline", measure_roofline)


def _figures(problem: Problem, race: Race) -> Figures:
    if not (ours := race.finishers.get("convgrad")):
        return {}
    roofline = _roofline(race.processes, problem.operation)
    peak, bandwidth = roofline.flops_per_second[problem.dtype], roofline.bytes_per_second
    least_seconds, limit = max(
        (problem.flops / peak, f"peak, {peak / 1e9:.0f} GFLOP/s"),
        (problem.moved_bytes / bandwidth, f"copy, {bandwidth / 1e9:.0f} GB/s"),
    )
    extra, bound = _extra_mebibytes(problem, race), problem.memory_bound(race.processes.threads) / MIB
    share = float(f"{100 * least_seconds / ours.timing.seconds:.3g}")
    return {SHARE_OF_LIMIT: share, "limit": limit, "extra MiB": extra, "% of memory bound": round(100 * extra / bound)}


def _case(problem: Problem, peers: Sequence[str] = (), baselines: Sequence[Contender] = ()) -> Case:
    ours = our(partial(prepare, "convgrad", problem), *(baseline.name for baseline in baselines))
    contenders = [*_peers(problem, peers), ours, *baselines]
    return Case(problem.operation, problem.name, contenders, _check(problem), partial(_figures, problem))


def in_float32(options: Options) -> Iterator[Case]:
    for problem in problems_of("conv_grad", CONVS) + problems_of("conv", CONVS):
        direct = [_baseline("direct", replace(problem, algorithm="direct"))] if problem.kind == "3x3" else []
        yield replace(_case(problem, PEERS, direct), tags=(f"{problem.operation}, {problem.kind}",))
    for problem in problems_of("resnet_unit", UNITS) + problems_of("resnet_unit_grad", UNITS):
        compiled = _baseline("torch.compile", problem, "torch.compile")
        yield replace(_case(problem, ("torch", "paddle", "jax"), [compiled]), tags=("fused unit, both passes",))
    moves: dict[str, tuple[Layer, ...]] = {
        "vol2col": (*COLUMNS, SHORT_ROWS),
        "col2vol": COLUMNS,
        "prelu_grad": PRELUS,
        "slice_grad": SLICES,
    }
    for operation, layers in moves.items():
        yield from (_case(problem, PEERS) for problem in problems_of(operation, layers))


def _against_torch(dtype: str, options: Options) -> list[Case]:
    return [_case(problem, ["torch"]) for problem in problems_of("conv_grad", CONVS, dtype)]


in_float64 = partial(_against_torch, "float64")
in_bfloat16 = partial(_against_torch, "bfloat16")
on_avx2 = partial(_against_torch, "float32")  # the suite's environment chooses the instructions


def held_out(options: Options) -> list[Case]:
    return [_case(problem, PEERS) for problem in problems_of("conv_grad", HELD_OUT) + problems_of("conv", HELD_OUT)]


def tiny(options: Options) -> list[Case]:
    cases = [_case(problem, ["torch"]) for problem in problems_of("conv_grad", [TINY])]
    return [replace(case, figures=lambda _: {"target": "0.015 ms, or PyTorch's"}) for case in cases]


def threads(options: Options) -> Iterator[Case]:
    gradients = problems_of("conv_grad", CONVS)
    names = {each.layer.name for each in gradients if each.flops >= COMPUTE_BOUND_FLOPS_PER_BYTE * each.moved_bytes}
    for operation in ("conv_grad", "conv"):
        for group, layers in (operation, CONVS), (f"{operation}, batch 1", CONVS_AT_BATCH_1):
            for problem in problems_of(operation, [layer for layer in layers if layer.name in names]):
                alone = replace(_baseline("1 thread", problem), setup=Setup(threads=1))
                yield replace(_case(problem, baselines=[alone]), group=group)


def _growth_figures(problem: Problem, larger: Problem, race: Race) -> Figures:
    if not {"convgrad", "tenfold"} <= race.finishers.keys():
        return {}
    extra, then = _extra_mebibytes(problem, race), _extra_mebibytes(larger, race)
    share = round(100 * max(extra, then) / (problem.memory_bound(race.processes.threads) / MIB))
    return {
        "extra MiB": extra,
        "more MiB at tenfold": round(then - extra, 1),
        "% of memory bound": share,
        "target": "under 11 times; 4 MiB more",  # two huge pages, which a resident size cannot tell from none
    }


def scaling(options: Options) -> Iterator[Case]:
    """One layer of each sort, since each costs eleven times its usual time. The speed-up is the growth in time."""
    layers: dict[str, Layer] = {layer.name: layer for layer in (*CONVS, *UNITS, *COLUMNS, *PRELUS, *SLICES)}
    batch, volume_depth, image_depth = 0, 1, 2  # the axis that grows
    for operation, axis, names in (
        ("conv_grad", batch, ("resnet_56", "resnet_14", "resnet_down", "resnet_reduce", "mobilenet_dw")),
        ("conv_grad", image_depth, ("resnet_stem", "unet3d_16", "unet3d_down")),
        ("resnet_unit_grad", batch, ("basic_14",)),
        ("vol2col", volume_depth, ("k3_stride2",)),
        ("col2vol", volume_depth, ("k3_stride2",)),
        ("prelu_grad", batch, ("face",)),
        ("slice_grad", batch, ("crop",)),
    ):
        for problem in problems_of(operation, [layers[name] for name in names]):
            larger = replace(problem, layer=stretched(problem.layer, GROWTH, axis))
            tenfold = replace(_baseline("tenfold", larger), check=_check(larger, "torch at tenfold"))
            yield replace(
                _case(problem, baselines=[tenfold]),
                group="ten times the work",
                name=f"{operation} {problem.name}, by {'batch' if axis == batch else 'volume'}",
                figures=partial(_growth_figures, problem, larger),
            )
