"""An array of XLA's, seen with its groups as an axis of their own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from jax import lax

Ints = Sequence[int]

GROUP, FIRST, SECOND = range(3)


class View(NamedTuple):
    """Its axes are the group, two more, and the spatial ones. `places` has their places in `stored`, in C order."""

    stored: tuple[int, ...]
    places: tuple[int, ...]
    flipped: bool = False  # along every spatial axis

    @classmethod
    def of(cls, shape: Ints, spec: Ints, split: int, groups: int) -> Self:
        """`spec` is as in JAX's dimension numbers. The groups are the slow part of FIRST or SECOND, by `split`."""
        at = spec[split - 1]
        stored = (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :])
        return cls(stored, (at, *[place + (place >= at) for place in spec]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([self.stored[place] for place in self.places])

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[3:]

    @property
    def _strides(self) -> list[int]:
        return [math.prod(self.stored[place + 1 :]) for place in self.places]

    def swapped(self) -> Self:
        group, first, second, *spatial = self.places
        return self._replace(places=(group, second, first, *spatial))

    def reversed(self) -> Self:
        return self._replace(flipped=not self.flipped)

    def resized(self, size: Ints) -> Self:
        lengths = dict(zip(self.places[3:], size, strict=True))
        return self._replace(stored=tuple([lengths.get(place, old) for place, old in enumerate(self.stored)]))

    def joinable(self, axis: int) -> Self:
        """This view, or else a like one of another array, in which one stride steps through the groups and `axis`."""
        shape, strides = self.shape, self._strides
        if 1 in (shape[GROUP], shape[axis]) or strides[GROUP] == shape[axis] * strides[axis]:
            return self
        order = sorted(range(1, len(shape)), key=self.places.__getitem__)
        order.insert(order.index(axis), GROUP)
        return type(self)(
            tuple([shape[each] for each in order]), tuple(map(order.index, range(len(shape)))), self.flipped
        )

    def moved_to(self, other: "View", array: Any) -> Any:
        """This view's array, rearranged as the other's."""
        if other.places == self.places:
            return array
        order = [self.places[other.places.index(place)] for place in range(len(self.places))]
        return lax.transpose(lax.reshape(array, self.stored), order)

    def words(self, axis: int, starts: Ints | None = None, size: Ints | None = None) -> list[int]:
        """The handler's View of the cells from `starts` on, with the groups joined to `axis`."""
        shape, strides, offset = [*self.shape[:3], *(size or self.size)], self._strides, 0
        for at, start in enumerate(starts or [0] * len(self.size), 3):
            if self.flipped:
                offset, strides[at] = offset + (self.shape[at] - 1) * strides[at], -strides[at]
            offset += start * strides[at]
        if shape[axis] == 1:
            strides[axis] = strides[GROUP]
        shape[axis] *= shape[GROUP]
        unused = [0] * (6 - len(shape))
        return [offset, *shape[1:], *unused, *strides[1:], *unused]
