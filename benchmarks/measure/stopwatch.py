"""Times calls in this process."""

from collections.abc import Callable
from statistics import median
from time import perf_counter


def seconds(call: Callable[[], object]) -> float:
    began = perf_counter()
    call()
    return perf_counter() - began


def paired_seconds(first: Callable[[], object], second: Callable[[], object], turns: int) -> tuple[float, float]:
    """Typical times whose ratio is the median over turns. The machine's mood changes more slowly than a turn."""
    pairs = [(seconds(first), seconds(second)) for _ in range(turns)]
    typical = median(one for one, _ in pairs)
    return typical, typical * median(other / one for one, other in pairs)
