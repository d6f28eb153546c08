"""What algorithm="fast" gains over "auto" on single layers, with dense operands."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product

from benchmarks.contenders.with_convgrad import conv_options, one_pass
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.layers import CONVS, CONVS_AT_BATCH_1, RESNET_50_DIRECT, WAV2VEC2_ENCODER, Conv
from benchmarks.workloads.operands import make_operands
from benchmarks.workloads.problems import LAYOUTS, Problem

WIDE = [layer for layer in (*RESNET_50_DIRECT, *WAV2VEC2_ENCODER) if min(layer.w[:2]) >= 128]
GROUPS = {"wide 1x1 and strided": WIDE, "all kinds": CONVS, "all kinds at batch 1": CONVS_AT_BATCH_1}
TOLERANCE = 3e-4

_operands_of = lru_cache(1)(make_operands)  # for the next pass


def _prepare(layer: Conv, layout: str, result: str, algorithm: str) -> TimedCall:
    problem = Problem("conv_grad", layer, layout)
    return one_pass(result, _operands_of(problem), conv_options(problem, layer) | {"algorithm": algorithm})


def cases(options: Options) -> Iterator[Case]:
    for group, layers in GROUPS.items():
        for layer, layout, result in product(layers, LAYOUTS, ("y", "dx", "dw")):
            auto = Contender("auto", partial(_prepare, layer, layout, result, "auto"), "baseline")
            fast = Contender("fast", partial(_prepare, layer, layout, result, "fast"), rivals=(auto.name,))
            name = f"{layer.name}, {layout.removeprefix('channels_')}, {result}"
            check = Check([auto], relative_norm, TOLERANCE, sketched=True)
            yield Case(group, name, [auto, fast], check, tags=(f"{group}, {result}",))
