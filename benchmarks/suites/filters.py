"""`make bench-filters`: images, volumes and signals against OpenCV and SciPy, and the cost of a border."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import cv2
import numpy as np
from scipy import fft, ndimage, signal

import convgrad
from benchmarks.measure.machine import processor_name
from benchmarks.measure.process import keep_freed_memory
from benchmarks.measure.stopwatch import paired_seconds, seconds
from benchmarks.report.table import Table, short_layout, times
from benchmarks.workloads.layers import CONVS
from benchmarks.workloads.problems import LAYOUTS

Call = Callable[[], Any]
Race = tuple[str, Call, dict[str, Call]]  # a name, convgrad's call, and its peers'

THREADS, TURNS = 2, 7
SIDE, KERNELS = 2048, (3, 5, 7, 11, 15, 21, 31, 45, 63)
MOST_PLAIN_TAPS = 49  # beyond which scipy.ndimage takes seconds, and is never the fastest
IMAGE_TYPES = ("uint8", "int16", "int64", "float32", "float64", "complex64")
SAMPLES, TAPS = 60 * 48_000, (255, 4096, 48_000)
MODES = ("reflect", "symmetric", "edge", "wrap")
BORDERED = ("resnet_56", "resnet_14", "resnet_down", "unet3d_48", "mobilenet_dw")
RNG = np.random.default_rng(0)


def noise(*shape: int) -> Any:
    return RNG.random(shape, np.float32)


def fourier_peers(x: Any, w: Any, mode: str, **options: Any) -> dict[str, Call]:
    return {name: partial(getattr(signal, name), x, w, mode, **options) for name in ("oaconvolve", "fftconvolve")}


def images(image: Any, mode: str) -> Iterator[Race]:
    """SciPy's Fourier filters have zeros for a border, and are let off padding and rounding."""
    border = {"constant": cv2.BORDER_CONSTANT, "reflect": cv2.BORDER_REFLECT}[mode]
    for side in KERNELS:
        w = noise(side, side)
        w /= w.sum()
        whole = w.reshape(side, side, *[1] * (image.ndim - 2))
        peers = fourier_peers(image.astype(np.float32), whole, "same", axes=(0, 1))
        peers = {"filter2D": partial(cv2.filter2D, image, -1, w, borderType=border)} | peers
        if w.size <= MOST_PLAIN_TAPS:
            peers["ndimage"] = partial(ndimage.correlate, image, whole, mode=mode)
        yield f"{side}x{side}", partial(convgrad.ndimage.correlate, image, whole, mode=mode), peers


def volumes() -> Iterator[Race]:
    x, w = noise(64, 256, 256), noise(15, 31, 31)
    yield (
        "conv",
        partial(convgrad.conv, x[None, None], np.flip(w)[None, None], padding="same"),
        fourier_peers(x, w, "same"),
    )
    padded = np.pad(x, [(length // 2,) * 2 for length in w.shape])
    ours = partial(convgrad.conv_grad, x[None, None], (1, 1, *w.shape), x[None, None], padding="same", wrt="w")
    yield "dw", ours, fourier_peers(padded, np.flip(x), "valid")


def signals() -> Iterator[Race]:
    x = noise(2, SAMPLES) - 0.5
    for taps in TAPS:
        w = noise(2, taps) - 0.5
        ours = partial(convgrad.conv, x[None], w[:, None, ::-1], padding=taps - 1, groups=2)
        yield f"{taps:,} taps", ours, fourier_peers(x, w, "full", axes=1)


def race(title: str, races: Iterator[Race]) -> Table:
    rows, ratios = [], []
    for name, ours, peers in races:
        result, expected = np.squeeze(ours()), next(iter(peers.values()))()
        if np.abs(result.astype(float) - expected).max() > (1 if result.dtype.kind == "u" else 1e-4 * expected.max()):
            raise SystemExit(f"{title}, {name}: the results differ")
        fastest = min(peers, key=lambda peer: min(seconds(peers[peer]), seconds(peers[peer])))
        our_seconds, their_seconds = paired_seconds(ours, peers[fastest], TURNS)
        ratios.append(their_seconds / our_seconds)
        rows.append([name, fastest, f"{1e3 * our_seconds:.1f}", f"{1e3 * their_seconds:.1f}", times(ratios[-1])])
    note = f"Geometric mean {times(geometric_mean(ratios))}, worst {times(min(ratios))}."
    return Table(title, ["", "fastest peer", "convgrad ms", "peer ms", "speed-up"], rows, [note])


def against_ndimage() -> Table:
    rows = []
    for side, taps in (32, 3), *[(1024, taps) for taps in (3, 5, 9, 15, 31)]:
        w, row = noise(taps, taps).astype(float) / taps**2, [f"{side}x{side}", f"{taps}x{taps}"]
        for dtype in IMAGE_TYPES:
            image = (200 * noise(side, side)).astype(dtype)
            calls = [partial(library.correlate, image, w) for library in (convgrad.ndimage, ndimage)]
            ours, theirs = paired_seconds(calls[0], calls[1], TURNS)
            row.append(times(theirs / ours))
        rows.append(row)
    return Table("Speed-up over scipy.ndimage", ["image", "kernel", *IMAGE_TYPES], rows, [])


def border_row(name: str, layout: str, x: Any, w: Any, **options: Any) -> list[str]:
    x = np.ascontiguousarray(np.moveaxis(x, 1, convgrad.channel_axis(layout)))
    dy, row = convgrad.conv(x, w, layout=layout, **options), [name, short_layout(layout)]
    for call in partial(convgrad.conv, x, w), partial(convgrad.conv_grad, x, w, dy):
        zeros = partial(call, layout=layout, **options)
        pairs = [paired_seconds(zeros, partial(zeros, padding_mode=mode), TURNS) for mode in MODES]
        row.append(" / ".join(f"{bordered / plain:.2f}" for plain, bordered in pairs))
    return row


def borders() -> Table:
    rows = [
        border_row(f"grey {k}x{k}", LAYOUTS[0], noise(1, 1, SIDE, SIDE), noise(1, 1, k, k), padding="same")
        for k in (3, 31)
    ]
    rows.append(border_row("volume", LAYOUTS[0], noise(1, 1, 64, 256, 256), noise(1, 1, 15, 31, 31), padding="same"))
    for layer in (layer for layer in CONVS if layer.name in BORDERED):
        options = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}
        rows += [border_row(layer.name, layout, noise(*layer.x), noise(*layer.w), **options) for layout in LAYOUTS]
    return Table(
        "A border's time over that of zeros", ["", "", "conv", "conv_grad"], rows, [f"In the order {', '.join(MODES)}."]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the titles of the tables to make")
    parser.add_argument("--markdown", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    convgrad.set_num_threads(THREADS)
    cv2.setNumThreads(THREADS)
    colour = noise(SIDE, SIDE, 3)
    races = {
        "Grey, float32": images(noise(SIDE, SIDE), "constant"),
        "Interleaved RGB, float32, reflected": images(colour, "reflect"),
        "Interleaved RGB, uint8, reflected": images((255 * colour).astype(np.uint8), "reflect"),
        "A volume": volumes(),
        "A minute of stereo": signals(),
    }
    with fft.set_workers(THREADS):
        for title in (title for title in races if arguments.only in title):
            race(title, races[title]).show(arguments.markdown)
    if arguments.only in "ndimage":
        against_ndimage().show(arguments.markdown)
    if arguments.only in "borders":
        borders().show(arguments.markdown)
    print(f"{processor_name()}; OpenCV {cv2.__version__}.")


if __name__ == "__main__":
    main()
