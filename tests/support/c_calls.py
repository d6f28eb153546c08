"""One valid call of each operation through the C table, beside the facade's results for the same operands."""

import ctypes as c
from dataclasses import dataclass, field

import numpy as np

import convgrad
from convgrad._borders import MODES
from support import c_table
from support.accuracy import same_bits
from support.arrays import FLOAT32, accumulation_type, normals
from support.c_table import TYPE_ERROR, VALUE_ERROR, ints, sized, tensor, window


@dataclass
class TableCall:
    """`tensors` holds every tensor by name, also those that `arguments` reaches through a branch."""

    operation: str
    arguments: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    expected: dict = field(default_factory=dict)
    before: dict = field(default_factory=dict)

    def reads(self, name, array):
        self.tensors[name] = tensor(array)
        return self.tensors[name]

    def writes(self, name, expected, initial=None):
        array = np.full(expected.nbytes, 0xFF, np.uint8).view(expected.dtype).reshape(expected.shape)
        if initial is not None:
            array[...] = initial
        self.expected[name], self.before[name] = expected, array.copy()
        return self.reads(name, array)

    def run(self, **settings):
        self.context = sized(c_table.Context, **settings)
        return getattr(c_table.API, self.operation)(self.context, *self.arguments.values())

    @property
    def message(self):
        return self.context.message.decode()

    def _holds(self, arrays):
        return all(same_bits(self.tensors[name].array, array) for name, array in arrays.items())

    def matches_facade(self):
        return self._holds(self.expected)

    def wrote_nothing(self):
        return self._holds(self.before)


