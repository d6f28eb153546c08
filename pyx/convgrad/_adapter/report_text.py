"""The lines that a printed report shares with the launcher's summary."""

from convgrad._adapter.records import Comparison, Record


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if round(seconds, 3) >= 1 else f"{1e3 * seconds:.3g} ms"


def name_of(record: Record) -> str:
    return f"{record.operator}  {' '.join(str(list(shape)) for shape in record.shapes)}"


def comparison_table(comparisons: list[Comparison], framework: str) -> list[str]:
    lines = [f"{'calls':>7} {framework + ', ms':>12} {'convgrad, ms':>12} {'speed-up':>8} {'difference':>10}"]
    for each in comparisons:
        times = f"{1e3 * each.framework_seconds:12.2f} {1e3 * each.seconds:12.2f}"
        speedup = each.framework_seconds / each.seconds
        lines.append(f"{each.calls:7} {times} {speedup:7.2f}x {each.difference:10.1e}  {name_of(each)}")
    return lines


def comparison_totals(comparisons: list[Comparison], framework: str) -> list[str]:
    ours, theirs = sum(each.seconds for each in comparisons), sum(each.framework_seconds for each in comparisons)
    worst = max(comparisons, key=lambda each: each.difference)
    return [
        f"Time {'saved' if theirs >= ours else 'lost'}: {duration(abs(theirs - ours))}. These calls take "
        f"{duration(theirs)} in stock {framework} and {duration(ours)} with convgrad ({theirs / ours:.2f}x).",
        f"Largest relative difference: {worst.difference:.1e}, in {name_of(worst)}",
    ]
