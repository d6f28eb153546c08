"""Operands on which the transforms have to take most care. Each function changes normal random ones in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.workloads.operands import Operands

Generator = np.random.Generator


def scatter(value: float, share: float | None, operands: Operands, rng: Generator) -> None:
    """In all channels of a share of the pixels, or for None of the last alone."""
    for image in (operands["x"], operands["dy"]):
        pixels = np.moveaxis(image, 1, -1)
        pixels[(-1,) * (image.ndim - 1) if share is None else rng.random(pixels.shape[:-1]) < share] = value


def masked_loss(operands: Operands, _rng: Generator) -> None:
    """Stripes of a fill value in x, and zeros in dy wherever it reads one."""
    reach = operands["w"].shape[-1] // 2
    place = np.arange(operands["x"].shape[-1]) % (8 * reach + 4)
    operands["x"][..., place == reach], operands["dy"][..., place <= 2 * reach] = 1e20, 0


def distances(shape: tuple[int, ...]) -> Any:
    """From the middle."""
    return np.sqrt(sum((place - (length - 1) / 2) ** 2 for place, length in zip(np.indices(shape), shape, strict=True)))


def blobs(operands: Operands, _rng: Generator) -> None:
    """Gaussian blobs that fall through the type's whole range, in every 128 cells."""
    depth = (
        -np.log(float(np.finfo(np.promote_types(operands["x"].dtype, np.float32)).tiny)) / 3
    )  # no product is subnormal
    for image, sign in (operands["x"], -1), (operands["dy"], 1):
        spread = sum((place % 128 / 64 - 1) ** 2 for place in np.indices(image.shape[2:])) / (image.ndim - 2)
        image[...] = np.exp(sign * depth * (spread - 0.5))


def stars(operands: Operands, rng: Generator) -> None:
    """Under a Gaussian, with each result reading about one."""
    operands["w"][...] = np.exp(-8 * (distances(operands["w"].shape[2:]) / operands["w"].shape[-1]) ** 2)
    for image in (operands["x"], operands["dy"]):
        image[...] = np.where(rng.random(image.shape) < 1 / operands["w"][0].size, 1e4 * rng.random(image.shape), 0)


def counts(operands: Operands, rng: Generator) -> None:
    """Under a disc."""
    operands["w"][...] = distances(operands["w"].shape[2:]) <= operands["w"].shape[-1] / 2
    for image in (operands["x"], operands["dy"]):
        image[...] = rng.poisson(0.3, image.shape)


HOSTILE_DATA: dict[str, Callable[[Operands, Generator], None]] = {
    "1e20 in 5%": partial(scatter, 1e20, 0.05),
    "NaN in 5%": partial(scatter, np.nan, 0.05),
    "Inf in 5%": partial(scatter, np.inf, 0.05),
    "all NaN": partial(scatter, np.nan, 1),
    "all Inf": partial(scatter, np.inf, 1),
    "NaN at the end": partial(scatter, np.nan, None),
    "fills under a masked loss": masked_loss,
    "Gaussian blobs": blobs,
    "stars under a Gaussian": stars,
    "counts under a disc": counts,
}
