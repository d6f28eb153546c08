"""Makes random calls of every operation on this build and on another, and fails if any bit of a result differs.

python -m tools.compare_builds CHECKOUT [--layers N], where CHECKOUT is a built checkout of another commit.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import convgrad
from benchmarks.measure.other_build import load_other_build
from convgrad._activations import ACTIVATIONS
from convgrad._borders import MODES

Call = Callable[[Any], Any]  # takes the library


class Draw:
    """One random layer, in one type and memory order."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick(np.float32, np.float32, np.float64, np.float16, bfloat16)
        self.channels_last = self.pick(False, True)
        rank, few, many = self.pick(1, 2, 2, 3), int(self.rng.integers(1, 9)), int(self.rng.integers(9, 200))
        wide = 16 * int(self.rng.integers(1, 9))
        groups, ins, outs = self.pick((1, many, wide), (1, wide, wide), (1, few, many), (1, many, few), (many, 1, 1),
                                      (wide, 1, few), (wide // 2, few, few), (2, wide, many))  # fmt: skip
        self.kernel = tuple(self.pick(*[self.pick(1, 3, 3, 3, 5, 2, 7)] * 9, 1, 4) for _ in range(rank))
        if few * many < 100 and self.pick(False, True):  # a long filter over few channels
            groups, ins, outs = self.pick((1, 1, 1), (few, 1, 1), (1, 2, few))
            self.kernel = (int(self.rng.integers(64, 2000) ** (1 / rank)),) * rank
        self.window = {"stride": self.pick(1, 1, 1, 1, 2, 3), "dilation": self.pick(1, 1, 1, 2), "padding": "same"}
        pixels = min(10 ** self.rng.uniform(5, 9) / (groups * ins * outs * np.prod(self.kernel)), 1e6 / (groups * many))
        size = [2 + int(pixels ** (1 / rank) * self.rng.uniform(0.5, 1.5)) for _ in range(rank)]
        self.x = self.image((self.pick(2, 3, 4), groups * ins, *size))
        self.w = self.rng.standard_normal((groups * outs, ins, *self.kernel), np.float32).astype(self.dtype)
        self.dy = self.image((len(self.x), len(self.w), *(-(-length // self.window["stride"]) for length in size)))
        self.options = self.window | {"groups": groups, "algorithm": self.pick("auto", "auto", "direct")}

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def image(self, shape: tuple[int, ...]) -> Any:
        values = self.rng.standard_normal((shape[0], *shape[2:], shape[1]), np.float32)
        values[self.rng.random(values.shape[:-1]) < self.pick(0, 0, 0.7)] = 0
        values = np.moveaxis(values.astype(self.dtype), -1, 1)
        return values if self.channels_last else values.copy()


def calls_of(draw: Draw) -> Iterator[tuple[str, Call]]:
    x, w, dy, options = draw.x, draw.w, draw.dy, draw.options
    wrt = draw.pick(("x", "w"), ("x", "w", "bias"), ("x",), ("w",), ("bias",))
    mode, z, per_image = draw.pick("train", "frozen", "infer"), draw.pick(None, dy), draw.pick(False, True)
    act, border = draw.pick("relu", None, *ACTIVATIONS), draw.pick("zeros", "zeros", *MODES)
    slopes, index = draw.rng.random(x.shape[1]), np.s_[..., :: draw.pick(1, 2, -1)]

    def unit(library: Any) -> list[Any]:
        bn = library.BatchNorm.identity(len(w))
        y, saved = library.resnet_unit(x, w, bn, z=z, mode=mode, act=act, **options)
        return [y, bn.mean, bn.var, *(library.resnet_unit_grad(saved, dy) if saved else ())]

    def normalize(library: Any) -> list[Any]:
        scale, bias = w.reshape(len(w), -1)[:, 0], w.reshape(len(w), -1)[:, -1]
        norm = library.GroupNorm(scale, bias, options["groups"]) if per_image else library.BatchNorm.identity(len(w))
        y, saved = library.normalize(dy, norm, z=z, mode=mode, act=act)
        return [y, *(library.normalize_grad(saved, dy[::-1]) if saved else ())]

    def columns(library: Any) -> list[Any]:
        col = library.vol2col(x[:, :5], draw.kernel, **draw.window)
        return [col, library.col2vol(col, x.shape[2:], **draw.window)]

    bordered = options | {"padding_mode": border}
    yield "conv", lambda library: [library.conv(x, w, w.reshape(len(w), -1)[:, 0], **bordered)]
    yield "conv_transpose", lambda library: [library.conv_transpose(dy, w, x.shape[2:], bias=slopes, **bordered)]
    yield "conv_grad", lambda library: library.conv_grad(x, w, dy, wrt=wrt, **bordered)
    yield "normalize", normalize
    yield "fused unit", unit
    yield "columns", columns
    yield "prelu", lambda library: [library.prelu(x, slopes), *library.prelu_grad(x, slopes, x[::-1])]
    yield "slice_grad", lambda library: [library.slice_grad(x[index], x.shape, index)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--layers", type=int, default=1000)
    given = parser.parse_args()
    other, made, differing = load_other_build(given.checkout), Counter[str](), []
    for seed in range(given.layers):
        for name, call in calls_of(Draw(seed)):
            ours, theirs = ([(a.strides, a.tobytes()) for a in call(library)] for library in (convgrad, other))
            made[name] += 1
            if ours != theirs:
                differing.append(f"{name} with seed {seed}")
    print(f"{made.total()} calls, {len(differing)} with other bits")
    sys.exit("\n".join(differing) or None)


if __name__ == "__main__":
    main()
