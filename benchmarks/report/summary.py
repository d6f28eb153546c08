"""One line for each comparison in each group of cases, with its target where it has one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean

from benchmarks.measure.results import SHARE_OF_LIMIT, Result, Run
from benchmarks.report.table import NOTHING, Table, times
from benchmarks.report.tables import SLOW
from benchmarks.report.targets import TARGETS, Target

HEADER = ["work", "comparison", "cases", "mean", "worst", "worst case", "best", f"under {SLOW}", SHARE_OF_LIMIT]


@dataclass
class Comparison:
    """A contender against one rival, over the cases of a group or a tag."""

    suite: str
    work: str
    name: str
    rival: str
    results: list[Result] = field(default_factory=list)

    @property
    def speed_ups(self) -> list[tuple[float, str]]:
        """Each with its case's name, the worst first. A case that lacks either time has none."""
        return sorted((ratio, each.case) for each in self.results if (ratio := each.speed_up(self.name, self.rival)))

    @property
    def mean(self) -> float:
        return geometric_mean(ratio for ratio, _ in self.speed_ups)

    @property
    def share_of_limit(self) -> float | None:
        shares = [float(share) for result in self.results if (share := result.figures.get(SHARE_OF_LIMIT))]
        return geometric_mean(shares) if shares else None


def comparisons_of(results: Iterable[Result]) -> list[Comparison]:
    """Those with at least one speed-up."""
    found: dict[tuple[str, str, str, str], Comparison] = {}
    for result in results:
        for name, rival in result.comparisons:
            for work in (result.group, *result.tags):
                key = result.suite, work, name, rival
                found.setdefault(key, Comparison(*key)).results.append(result)
    return [comparison for comparison in found.values() if comparison.speed_ups]


def _verdict(comparison: Comparison, target: Target) -> str:
    if any(result.has_failed for result in comparison.results):
        return "failed"
    checks = {
        "mean": comparison.mean >= target.mean,
        "worst": comparison.speed_ups[0][0] >= target.worst,
        "limit": (comparison.share_of_limit or 0) >= target.share_of_limit,
    }
    misses = [name for name, holds in checks.items() if not holds]
    return f"missed: {', '.join(misses)}" if misses else "met"


def _row(comparison: Comparison, is_partial: bool) -> list[str]:
    speed_ups, share = comparison.speed_ups, comparison.share_of_limit
    (worst, worst_case), (best, _) = speed_ups[0], speed_ups[-1]
    target = TARGETS.get((comparison.suite, comparison.work, f"{comparison.name} vs {comparison.rival}"))
    return [
        f"{comparison.suite}, {comparison.work}",
        f"{comparison.name} vs {comparison.rival}",
        f"{len(speed_ups)}/{len(comparison.results)}",
        times(comparison.mean),
        times(worst),
        worst_case,
        times(best),
        f"{sum(ratio < SLOW for ratio, _ in speed_ups) / len(speed_ups):.0%}",
        f"{share:.0f}" if share else NOTHING,
        str(target) if target else NOTHING,
        _verdict(comparison, target) if target and not is_partial else NOTHING,
    ]


def summary_table(run: Run) -> Table:
    rows = [_row(comparison, run.is_partial) for comparison in comparisons_of(run.results)]
    columns = [
        cells for cells in zip([*HEADER, "target", "verdict"], *rows, strict=True) if set(cells[1:]) != {NOTHING}
    ]
    header, *rows = map(list, zip(*columns, strict=True))
    return Table("Summary: speed-ups, with geometric means", header, rows, label_columns=2)
