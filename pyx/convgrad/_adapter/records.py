"""What a report holds: the calls of one kind, their comparison with the framework, and the totals of both."""

from typing import Any, NamedTuple, TypeAlias

Shapes = tuple[tuple[int, ...], ...]


class Entry(NamedTuple):
    """The calls of one operator on one set of shapes that ran in the same place, for the same reason."""

    operator: str
    shapes: Shapes
    reason: str | None
    """Why they were left to the framework. None if they ran on convgrad."""
    calls: int
    seconds: float
    """In all, less that of any listed calls that they made."""

    @property
    def key(self) -> object:
        return self.operator, self.shapes, self.reason

    def plus(self, other: "Entry") -> "Entry":
        return Entry(self.operator, self.shapes, self.reason, self.calls + other.calls, self.seconds + other.seconds)


class Comparison(NamedTuple):
    """The calls of one operator on one set of shapes, of which a sample was repeated with convgrad and without."""

    operator: str
    shapes: Shapes
    calls: int
    seconds: float
    """What they all take with convgrad, going by the sample."""
    framework_seconds: float
    """What they all take without it, likewise."""
    difference: float
    """The largest in the sample: the norm of the difference between the results, over the norm of the framework's."""
    overhead_seconds: float
    """What the comparing itself took."""

    @property
    def key(self) -> object:
        return self.operator, self.shapes

    def plus(self, other: "Comparison") -> "Comparison":
        return self._replace(
            calls=self.calls + other.calls,
            seconds=self.seconds + other.seconds,
            framework_seconds=self.framework_seconds + other.framework_seconds,
            difference=max(self.difference, other.difference),
            overhead_seconds=self.overhead_seconds + other.overhead_seconds,
        )


Record: TypeAlias = Entry | Comparison


class Totals:
    """Sums the records that have the same key."""

    def __init__(self) -> None:
        self._by_key: dict[object, Any] = {}

    def add(self, record: Record) -> Record:
        """Returns the new total."""
        earlier = self._by_key.get(record.key)
        total = self._by_key[record.key] = earlier.plus(record) if earlier else record
        return total

    @property
    def entries(self) -> list[Entry]:
        """The longest first."""
        entries = [total for total in self._by_key.values() if isinstance(total, Entry)]
        return sorted(entries, key=lambda entry: -entry.seconds)

    @property
    def comparisons(self) -> list[Comparison]:
        """The longest on the framework first."""
        comparisons = [total for total in self._by_key.values() if isinstance(total, Comparison)]
        return sorted(comparisons, key=lambda comparison: -comparison.framework_seconds)
