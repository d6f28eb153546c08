"""One fused unit's operands, run forward and backward and held against the reference."""

from functools import partial
from math import prod

import numpy as np

import convgrad
from support import reference
from support.accuracy import BOUNDS, FUSED_UNIT_FACTOR, Expected, assert_equal
from support.arrays import DENSE, FIRST, Guarded, Storage, accumulation_type, from_layout, normals, to_layout
from support.conv_trial import expected_channel_sums, expected_dw, expected_dx
from support.layers import Layer
from support.machine import THREAD_COUNTS, check_everywhere
from support.reference import MASKED, float64, per_channel, sum_per_channel

MODES = ("train", "frozen", "infer")
RESIDUALS = ("plain", "added", "shortcut")
IMAGES = ("x", "z", "dy", "y", "dx", "dz")
# The suffix on the names that belong to each convolution, by the name of its input.
SUFFIXES = {"x": "", "z": "_z"}


def images_in(order):
    return dict.fromkeys(IMAGES, Storage(order))


def shortcut_for(layer, *, channels=5, kernel=1, stride=2):
    """A layer of a geometry of its own with the same output shape."""
    batch, outputs, *size = layer.y
    z_shape = (batch, channels, *((extent - 1) * stride + 1 for extent in size))
    return Layer(z_shape, (outputs, channels, *[kernel] * len(size)), stride=stride, padding="same")


