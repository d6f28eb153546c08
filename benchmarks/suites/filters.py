"""Filtering images, volumes and signals, against OpenCV and SciPy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import cv2
import numpy as np
from scipy import fft, ndimage, signal

import convgrad
from benchmarks.measure.checks import largest_error, largest_relative_error
from benchmarks.measure.machine import core_count
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall, our
from benchmarks.workloads.operands import Array, uniform_noise

Calls = dict[str, Callable[[], Any]]  # by contender

SIDE, KERNELS = 2048, (3, 5, 7, 11, 15, 21, 31, 45, 63)
MOST_PLAIN_TAPS = 49  # beyond which scipy.ndimage takes seconds, and is never the fastest
IMAGE_TYPES = ("uint8", "int16", "int64", "float32", "float64", "complex64")
VOLUME, VOLUME_KERNEL = (64, 256, 256), (15, 31, 31)
SAMPLES, TAPS = 60 * 48_000, (255, 4096, 48_000)
FOURIER_PEERS = ("oaconvolve", "fftconvolve")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Image:
    shape: tuple[int, ...]
    dtype: str
    mode: str  # SciPy's name for its border


IMAGES = {
    "grey float32": Image((SIDE, SIDE), "float32", "constant"),
    "interleaved RGB float32, reflected": Image((SIDE, SIDE, 3), "float32", "reflect"),
    "interleaved RGB uint8, reflected": Image((SIDE, SIDE, 3), "uint8", "reflect"),
}


def _fourier_calls(x: Array, w: Array, mode: str, **options: Any) -> Calls:
    def convolve(name: str) -> Any:
        with fft.set_workers(core_count()):
            return getattr(signal, name)(x, w, mode, **options)

    return {name: partial(convolve, name) for name in FOURIER_PEERS}


def _image_calls(image: Image, taps: int) -> Calls:
    x = ((255 if image.dtype == "uint8" else 1) * uniform_noise(*image.shape)).astype(image.dtype)
    w, floats = uniform_noise(taps, taps), x.astype(np.float32, copy=False)
    w /= w.sum()
    every_axis = w.reshape(taps, taps, *[1] * (x.ndim - 2))
    border = {"constant": cv2.BORDER_CONSTANT, "reflect": cv2.BORDER_REFLECT}[image.mode]
    return {
        "convgrad": partial(convgrad.ndimage.correlate, x, every_axis, mode=image.mode),
        "filter2D": partial(cv2.filter2D, x, -1, w, borderType=border),
        "ndimage": partial(ndimage.correlate, x, every_axis, mode=image.mode),
        "filter2D with zeros": partial(cv2.filter2D, floats, -1, w, borderType=cv2.BORDER_CONSTANT),
        **_fourier_calls(floats, np.flip(every_axis), "same", axes=(0, 1)),
    }


def _volume_calls() -> Calls:
    x, w = uniform_noise(*VOLUME), uniform_noise(*VOLUME_KERNEL)
    ours = partial(convgrad.conv, x[None, None], np.flip(w)[None, None], padding="same")
    return {"convgrad": ours, **_fourier_calls(x, w, "same")}


def _volume_gradient_calls() -> Calls:
    x = uniform_noise(*VOLUME)
    padded = np.pad(x, [(length // 2,) * 2 for length in VOLUME_KERNEL])
    ours = partial(convgrad.conv_grad, x[None, None], (1, 1, *VOLUME_KERNEL), x[None, None], padding="same", wrt="w")
    return {"convgrad": ours, **_fourier_calls(padded, np.flip(x), "valid")}


def _signal_calls(taps: int) -> Calls:
    x, w = uniform_noise(2, SAMPLES) - 0.5, uniform_noise(2, taps) - 0.5
    ours = partial(convgrad.conv, x[None], w[:, None, ::-1], padding=taps - 1, groups=2)
    return {"convgrad": ours, **_fourier_calls(x, w, "full", axes=1)}


def _ndimage_calls(side: int, taps: int, dtype: str) -> Calls:
    x, w = (200 * uniform_noise(side, side)).astype(dtype), uniform_noise(taps, taps).astype(float) / taps**2
    return {"convgrad": partial(convgrad.ndimage.correlate, x, w), "ndimage": partial(ndimage.correlate, x, w)}


def _prepare(make_calls: Callable[[], Calls], name: str) -> TimedCall:
    cv2.setNumThreads(core_count())
    return TimedCall(make_calls()[name], lambda result: [np.squeeze(result)])


def _peer(name: str, make_calls: Callable[[], Calls]) -> Contender:
    return Contender(name, partial(_prepare, make_calls, name), "peer")


def _check(reference: Contender, dtype: str = "float32") -> Check:
    """Whole numbers may differ by one, as libraries round differently."""
    if np.dtype(dtype).kind in "iu":
        return Check([reference], largest_error, 1)
    return Check([reference], largest_relative_error, TOLERANCE)


def _case(group: str, name: str, calls: Callable[[], Calls], peers: list[Contender], dtype: str = "float32") -> Case:
    return Case(group, name, [*peers, our(partial(_prepare, calls, "convgrad"))], _check(peers[0], dtype))


def cases(options: Options) -> Iterator[Case]:
    for (group, image), taps in product(IMAGES.items(), KERNELS):
        calls = partial(_image_calls, image, taps)
        # SciPy's Fourier filters have zeros for a border, and are let off padding and rounding.
        unpadded = _check(_peer("filter2D with zeros", calls))
        peers = [_peer("filter2D", calls), *(replace(_peer(name, calls), check=unpadded) for name in FOURIER_PEERS)]
        peers += [_peer("ndimage", calls)] if taps**2 <= MOST_PLAIN_TAPS else []
        yield _case(group, f"{taps}x{taps}", calls, peers, image.dtype)
    long_filters: list[tuple[str, str, Callable[[], Calls]]] = [
        ("a volume", "conv", _volume_calls),
        ("a volume", "dw", _volume_gradient_calls),
        *(("a minute of stereo", f"{taps} taps", partial(_signal_calls, taps)) for taps in TAPS),
    ]
    for group, name, make_calls in long_filters:
        yield _case(group, name, make_calls, [_peer(peer, make_calls) for peer in FOURIER_PEERS])


def ndimage_types(options: Options) -> Iterator[Case]:
    sizes = (32, 3), *[(1024, taps) for taps in (3, 5, 9, 15, 31)]
    for dtype, (side, taps) in product(IMAGE_TYPES, sizes):
        calls = partial(_ndimage_calls, side, taps, dtype)
        yield _case(dtype, f"{side}x{side} with {taps}x{taps}", calls, [_peer("ndimage", calls)], dtype)
