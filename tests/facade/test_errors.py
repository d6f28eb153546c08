"""Bad arguments: the error names the argument, and nothing has been written when it comes."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import convgrad
from support.accuracy import same_bits

EITHER = (ValueError, TypeError)
X, W, Y, COL = (2, 4, 6, 7), (6, 4, 3, 3), (2, 6, 4, 5), (2, 4, 3, 3, 4, 5)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def blank(*shape, dtype=np.float32):
    return np.full(shape, 77, dtype)


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


def batch_norm(channels=6, **replacements):
    arrays = {"scale": ones(channels), "bias": ones(channels), "mean": blank(channels), "var": blank(channels)}
    return convgrad.BatchNorm(**arrays | replacements)


def saved_state(mode="train"):
    return convgrad.resnet_unit(ones(*X), ones(*W), batch_norm(), mode=mode)[1]


# Arguments with which each function succeeds, made anew for every test.
VALID = {
    "conv": lambda: {"x": ones(*X), "w": ones(*W), "out": blank(*Y)},
    "conv_grad": lambda: {"x": ones(*X), "w": ones(*W), "dy": ones(*Y), "out": (blank(*X), blank(*W))},
    "conv_transpose": lambda: {"y": ones(*Y), "w": ones(*W), "size": X[2:], "out": blank(*X)},
    "vol2col": lambda: {"vol": ones(*X), "kernel": W[2:], "out": blank(*COL)},
    "col2vol": lambda: {"col": ones(*COL), "size": X[2:], "out": blank(*X)},
    "slice_grad": lambda: {"dy": ones(2, 3), "shape": (4, 3), "index": np.s_[::2], "out": blank(4, 3)},
    "slice_array_grad": lambda: {"dy": ones(3), "xs": [ones(2), ones(3)], "index": 1},
    "prelu": lambda: {"x": ones(*X), "alpha": ones(4), "out": blank(*X)},
    "prelu_grad": lambda: {"x": ones(*X), "alpha": ones(4), "dy": ones(*X), "out": (blank(*X), blank(4))},
    "resnet_unit": lambda: {"x": ones(*X), "w": ones(*W), "bn": batch_norm(), "out": blank(*Y)},
    "resnet_unit_grad": lambda: {
        "saved": saved_state(),
        "dy": ones(*Y),
        "wrt": ("x", "w"),
        "out": (blank(*X), blank(*W)),
    },
}
CONVOLUTIONS = ("conv", "conv_grad", "conv_transpose", "resnet_unit")
WINDOWED = (*CONVOLUTIONS, "vol2col", "col2vol")
GRADIENTS = ("conv_grad", "prelu_grad", "resnet_unit_grad")
WITH_OUT = tuple(name for name in VALID if name != "slice_array_grad")
WITH_ACCUMULATE = (*GRADIENTS, "conv", "conv_transpose", "col2vol", "slice_grad")


def arrays_in(value):
    if isinstance(value, np.ndarray):
        return [value] if value.size < 10**6 else []
    if isinstance(value, convgrad.BatchNorm):
        return arrays_in([value.scale, value.bias, value.mean, value.var])
    if isinstance(value, convgrad.Shortcut):
        return arrays_in([value.w, value.bn])
    return [array for item in value for array in arrays_in(item)] if isinstance(value, list | tuple) else []


def assert_refused(function, arguments, error, named):
    """`named` is a regular expression for the name that the message must hold."""
    arrays = [array for array in arrays_in(list(arguments.values())) if array.dtype.kind not in "OU"]
    before = [array.copy() for array in arrays]
    with pytest.raises(error, match=rf"\b({named})\b") as caught:
        getattr(convgrad, function)(**arguments)
    assert all(map(same_bits, arrays, before)), "an array was written"
    return str(caught.value)


def refusals(functions, error, *changes, named=None):
    """One case per function and change of arguments. By default the message must name the first one changed."""
    return [
        pytest.param(function, change, error, named or next(iter(change)), id=f"{function}-{'-'.join(change)}")
        for function in ([functions] if isinstance(functions, str) else functions)
        for change in changes
    ]


def each(name, *values):
    return [{name: value} for value in values]


BAD_ARGUMENTS = [
    *refusals(WINDOWED, ValueError, *each("stride", 0, -1, (1, 0), (1, 1, 1), 2**31, 2**63 - 1, 2**70)),
    *refusals(WINDOWED, ValueError, *each("dilation", 0, (1, -2), (1, 1, 1), 2**31, 2**64)),
    *refusals(WINDOWED, ValueError, *each("padding", -1, ((0, 0), (0, -1)), (1, 1, 1), "full", 2**31, 2**63 - 2)),
    *refusals(WINDOWED, EITHER, *each("padding", ((1, 1, 1), (1, 1, 1)), 1.5, None), *each("stride", 1.5, "2", None)),
    *refusals(WINDOWED, ValueError, {"padding": 2**63 - 2, "stride": 2**63 - 1}, named="padding|stride"),
    *refusals((*WINDOWED, "prelu", "prelu_grad"), ValueError, *each("layout", "CHWN", "")),
    *refusals((*WINDOWED, "prelu", "prelu_grad"), EITHER, {"layout": 1}),
    *refusals(CONVOLUTIONS, ValueError, {"algorithm": "fft"}, *each("groups", 0, -1, 4, 2**63)),
    *refusals(CONVOLUTIONS, EITHER, {"groups": 1.5}),
    *refusals(
        CONVOLUTIONS, ValueError, *each("w", ones(6, 4, 3), ones(6, 4, 0, 3), ones(0, 4, 3, 3)), named="w|kernel"
    ),
    *refusals(
        CONVOLUTIONS, TypeError, *each("w", ones(*W, dtype=np.clongdouble), np.full(W, "a"), np.full(W, None), None)
    ),
    *refusals(("conv", "conv_grad", "resnet_unit"), ValueError, {"w": ones(6, 3, 3, 3)}, named="w|x"),
    *refusals(("conv", "conv_grad", "resnet_unit"), ValueError, {"dilation": 3}, named="dilation|dilated|kernel|w"),
    *refusals("conv", ValueError, {"x": ones(2, 4), "w": ones(6, 4), "out": None}),
    *refusals("conv", ValueError, {"x": ones(1, 1, 2, 2, 2, 2), "w": ones(1, 1, 1, 1, 1, 1), "out": None}),
    *refusals("conv", ValueError, {"x": ones(2, 0, 6, 7), "w": ones(6, 0, 3, 3)}, named="x|w"),
    *refusals("conv", ValueError, {"x": ones(1, 1, 2), "w": ones(1, 1, 3), "stride": 2, "out": None}, named="w|kernel"),
    *refusals("conv", EITHER, {"x": [[[1.0, 2.0], [3.0]]]}),
    *refusals(("conv", "conv_transpose"), ValueError, *each("bias", ones(5), ones(0))),
    *refusals(("conv", "conv_transpose"), TypeError, {"bias": ones(6, dtype=complex)}),
    *refusals(
        "conv_grad", ValueError, *each("dy", ones(2, 6, 4, 4), ones(1, 6, 4, 5), ones(2, 5, 4, 5), ones(2, 6, 20))
    ),
    *refusals("conv_grad", EITHER, {"x": X}, {"w": W}, {"x": (2, 4, -6, 7), "wrt": "x", "out": None}),
    *refusals("conv_transpose", ValueError, *each("size", (6, 8), (5, 7), (6,), (6, -7)), named="size|y|out"),
    *refusals("conv_transpose", ValueError, {"y": ones(2, 5, 4, 5)}, named="y|w"),
    *refusals(GRADIENTS, ValueError, {"wrt": ("x", "dy")}, {"wrt": ("x", "x")}, {"wrt": "y", "out": None}),
    *refusals(GRADIENTS, EITHER, *each("out", (blank(*X),), blank(*X), (blank(*X), None, None)), {"wrt": 1}),
    *refusals(WITH_ACCUMULATE, ValueError, {"accumulate": True, "out": None}),
    *refusals("vol2col", ValueError, *each("kernel", (3, 0), (7, 3), (1, 1, 1, 1), ())),
    *refusals("vol2col", ValueError, {"kernel": 3, "layout": "NCHW", "out": None}, named="sequence"),
    *refusals("vol2col", ValueError, *each("vol", ones(6, 7), ones(1, *X))),
    *refusals("vol2col", TypeError, *each("vol", np.full(X, "a"), np.full(X, None))),
    *refusals("col2vol", ValueError, {"size": (6, 8)}, {"size": (6, -7)}, {"col": ones(3, 3, 4, 5)}, named="size|col"),
    *refusals("col2vol", TypeError, {"col": ones(*COL, dtype=complex)}),
    *refusals("slice_grad", IndexError, *each("index", 4, -5, 2**70, (0, 0, 0), (..., ...))),
    *refusals("slice_grad", (IndexError, TypeError), *each("index", [0, 2], np.array([0, 2]), 1.0, True, np.s_[:2.0])),
    *refusals("slice_grad", ValueError, *each("dy", ones(3), ones(1, 3), ones(2, 3, 1), ones()), {"shape": (4, -3)}),
    *refusals("slice_grad", ValueError, {"index": np.s_[::0]}, named="index|step"),
    *refusals("slice_grad", TypeError, {"dy": np.full((2, 3), None), "out": None}),
    *refusals("slice_grad", EITHER, {"accumulate": True, "dy": ones(2, 3, dtype=int), "out": blank(4, 3, dtype=int)}),
    *refusals("slice_array_grad", IndexError, *each("index", 2, -3)),
    *refusals("slice_array_grad", ValueError, {"dy": ones(2)}, {"dy": [ones(2)], "index": np.s_[:]}),
    *refusals(("prelu", "prelu_grad"), ValueError, *each("alpha", ones(3), ones(0), ones(4, 6, 7), ones(1, 4, 1, 1))),
    *refusals(("prelu", "prelu_grad"), ValueError, {"mode": "pixel"}),
    *refusals(("prelu", "prelu_grad"), ValueError, *each("mode", "all", "element"), named="alpha"),
    *refusals("prelu", ValueError, {"x": ones(4), "mode": "channel", "out": None}),
    *refusals("prelu", ValueError, {"x": ones(), "alpha": ones(1), "mode": "element", "out": None}),
    *refusals("prelu_grad", ValueError, *each("dy", ones(1, 4, 6, 7), ones(2, 4, 7, 6))),
    *refusals("resnet_unit", ValueError, {"act": "tanh"}, {"mode": "eval"}, *each("z", ones(*X), ones(1, 6, 4, 5))),
    *refusals("resnet_unit", ValueError, {"x": ones(1, 4, 3, 3), "out": None}, named="x|mode|train"),
    *refusals("resnet_unit", ValueError, {"bn": batch_norm(scale=ones(5))}, named="scale"),
    *refusals("resnet_unit", ValueError, {"bn": batch_norm(var=ones(7))}, named="var"),
    *refusals("resnet_unit", EITHER, {"shortcut": convgrad.Shortcut(ones(*W), batch_norm())}, named="z"),
    *refusals(
        "resnet_unit",
        ValueError,
        {"z": ones(*X), "shortcut": convgrad.Shortcut(ones(6, 4, 1, 1), batch_norm())},
        {"z": ones(*X), "shortcut": convgrad.Shortcut(ones(5, 4, 3, 3), batch_norm(5))},
        {"z": ones(*X), "shortcut": convgrad.Shortcut(ones(*W), batch_norm(), stride=0)},
        named="shortcut|z",
    ),
    *refusals("resnet_unit_grad", ValueError, {"dy": ones(*X)}, *each("wrt", ("x", "z"), ("x", "w_z"))),
    *refusals("resnet_unit_grad", EITHER, {"saved": None}),
]


@pytest.mark.parametrize("function", VALID)
def test_the_arguments_that_the_other_tests_spoil_are_valid(function):
    arguments = VALID[function]()
    getattr(convgrad, function)(**arguments)
    assert not any(np.any(array == 77) for array in arrays_in(arguments.get("out")))


@pytest.mark.parametrize(("function", "change", "error", "named"), BAD_ARGUMENTS)
def test_bad_arguments(function, change, error, named):
    assert_refused(function, VALID[function]() | change, error, named)


def test_a_message_says_what_it_got_and_what_it_expected():
    message = assert_refused("conv", VALID["conv"]() | {"out": blank(2, 6, 4, 9)}, ValueError, "out")
    assert re.search(r"2\D+6\D+4\D+9", message)
    assert re.search(r"2\D+6\D+4\D+5", message)


@pytest.mark.parametrize(
    ("image", "w", "layout", "remedy"),
    [
        ((6, 7), (3, 3), "channels_first", "[None, None]"),
        ((6, 7), (1, 1, 3, 3), "channels_last", "[None, ..., None]"),
        ((5, 6, 7), (3, 3, 3), "channels_first", "w[None, None]"),
        ((5, 6, 7), (1, 1, 3, 3, 3), "channels_first", "[None, None]"),
        ((5, 6, 7), (1, 1, 3, 3, 3), "channels_last", "[None, ..., None]"),
        ((4, 6, 7), (4, 4, 3, 3), "channels_first", "[None] for the batch"),
        ((1, 1, 6, 7), (3, 3), "channels_first", "w[None, None]"),
    ],
)
@pytest.mark.parametrize("function", CONVOLUTIONS)
def test_a_bare_image_or_kernel_is_told_its_missing_axes(function, image, w, layout, remedy):
    arguments = VALID[function]() | {"w": ones(*w), "layout": layout, "out": None}
    arguments |= {"y": ones(*image), "size": None} if function == "conv_transpose" else {"x": ones(*image)}
    assert remedy in assert_refused(function, arguments, ValueError, "x|y")


def test_a_bare_volume_is_told_its_missing_axis():
    assert "vol[None]" in assert_refused("vol2col", {"vol": ones(5, 6, 7), "kernel": 3}, ValueError, "vol")


@pytest.mark.parametrize(
    ("padding", "remedy"),
    [
        ("reflect", 'padding_mode="reflect"'),
        ("Circular", 'mode="wrap"'),
        ("replicate", 'mode="edge"'),
        ("zeros", 'padding_mode="zeros"'),
        ("full", "dilation * (kernel - 1)"),
    ],
)
@pytest.mark.parametrize("function", WINDOWED)
def test_another_librarys_border_is_told_its_remedy(function, padding, remedy):
    assert remedy in assert_refused(function, VALID[function]() | {"padding": padding}, ValueError, "padding")


def read_only(array):
    array.flags.writeable = False
    return array


SPOILED_OUTS = {
    "of another shape": lambda out: blank(*out.shape[:-1], out.shape[-1] + 1),
    "of another rank": lambda out: out[None],
    "float64": lambda out: out.astype(np.float64),
    "float16": lambda out: out.astype(np.float16),
    "int32": lambda out: out.astype(np.int32),
    "read-only": read_only,
    "byte-swapped": lambda out: out.astype(out.dtype.newbyteorder()),
    "misaligned": lambda out: np.ndarray(out.shape, out.dtype, bytearray(out.nbytes + 1), offset=1),
    "a list": np.ndarray.tolist,
    "with a zero stride": lambda out: as_strided(out, strides=(0, *out.strides[1:])),
}


@pytest.mark.parametrize("how", SPOILED_OUTS)
@pytest.mark.parametrize("function", WITH_OUT)
def test_unusable_out(function, how):
    """In a tuple it is the last entry that is spoiled, so the first must not be written before the check."""
    arguments = VALID[function]()
    out, spoil = arguments["out"], SPOILED_OUTS[how]
    arguments["out"] = (out[0], spoil(out[1])) if isinstance(out, tuple) else spoil(out)
    assert_refused(function, arguments, EITHER, "out")


@pytest.mark.parametrize("how", [how for how in SPOILED_OUTS if how not in ("float64", "of another rank")])
@pytest.mark.parametrize("statistic", ["mean", "var"])
@pytest.mark.parametrize("in_shortcut", [False, True])
def test_unusable_running_statistics(in_shortcut, statistic, how):
    bn = batch_norm(**{statistic: SPOILED_OUTS[how](blank(6))})
    change = {"z": ones(*X), "shortcut": convgrad.Shortcut(ones(*W), bn)} if in_shortcut else {"bn": bn}
    assert_refused("resnet_unit", VALID["resnet_unit"]() | change, EITHER, statistic)


def test_out_whose_rows_overlap():
    out = as_strided(blank(4, 3), strides=(8, 4))
    assert_refused("slice_grad", VALID["slice_grad"]() | {"out": out}, ValueError, "out")


@pytest.mark.parametrize("function", ["conv", "conv_transpose", "prelu"])
def test_float32_out_is_only_for_parameter_gradients_of_16_bit_data(function):
    arguments = VALID[function]()
    arguments |= {name: arguments[name].astype(np.float16) for name in ("x", "y", "w") if name in arguments}
    assert_refused(function, arguments, EITHER, "out")


def overlapping(first_shape, second_shape):
    """Two arrays that share one element: the last of the first."""
    first, second = np.prod(first_shape), np.prod(second_shape)
    buffer = blank(first + second - 1)
    return buffer[:first].reshape(first_shape), buffer[-second:].reshape(second_shape)


@pytest.mark.parametrize(
    ("function", "operand"),
    [
        (function, operand)
        for function, operands in {
            "conv": ["x", "w", "bias"],
            "conv_grad": ["x", "w", "dy"],
            "conv_transpose": ["y", "w"],
            "vol2col": ["vol"],
            "col2vol": ["col"],
            "slice_grad": ["dy"],
            "prelu": ["x", "alpha"],
            "prelu_grad": ["x", "alpha", "dy"],
            "resnet_unit": ["x", "w", "z"],
            "resnet_unit_grad": ["dy"],
        }.items()
        for operand in operands
    ],
)
def test_out_that_shares_one_element_with_an_input(function, operand):
    arguments = VALID[function]()
    out, shape = arguments["out"], {"bias": (6,), "z": Y}.get(operand) or arguments[operand].shape
    arguments[operand], shared = overlapping(shape, (out[0] if isinstance(out, tuple) else out).shape)
    arguments["out"] = (shared, out[1]) if isinstance(out, tuple) else shared
    assert_refused(function, arguments, ValueError, "out")


@pytest.mark.parametrize("function", GRADIENTS)
def test_outs_that_share_one_element(function):
    arguments = VALID[function]()
    arguments["out"] = overlapping(*(out.shape for out in arguments["out"]))
    assert_refused(function, arguments, ValueError, "out")


def test_only_prelu_works_in_place_and_only_exactly():
    x = ones(2, 4, 6, 6)
    assert_refused("conv", {"x": x, "w": ones(4, 4, 1, 1), "out": x}, ValueError, "out")
    assert_refused("slice_grad", {"dy": x, "shape": x.shape, "index": ..., "out": x}, ValueError, "out")
    for view in (x[::-1], x.swapaxes(2, 3)):
        assert_refused("prelu", {"x": x, "alpha": 0.5, "out": view}, ValueError, "out")


def test_unit_gradient_may_not_overwrite_what_it_reads():
    x, bn = ones(*X), batch_norm()
    _, saved = convgrad.resnet_unit(x, ones(*W), bn, z=ones(*Y))
    for wrt, out in [("x", x), ("z", saved.conv), ("scale", bn.scale), ("bias", saved.mean)]:
        assert_refused("resnet_unit_grad", {"saved": saved, "dy": ones(*Y), "wrt": wrt, "out": out}, ValueError, "out")


def test_running_statistics_may_share_memory_with_nothing():
    one, zero, arguments = ones(6), np.zeros(6, np.float32), VALID["resnet_unit"]()
    for change in [
        {"bn": convgrad.BatchNorm(one, zero, zero, one)},
        {"bn": batch_norm(mean=one, var=one)},
        {"bn": batch_norm(mean=arguments["x"].ravel()[:6])},
        {"bn": batch_norm(var=arguments["out"].ravel()[:6])},
        {"z": ones(*X), "shortcut": convgrad.Shortcut(ones(*W), arguments["bn"])},
    ]:
        assert_refused("resnet_unit", arguments | change, ValueError, "mean|var")


@pytest.mark.parametrize(
    "call",
    [
        lambda: convgrad.conv(ones(1, 1, 1, 1, 1), ones(1, 1, 1, 1, 1), padding=2**30),
        lambda: convgrad.conv(huge(2**40, 1, 1), huge(2**21, 1, 1)),
        lambda: convgrad.conv_transpose(ones(1, 1, 3, 3), ones(1, 1, 1, 1), stride=2**31 - 1),
        lambda: convgrad.conv_grad((2**40, 2**21, 1), huge(1, 2**21, 1), huge(2**40, 1, 1), wrt="x"),
        lambda: convgrad.vol2col(huge(1, 2**16, 2**16, 2**16), 2**8),
        lambda: convgrad.slice_grad(ones(), (2**31, 2**30), (0, 0)),
        lambda: convgrad.slice_grad(ones(), (2**32, 2**32), (0, 0)),
    ],
)
def test_a_result_of_2_to_the_63_bytes(call):
    with pytest.raises((ValueError, MemoryError)):
        call()


@pytest.mark.no_sanitizer
def test_a_result_that_no_address_space_holds():
    with pytest.raises(MemoryError):
        convgrad.conv(huge(2**40, 1, 1), huge(2**19, 1, 1))


def test_host_and_device_operands_do_not_mix():
    class OnDevice:
        @property
        def __cuda_array_interface__(self):
            return {"shape": W, "typestr": "<f4", "data": (0, False), "version": 3}

    assert_refused("conv", VALID["conv"]() | {"w": OnDevice()}, TypeError, "w|x")