class UnitTrial:
    """`residual` is one of RESIDUALS, or the shortcut's Layer. `storages` maps operands and results to a Storage.

    Operands go by their names in `wrt`, and gradients by those after a "d". Arrays are held channels-first.
    """

    def __init__(
        self, layer, dtype, mode, residual, storages, *, act="relu", layout=FIRST, accumulate=False, seed=0, **norm
    ):
        self.dtype, self.mode, self.storages, self.act = dtype, mode, storages, act
        self.layout, self.accumulate, self.norm_options = layout, accumulate, norm
        self.layers = {"x": layer}
        if residual not in ("plain", "added"):
            self.layers["z"] = shortcut_for(layer) if residual == "shortcut" else residual

        rng = np.random.default_rng(seed)
        drawn, self.running = {}, {}
        for image, branch in self.layers.items():
            suffix, channels, wide = SUFFIXES[image], branch.w[0], accumulation_type(dtype)
            drawn[image] = normals(rng, branch.x, dtype)
            drawn["w" + suffix] = (rng.standard_normal(branch.w) / np.sqrt(prod(branch.w[1:]))).astype(dtype)
            drawn["scale" + suffix] = (rng.uniform(0.5, 2, channels) * rng.choice([1, 1, -1], channels)).astype(wide)
            drawn["bias" + suffix] = normals(rng, channels, wide) / 2
            self.running["mean" + suffix] = normals(rng, channels, wide) / 2
            self.running["var" + suffix] = rng.uniform(0.5, 2, channels).astype(wide)
        if residual == "added":
            drawn["z"] = normals(rng, layer.y, dtype)
        self.inputs = {name: self._storage(name).place(array) for name, array in drawn.items()}
        self.dy = self._storage("dy").place(normals(rng, layer.y, dtype))
        self.initial = {name: normals(rng, a.shape, a.dtype) for name, a in drawn.items() if accumulate}
        self.norms = {image: self._reference_norm(image) for image in self.layers}
        self.expected = self._expected_forward()
        self._mask = self._gradients = None

    def _storage(self, name):
        return self.storages.get(name, DENSE)

    def _seen(self, name, array):
        return to_layout(array, self.layout) if name in IMAGES else array

    def _reference_norm(self, image):
        suffix, arrays = SUFFIXES[image], self.inputs | self.running
        c = reference.conv(arrays[image], arrays["w" + suffix], **self.layers[image].options)
        bn = (arrays[name + suffix] for name in ("scale", "bias", "mean", "var"))
        return reference.batch_norm(c, *bn, train=self.mode == "train", **self.norm_options)

    def _expected_forward(self):
        terms = [norm.y for norm in self.norms.values()]
        if "z" in self.inputs and "z" not in self.layers:
            terms.append(float64(self.inputs["z"]))
        self.argument = sum(terms)
        y = reference.activate(self.argument, self.act)
        expected = {"y": Expected(y, lambda: sum(term**2 for term in terms))}
        for image, norm in self.norms.items():
            expected |= {name + SUFFIXES[image]: e for name, e in self._expected_statistics(image, norm).items()}
        return expected

    def _expected_statistics(self, image, norm):
        mean, running_mean = Expected(norm.mean), Expected(norm.running_mean)
        if norm.train:
            momentum = self.norm_options.get("momentum", 0.9)
            mean = Expected(norm.mean, lambda: sum_per_channel((norm.conv / norm.count) ** 2))
            running_mean = Expected((1 - momentum) * norm.mean, lambda: (1 - momentum) ** 2 * mean.squares())
            running_mean = running_mean.plus(momentum * float64(self.running["mean" + SUFFIXES[image]]))
        expected = {"running_mean": running_mean, "running_var": Expected(norm.running_var)}
        if self.mode != "infer":
            expected |= {"conv": Expected(norm.conv), "mean": mean, "invstd": Expected(norm.invstd)}
        return expected

    def slopes(self, results):
        """The activation's derivative, on the side of each kink that the results are on."""
        if self.act != "hardswish":
            return reference.derivative(self.argument, results["y"], self.act)
        argument = float64(self.inputs.get("z", 0) if "z" not in self.layers else 0)
        for image in self.layers:
            stored = {name: float64(results[name + SUFFIXES[image]]) for name in ("conv", "mean", "invstd")}
            scale, bias = (float64(self.inputs[name + SUFFIXES[image]]) for name in ("scale", "bias"))
            mean, gain, bias = (per_channel(a, self.dy.ndim) for a in (stored["mean"], stored["invstd"] * scale, bias))
            argument = argument + (stored["conv"] - mean) * gain + bias
        return reference.derivative(argument, results["y"], self.act)

    def expected_gradients(self, mask):
        """`mask` may be any factors of dy."""
        if self._gradients is None or not np.array_equal(mask, self._mask):
            dy = np.where(mask, float64(self.dy) * mask, 0)
            gradients = {"z": Expected(dy)}
            for image, layer in self.layers.items():
                suffix, norm = SUFFIXES[image], self.norms[image]
                dc = reference.batch_norm_grad(norm, dy)[0]
                gradients[image] = expected_dx(layer.x, self.inputs["w" + suffix], dc, layer.options)
                gradients["w" + suffix] = expected_dw(self.inputs[image], layer.w, dc, layer.options)
                gradients["scale" + suffix] = expected_channel_sums(dy * norm.unit)
                gradients["bias" + suffix] = expected_channel_sums(dy)
            self._mask = mask
            self._gradients = {"d" + name: gradients[name].plus(self.initial.get(name)) for name in self.inputs}
        return self._gradients

    def forward(self, algorithm="direct", out=None, **replacements):
        """(y, saved) from convgrad. Running statistics are copies unless they are among the replacements."""
        arrays = self.inputs | {name: array.copy() for name, array in self.running.items()} | replacements
        arrays = {name: self._seen(name, array) for name, array in arrays.items()}

        def bn(suffix):
            return convgrad.BatchNorm(*(arrays[name + suffix] for name in ("scale", "bias", "mean", "var")))

        shortcut = None
        if "z" in self.layers:
            shortcut = convgrad.Shortcut(arrays["w_z"], bn("_z"), **self.layers["z"].options)
        options = self.layers["x"].options | self.norm_options
        options |= {"act": self.act, "mode": self.mode, "layout": self.layout, "algorithm": algorithm, "out": out}
        return convgrad.resnet_unit(arrays["x"], arrays["w"], bn(""), z=arrays.get("z"), shortcut=shortcut, **options)

    def run(self, algorithm, wrt=None):
        wrt = wrt or tuple(self.inputs)
        y = Guarded(self.dy.shape, self.dtype, self._storage("y"))
        running = {name: Guarded(a.shape, a.dtype, self._storage("running"), a) for name, a in self.running.items()}
        _, saved = self.forward(algorithm, self._seen("y", y.array), **{name: g.array for name, g in running.items()})
        # Taking y overwrites it, which shows that the gradient does not read it.
        results = {"y": y.take()} | {"running_" + name: g.take() for name, g in running.items()}
        if self.mode == "infer":
            assert saved is None
            return results
        for suffix in map(SUFFIXES.get, self.layers):
            results["conv" + suffix] = from_layout(getattr(saved, "conv" + suffix), self.layout)
            results |= {name + suffix: getattr(saved, name + suffix) for name in ("mean", "invstd")}
        if self.act in MASKED:
            results["mask"] = from_layout(saved.unpack_mask(), self.layout)
        guarded = {}
        for name in wrt:
            like = self.inputs[name]
            guarded["d" + name] = Guarded(like.shape, like.dtype, self._storage("d" + name), self.initial.get(name))
        out = tuple(self._seen(name, g.array) for name, g in guarded.items())
        convgrad.resnet_unit_grad(saved, self._seen("dy", self.dy), wrt=wrt, out=out, accumulate=self.accumulate)
        return results | {name: g.take() for name, g in guarded.items()}

    def check(self, algorithm, results):
        bound = FUSED_UNIT_FACTOR * BOUNDS[algorithm][self.dtype]
        for name, expected in self.expected.items():
            expected.assert_within(bound, results[name], name)
        if self.mode != "train":
            for name, before in self.running.items():
                assert_equal(results["running_" + name], before, name)
        if self.mode != "infer":
            if self.act in MASKED:
                assert_equal(results["mask"], reference.passes(results["y"], self.act), "mask")
            for name, expected in self.expected_gradients(self.slopes(results)).items():
                if name in results:
                    expected.assert_within(bound, results[name], name)

    def verify(self, algorithm, wrt=None, thread_counts=THREAD_COUNTS):
        check_everywhere(lambda: self.run(algorithm, wrt), partial(self.check, algorithm), thread_counts)
