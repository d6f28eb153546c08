"""Padding modes, as a lazy padded array and its adjoint. Only the chunks at the ends of an axis get new tasks."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from convgrad._borders import stretches

Pairs = Sequence[tuple[int, int]]  # the padding of each spatial axis of [N, C, *size]


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def _runs(before: int, length: int, after: int, mode: str) -> list[tuple[slice, Any]]:
    return list(stretches(range(-before, length + after), length, mode))


def padded_chunks(chunks: Sequence[tuple[int, ...]], padding: Pairs) -> list[tuple[int, ...]]:
    """The padding joins the chunks that it touches."""
    grown = [list(lengths) for lengths in chunks]
    for lengths, (before, after) in zip(grown[2:], padding, strict=True):
        lengths[0] += before
        lengths[-1] += after
    return list(map(tuple, grown))


def pad(image: da.Array, padding: Pairs, mode: str) -> da.Array:
    chunks = padded_chunks(image.chunks, padding)
    for axis, (before, after) in enumerate(padding, 2):
        parts = []
        for places, cells in _runs(before, image.shape[axis], after, mode):
            shape = (*image.shape[:axis], places.stop - places.start, *image.shape[axis + 1 :])
            parts.append(da.broadcast_to(image[_along(axis, cells)], shape))
        image = da.concatenate(parts, axis).rechunk({axis: chunks[axis]})
    return image


def fold(padded: da.Array, padding: Pairs, mode: str) -> da.Array:
    for axis, (before, after) in enumerate(padding, 2):
        length = padded.shape[axis] - before - after
        image = padded[_along(axis, slice(before, before + length))].copy()
        for places, cells in _runs(before, length, after, mode):
            if places.start != before:
                part, repeated = padded[_along(axis, places)], range(length)[cells]
                if len(repeated) < part.shape[axis]:
                    wide = np.promote_types(part.dtype, np.float64)  # since a border may be very long
                    part = part.rechunk({axis: -1}).sum(axis, wide, keepdims=True).astype(part.dtype)
                forward = _along(axis, slice(min(repeated), max(repeated) + 1))
                image[forward] = image[forward] + (np.flip(part, axis) if repeated.step < 0 else part)
        padded = image
    return padded