class Draw:
    """Random operands and sizes. Sizes grow with `scale`; at 0 they are tiny."""

    def __init__(self, dtype, seed, scale):
        self.dtype, self.rng, self.scale = dtype, np.random.default_rng(seed), scale

    def __call__(self, *shape):
        return normals(self.rng, shape, self.dtype)

    def sizes(self, *units):
        return [int(self.rng.integers(2 + unit * self.scale // 2, 5 + unit * self.scale)) for unit in units]


def _convolution(call, draw):
    batch, ins, outs, *size = draw.sizes(0, 24, 24, 14, 14)
    groups, options = 1, sized(c_table.ConvOptions, window=window(padding=1), groups=1)
    if draw.rng.random() < 0.25:
        groups = options.groups = outs = ins
    x, w, dy = draw(batch, ins, *size), draw(outs, ins // groups, 3, 3), draw(batch, outs, *size)
    if call.operation == "conv":
        bias = draw(outs)
        return {"x": x, "w": w, "bias": bias}, {"y": convgrad.conv(x, w, bias, padding=1, groups=groups)}, options
    if call.operation == "conv_transpose":
        bias = draw(ins)
        x = convgrad.conv_transpose(dy, w, bias=bias, padding=1, groups=groups)
        return {"y": dy, "w": w, "size": ints(*size), "bias": bias}, {"x": x}, options
    gradients = convgrad.conv_grad(x, w, dy, padding=1, groups=groups, wrt=("x", "w", "bias"))
    return {"x": x, "w": w, "dy": dy}, dict(zip(("dx", "dw", "dbias"), gradients, strict=True)), options


def _columns(call, draw):
    vol = draw(*draw.sizes(3, 8, 8, 8))
    col = convgrad.vol2col(vol, (3, 2, 3), stride=2, padding=1)
    options = sized(c_table.ColumnsOptions, window=window(stride=2, padding=1), axes=3)
    if call.operation == "vol2col":
        return {"vol": vol, "kernel": ints(3, 2, 3)}, {"col": col}, options
    vol = convgrad.col2vol(col, vol.shape[1:], stride=2, padding=1)
    return {"col": col, "size": ints(*vol.shape[1:])}, {"vol": vol}, options


def _slice(call, draw):
    rows, columns = draw.sizes(60, 60)
    dy, options = draw(rows, columns), sized(c_table.SliceOptions, start=ints(1, 2 * columns), step=ints(2, -2))
    dx = convgrad.slice_grad(dy, (2 * rows, 2 * columns + 1), np.s_[1::2, :0:-2])
    return {"dy": dy}, {"dx": dx}, options


def _prelu(call, draw):
    shape = draw.sizes(3, 7, 200)
    x, alpha, dy, options = draw(*shape), draw(shape[1]), draw(*shape), sized(c_table.PreluOptions)
    if call.operation == "prelu":
        alpha = alpha.astype(np.float64)  # slopes of another type are converted, which takes scratch
        return {"x": x, "alpha": alpha}, {"y": convgrad.prelu(x, alpha)}, options
    dx, dalpha = convgrad.prelu_grad(x, alpha, dy)
    return {"x": x, "alpha": alpha, "dy": dy}, {"dx": dx, "dalpha": dalpha}, options


def _unit(call, draw):
    batch, ins, outs, height, width = draw.sizes(0, 12, 12, 10, 10)
    x, w, dy = draw(batch, ins, height, width), draw(outs, ins, 3, 3), draw(batch, outs, height, width)
    z, w_z, wide = draw(batch, 5, 2 * height, 2 * width), draw(outs, 5, 1, 1), accumulation_type(x.dtype)
    main, second = (convgrad.BatchNorm(*draw(2, outs), np.zeros(outs, wide), np.ones(outs, wide)) for _ in range(2))
    y, saved = convgrad.resnet_unit(x, w, main, z=z, shortcut=convgrad.Shortcut(w_z, second, stride=2), padding=1)
    gradients = iter(convgrad.resnet_unit_grad(saved, dy))
    forward = call.operation == "resnet_unit"
    state = call.writes if forward else call.reads

    def branch(suffix, image, filters, bn, geometry):
        parts = {name: call.reads(name + suffix, a) for name, a in (("x", image), ("w", filters), ("scale", bn.scale))}
        parts |= {name: state(name + suffix, getattr(saved, name + suffix)) for name in ("conv", "mean", "invstd")}
        if forward:
            parts["bias"] = call.reads("bias" + suffix, bn.bias)
            parts["running_mean"] = call.writes("running_mean" + suffix, bn.mean, 0)
            parts["running_var"] = call.writes("running_var" + suffix, bn.var, 1)
        else:
            parts |= {name: call.writes(name + suffix, next(gradients)) for name in ("dx", "dw", "dscale", "dbias")}
        return sized(c_table.Branch, window=geometry, groups=1, **{name: c.pointer(t) for name, t in parts.items()})

    given = {
        "main": branch("", x, w, main, window(padding=1)),
        "shortcut": branch("_z", z, w_z, second, window(stride=2)),
    }
    mask = state("mask", saved.mask)
    given |= {"z": None, "y": call.writes("y", y), "mask": mask} if forward else {"mask": mask, "dy": dy, "dz": None}
    return given, {}, sized(c_table.UnitOptions, momentum=0.9, eps=1e-5, activation=c_table.ACT_RELU)


def _normalize(call, draw):
    batch, members, *size = draw.sizes(0, 4, 14, 14)
    x, z, dy = draw(3, batch, 3 * members, *size)
    scale, bias = draw(2, 3 * members)
    y, saved = convgrad.normalize(x, convgrad.GroupNorm(scale, bias, 3), z=z, act="relu")
    forward = call.operation == "normalize"
    state = call.writes if forward else call.reads
    parts = {"x": call.reads("x", x), "scale": call.reads("scale", scale)}
    parts |= {name: state(name, getattr(saved, name)) for name in ("mean", "invstd")}
    if forward:
        parts["bias"] = call.reads("bias", bias)
        given = {"z": z, "y": call.writes("y", y), "mask": state("mask", saved.mask)}
    else:
        *gradients, dz = convgrad.normalize_grad(saved, dy)
        parts |= {name: call.writes(name, g) for name, g in zip(("dx", "dscale", "dbias"), gradients, strict=True)}
        given = {"z": None, "mask": state("mask", saved.mask), "dy": dy, "dz": call.writes("dz", dz)}
    norm = sized(c_table.Norm, groups=3, **{name: c.pointer(part) for name, part in parts.items()})
    return {"norm": norm} | given, {}, sized(c_table.UnitOptions, momentum=0.9, eps=1e-5, activation=c_table.ACT_RELU)


OPERATIONS = {
    **dict.fromkeys(("conv", "conv_transpose", "conv_grad"), _convolution),
    **dict.fromkeys(("vol2col", "col2vol"), _columns),
    "slice_grad": _slice,
    **dict.fromkeys(("prelu", "prelu_grad"), _prelu),
    **dict.fromkeys(("resnet_unit", "resnet_unit_grad"), _unit),
    **dict.fromkeys(("normalize", "normalize_grad"), _normalize),
}


def table_call(operation, dtype=FLOAT32, seed=0, scale=1):
    call = TableCall(operation)
    given, results, options = OPERATIONS[operation](call, Draw(dtype, seed, scale))
    call.arguments = {name: call.reads(name, a) if isinstance(a, np.ndarray) else a for name, a in given.items()}
    call.arguments |= {name: call.writes(name, array) for name, array in results.items()} | {"options": options}
    return call


def conv_through_table(layer, source, w, bias, result, *, transposed=False, added=None):
    """Writes `result` with a ReLU, from the arrays just as they lie."""
    geometry = layer.window
    sides = geometry.stride, geometry.dilation, *zip(*geometry.padding, strict=True)
    options = sized(c_table.ConvOptions, window=c_table.Window(*[(c.c_int64 * 3)(*each) for each in sides]))
    options.groups, options.activation = layer.groups, c_table.ACT_RELU
    options.padding_mode = MODES.index(layer.padding_mode or "zeros")
    options.added = None if added is None else c.pointer(tensor(added))
    call = TableCall("conv_transpose" if transposed else "conv")
    size = [ints(*layer.x[2:])] if transposed else []
    call.arguments = dict(enumerate([tensor(source), tensor(w), *size, tensor(bias), tensor(result), options]))
    assert call.run() == c_table.OK, call.message


def _lengthen(described):
    described.shape[described.ndim - 1] += 2**62


# How to spoil a tensor, the status that follows, and words of its message.
FAULTS = {
    "null data": (lambda described: setattr(described, "data", None), VALUE_ERROR, "NULL data"),
    "null shape": (lambda described: setattr(described, "shape", None), VALUE_ERROR, "NULL shape"),
    "negative rank": (lambda described: setattr(described, "ndim", -1), VALUE_ERROR, "-1 axes"),
    "huge rank": (lambda described: setattr(described, "ndim", 65), VALUE_ERROR, "65 axes"),
    "wrong type": (lambda described: setattr(described.dtype, "code", 0), TYPE_ERROR, "type"),
    "on a GPU": (lambda described: setattr(described.device, "device_type", c_table.CUDA), TYPE_ERROR, "device"),
    "huge length": (_lengthen, VALUE_ERROR, "expected"),
}
