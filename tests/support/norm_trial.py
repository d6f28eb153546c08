"""One call of `normalize` and of its gradient, held against the reference."""

import numpy as np

import convgrad
from support import reference
from support.accuracy import BOUNDS, FUSED_UNIT_FACTOR, Expected, assert_equal
from support.arrays import DENSE, FIRST, Guarded, accumulation_type, from_layout, normals, to_layout
from support.conv_trial import expected_channel_sums
from support.machine import THREAD_COUNTS, check_everywhere
from support.reference import float64
from support.unit_trial import IMAGES

SLOPE = 0.2


class NormTrial:
    """`groups` is 0 for a batch norm. `storages` maps operands and results to a Storage, as for a UnitTrial."""

    def __init__(
        self,
        shape,
        groups,
        dtype,
        storages,
        *,
        act=None,
        mode="train",
        adds=False,
        layout=FIRST,
        accumulate=False,
        seed=0,
    ):
        self.groups, self.dtype, self.storages, self.layout = groups, dtype, storages, layout
        self.options = {"act": act, "slope": SLOPE, "mode": mode, "layout": layout}
        rng, channels, wide = np.random.default_rng(seed), shape[1], accumulation_type(dtype)
        drawn = {
            "x": (normals(rng, shape, wide) + reference.per_channel(rng.uniform(-1, 1, channels), len(shape))).astype(
                dtype
            ),
            "scale": (rng.uniform(0.5, 3, channels) * rng.choice([1, 1, -1], channels)).astype(wide),
            "bias": normals(rng, channels, wide) / 2,
        } | ({"z": normals(rng, shape, dtype)} if adds else {})
        self.inputs = {name: self._storage(name).place(array) for name, array in drawn.items()}
        self.running = normals(rng, channels, wide) / 2, rng.uniform(0.5, 2, channels).astype(wide)
        self.dy = self._storage("dy").place(normals(rng, shape, dtype))
        self.initial = {name: normals(rng, a.shape, a.dtype) for name, a in drawn.items() if accumulate}
        x, scale, bias = (float64(self.inputs[name]) for name in ("x", "scale", "bias"))
        if groups:
            self.norm = reference.group_norm(x, scale, bias, groups)
        else:
            self.norm = reference.batch_norm(x, scale, bias, *self.running, train=mode == "train")
        self.argument = self.norm.y + float64(self.inputs.get("z", 0))
        self.y = reference.activate(self.argument, act, SLOPE)
        self._slopes = reference.derivative(self.argument, None, act) if act in reference.CURVES else None

    def _storage(self, name):
        return self.storages.get(name, DENSE)

    def _seen(self, name, array):
        return to_layout(array, self.layout) if name in IMAGES else array

    def forward(self, out=None, running=None, **replacements):
        arrays = {name: self._seen(name, array) for name, array in (self.inputs | replacements).items()}
        if self.groups:
            norm = convgrad.GroupNorm(arrays["scale"], arrays["bias"], self.groups)
        else:
            norm = convgrad.BatchNorm(arrays["scale"], arrays["bias"], *(running or map(np.copy, self.running)))
        return convgrad.normalize(arrays["x"], norm, z=arrays.get("z"), out=out, **self.options)

    def run(self, wrt=None):
        y, running = Guarded(self.dy.shape, self.dtype, self._storage("y")), [a.copy() for a in self.running]
        _, saved = self.forward(self._seen("y", y.array), running)
        results = {"y": y.take(), "running_mean": running[0], "running_var": running[1]}
        assert (saved is None) == (self.options["mode"] == "infer")
        if saved is None:
            return results
        results |= {"mean": saved.mean, "invstd": saved.invstd}
        assert (saved.mask is not None) == (self.options["act"] in reference.MASKED)
        if saved.mask is not None:
            results["mask"] = from_layout(saved.unpack_mask(), self.layout)
        wrt, guarded = wrt or tuple(self.inputs), {}
        for name in wrt:
            like = self.inputs[name]
            guarded["d" + name] = Guarded(like.shape, like.dtype, self._storage("d" + name), self.initial.get(name))
        out = tuple(self._seen(name, g.array) for name, g in guarded.items())
        convgrad.normalize_grad(saved, self._seen("dy", self.dy), wrt=wrt, out=out, accumulate=bool(self.initial))
        return results | {name: g.take() for name, g in guarded.items()}

    def expected(self, y):
        norm, act = self.norm, self.options["act"]
        slopes = reference.derivative(self.argument, y, act, SLOPE) if self._slopes is None else self._slopes
        g = float64(self.dy) * slopes
        dx = (reference.group_norm_grad if self.groups else reference.batch_norm_grad)(norm, g)[0]
        gradients = {
            "x": Expected(dx, lambda: dx**2 + float64(self.dy) ** 2),
            "scale": expected_channel_sums(g * norm.unit),
            "bias": expected_channel_sums(g),
            "z": Expected(g, lambda: float64(self.dy) ** 2),
        }
        running = self.running if self.groups else (norm.running_mean, norm.running_var)
        return {"d" + name: gradient.plus(self.initial.get(name)) for name, gradient in gradients.items()} | {
            "y": Expected(self.y, lambda: self.argument**2 + norm.y**2),
            "mean": Expected(norm.mean, lambda: norm.mean**2 + norm.invstd**-2),
            "invstd": Expected(norm.invstd),
            "running_mean": Expected(running[0], lambda: running[0] ** 2 + running[1] / 100),
            "running_var": Expected(running[1]),
        }

    def verify(self, wrt=None, thread_counts=THREAD_COUNTS):
        def check(results):
            if "mask" in results:
                assert_equal(results["mask"], reference.passes(results["y"], self.options["act"]), "mask")
            for name, expected in self.expected(results["y"]).items():
                if name in results:
                    expected.assert_within(FUSED_UNIT_FACTOR * BOUNDS["direct"][self.dtype], results[name], name)

        check_everywhere(lambda: self.run(wrt), check, thread_counts)
