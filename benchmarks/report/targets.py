"""The speed-ups that convgrad aims for, and the rule that says whether one is met."""

from dataclasses import dataclass, replace
from statistics import geometric_mean

from benchmarks.measure.results import COMPILED, CONVGRAD, ONE_THREAD, Row, Timing
from benchmarks.suites.layers import SUITES

NEAR_LIMIT = 0.85
WHOLE_UNIT = "resnet_unit, both passes"


@dataclass(frozen=True)
class Target:
    label: str
    suite: str
    operation: str
    mean: float | None  # geometric; None for a figure that is only shown
    floor: float | None = None
    kind: str = ""
    rival: str | None = None  # the fastest peer, unless named
    batch_1: bool = False
    peak_meets_floor: bool = False

    def _covers(self, layer: str, kind: str) -> bool:
        return self.kind in ("", kind) and layer.endswith("/batch_1") == self.batch_1

    def select(self, rows: list[Row]) -> list[Row]:
        """The rows that bear on this target: those with a ratio, and those where convgrad failed."""
        rows = _whole_units(rows) if self.operation == WHOLE_UNIT else rows
        rows = [row for row in rows if (row.suite, row.operation) == (self.suite, self.operation)]
        return [row for row in rows if self._covers(row.layer, row.kind) and (row.ratio(self.rival) or has_failed(row))]

    @property
    def case_count(self) -> int:
        operation = "resnet_unit" if self.operation == WHOLE_UNIT else self.operation
        cases = SUITES[self.suite].cases
        return sum(case.operation == operation and self._covers(case.layer.name, case.kind) for case in cases)

    def _floor_holds(self, row: Row) -> bool:
        near_limit = (row.share_of_limit or 0) >= NEAR_LIMIT and (row.is_memory_bound or self.peak_meets_floor)
        return near_limit or (row.ratio(self.rival) or 0) >= (self.floor or 0)

    def verdict(self, rows: list[Row]) -> str:
        if failures := sum(map(has_failed, rows)):
            return f"missed: {failures} failed"
        if self.mean is None:
            return ""
        by_ratio = geometric_mean(row.ratio(self.rival) or 0 for row in rows) >= self.mean
        streams = self.rival != ONE_THREAD and all(row.is_memory_bound for row in rows)
        by_bandwidth = streams and (mean_share(rows) or 0) >= NEAR_LIMIT
        misses = [] if by_ratio or by_bandwidth else ["mean"]
        misses += [] if all(map(self._floor_holds, rows)) else ["worst"]
        if misses:
            return f"missed: {', '.join(misses)}"
        on_ratios_alone = by_ratio and all((row.ratio(self.rival) or 0) >= (self.floor or 0) for row in rows)
        return "met" if on_ratios_alone else f"met at {NEAR_LIMIT:.0%} of limit"


def has_failed(row: Row) -> bool:
    return CONVGRAD in row.timings and row.seconds() is None


def mean_share(rows: list[Row]) -> float | None:
    shares = [row.share_of_limit for row in rows if row.share_of_limit]
    return geometric_mean(shares) if shares else None


def _sum_of_passes(forward: Row, backward: Row) -> Row:
    timings = {}
    for name in forward.timings.keys() & backward.timings.keys():
        first, second = forward.seconds(name), backward.seconds(name)
        timings[name] = Timing(first + second if first and second else None)
    flops, moved_bytes = forward.flops + backward.flops, forward.moved_bytes + backward.moved_bytes
    return replace(forward, operation=WHOLE_UNIT, flops=flops, moved_bytes=moved_bytes, timings=timings)


def _whole_units(rows: list[Row]) -> list[Row]:
    backward = {replace(row, operation="resnet_unit").key: row for row in rows if row.operation == "resnet_unit_grad"}
    return [_sum_of_passes(row, backward[row.key]) for row in rows if row.key in backward]


TARGETS = (
    Target("conv_grad", "main", "conv_grad", 3.0, 1.1, peak_meets_floor=True),
    Target("conv_grad, 3x3", "main", "conv_grad", 2.0, kind="3x3"),
    Target("conv_grad, depthwise", "main", "conv_grad", 6.0, kind="depthwise"),
    Target("conv_grad, other", "main", "conv_grad", 1.8, kind="other"),
    Target("conv", "main", "conv", 1.9, 0.95),
    Target("conv_grad, float64", "float64", "conv_grad", 3.0, 1.0),
    Target("conv_grad, bfloat16", "bfloat16", "conv_grad", 2.6, 1.0),
    Target("conv_grad, AVX2", "avx2", "conv_grad", 2.0, 0.9),
    Target("conv_grad, held-out layers", "held_out", "conv_grad", 3.2, 1.0),
    Target("conv, held-out layers", "held_out", "conv", 1.9, 0.95),
    Target("fused unit, both passes", "main", WHOLE_UNIT, 2.0, 1.3),
    Target("fused unit, forward", "main", "resnet_unit", None),
    Target("fused unit, backward", "main", "resnet_unit_grad", None),
    Target("fused unit vs torch.compile", "main", WHOLE_UNIT, 1.4, 1.0, rival=COMPILED),
    Target("vol2col", "main", "vol2col", 2.0, 1.0),
    Target("col2vol", "main", "col2vol", 3.5, 1.3),
    Target("prelu_grad", "main", "prelu_grad", 5.0, 1.0),
    Target("slice_grad", "main", "slice_grad", 1.1, 1.0),
    Target("conv_grad vs 1 thread", "threads", "conv_grad", 1.8, rival=ONE_THREAD),
    Target("conv_grad vs 1 thread, batch 1", "threads", "conv_grad", 1.8, rival=ONE_THREAD, batch_1=True),
    Target("conv vs 1 thread", "threads", "conv", 1.8, rival=ONE_THREAD),
    Target("conv vs 1 thread, batch 1", "threads", "conv", 1.8, rival=ONE_THREAD, batch_1=True),
)
