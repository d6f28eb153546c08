"""Random layers through Paddle's own functions, on convgrad and on stock Paddle, and which calls were taken."""

import numpy as np
import paddle
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from paddle.nn import functional

import convgrad.paddle
from support.paddle_runs import assert_same_bits, compare_with_stock, draw_arrays, reasons, taken, with_gradients

seeds = st.integers(0, 2**32 - 1)
dtypes = st.sampled_from(["float32", "float64"])
is_static = st.sampled_from([False, False, False, True])  # tracing takes far longer than a layer
both_widths = pytest.mark.parametrize("dtype", ["float32", "float64"])


def some_of(*names):
    return st.lists(st.sampled_from(names), unique=True) | st.just(list(names))


def image(batch, channels, size, channels_last):
    return (batch, *size, channels) if channels_last else (batch, channels, *size)


def data_format(rank, channels_last):
    space = ("L", "HW", "DHW")[rank - 1]
    return f"N{space}C" if channels_last else f"NC{space}"


def assert_all_taken(report, forward, has_gradient):
    assert not reasons(report)
    assert taken(report) == dict.fromkeys([forward, f"{forward}_grad"][: 1 + has_gradient], 1)


@st.composite
def convolutions(draw, transposed):
    """The name of Paddle's function, its options, the shapes of its operands, and the kernel that it ends in."""
    rank, channels_last = draw(st.sampled_from([1, 2, 2, 3])), draw(st.booleans())

    def per_axis(least, most):
        return draw(st.lists(st.integers(least, most), min_size=rank, max_size=rank))

    kernel, stride, dilation = per_axis(1, 4), per_axis(1, 3), per_axis(1, 2)
    reach = [step * (taps - 1) + 1 for taps, step in zip(kernel, dilation, strict=True)]
    size = [least + more for least, more in zip(reach, per_axis(0, (40, 16, 5)[rank - 1]), strict=True)]
    groups, ins, outs = draw(st.sampled_from([(1, 1, 1), (1, 3, 20), (1, 24, 17), (2, 5, 3), (19, 1, 1), (3, 1, 2)]))
    before, after = per_axis(0, 2), per_axis(0, 2)
    uneven = [cells for pair in zip(before, after, strict=True) for cells in pair]
    padding = draw(st.sampled_from([before, uneven, "same", "VALID"]))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options["data_format"] = data_format(rank, channels_last)
    if transposed:
        options["output_padding"] = [draw(st.integers(0, step - 1)) for step in stride]
    w = (groups * ins, outs, *kernel) if transposed else (groups * outs, ins, *kernel)
    shapes = {"x": image(draw(st.integers(1, 3)), groups * ins, size, channels_last), "w": w}
    suffix = "_transpose" * transposed
    is_depthwise = groups > 1 and ins == 1 and (rank < 3 and outs == 1 if transposed else rank == 2)
    return f"conv{rank}d{suffix}", options, shapes, f"{'depthwise_' * is_depthwise}conv{max(rank, 2)}d{suffix}"


def runs_on_stock(function, arrays):
    try:
        return function(**{name: paddle.to_tensor(array) for name, array in arrays.items()}).size > 0
    except (ValueError, RuntimeError):
        return False


@pytest.mark.parametrize("transposed", [False, True])
@given(data=st.data(), seed=seeds, dtype=dtypes, trained=some_of("x", "w"), static=is_static)
def test_convolutions(transposed, data, seed, dtype, trained, static):
    name, options, shapes, kernel = data.draw(convolutions(transposed))
    arrays, convolve = draw_arrays(seed, **shapes), getattr(functional, name)

    def layer(x, w):
        return convolve(x, w, **options)

    assume(runs_on_stock(layer, arrays))
    algorithm = data.draw(st.sampled_from(["auto", "direct"]))
    report = compare_with_stock(layer, arrays, dtype, trained, static=static, algorithm=algorithm)
    assert_all_taken(report, kernel, bool(trained))


@both_widths
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_transposed_layer_with_an_output_size(dtype, static, as_tensor):
    def layer(x, w):
        size = paddle.to_tensor([12, 11], "int32") if as_tensor else [12, 11]
        return functional.conv2d_transpose(x, w, stride=2, output_size=size)

    report = compare_with_stock(layer, draw_arrays(0, x=(2, 3, 5, 5), w=(3, 4, 3, 3)), dtype, static=static)
    assert_all_taken(report, "conv2d_transpose", has_gradient=True)


@both_widths
def test_the_convolutions_of_the_table(conv_case, dtype):
    op, groups, dilations = conv_case["op"], conv_case["groups"], conv_case["dilation"]
    middle = (dilations, groups) if op == "conv2d" else (groups, dilations)
    attributes = (*(conv_case[key] for key in ("stride", "padding", "padding_algorithm")), *middle)
    arrays = draw_arrays(0, x=conv_case["x_shape"], w=conv_case["w_shape"])
    kernel = getattr(paddle._C_ops, op)
    report = compare_with_stock(lambda x, w: kernel(x, w, *attributes, conv_case["data_format"]), arrays, dtype)
    assert_all_taken(report, op, has_gradient=True)


@both_widths
def test_the_prelus_of_the_table(prelu_case, dtype):
    arrays = draw_arrays(0, x=prelu_case["x_shape"], alpha=prelu_case["alpha_shape"])
    attributes = prelu_case["data_format"], prelu_case["mode"]
    report = compare_with_stock(lambda x, alpha: paddle._C_ops.prelu(x, alpha, *attributes), arrays, dtype)
    assert_all_taken(report, "prelu", has_gradient=True)


@given(seeds, dtypes, st.data(), some_of("x", "y"), is_static, st.booleans())
def test_of_all_sums_those_with_a_bias_are_taken(seed, dtype, data, trained, static, in_place):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 19]), min_size=1, max_size=5))
    kept = data.draw(st.sets(st.integers(0, len(shape) - 1), max_size=2))
    other = [length if axis in kept else 1 for axis, length in enumerate(shape)]
    other = other[data.draw(st.integers(0, len(shape))) :]
    is_bias = len(shape) > 2 and len(other) > 1 and np.prod(other) == max(other) < np.prod(shape)
    is_swapped = not in_place and data.draw(st.booleans()) and np.prod(other) < np.prod(shape)

    def add(x, y):
        return (x * 1).add_(y) if in_place and not static else (y + x * 1 if is_swapped else x * 1 + y)

    arrays = draw_arrays(seed, x=shape, y=other)
    report = compare_with_stock(add, arrays, dtype, trained, static=static)
    if is_bias and not is_swapped:
        assert_all_taken(report, "add", bool(trained))
    else:
        assert not report.entries


@both_widths
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_bias_gives_paddles_bits(dtype, layout):
    arrays = draw_arrays(0, x=image(3, 21, (9, 8), layout == "NHWC"), bias=image(1, 21, (1, 1), layout == "NHWC"))
    arrays["x"].flat[:4], arrays["bias"].flat[:3] = [-0.0, np.inf, 1e-44, 3e38], [-0.0, 3e38, 1e-44]
    expected = with_gradients(lambda x, bias: x + bias, arrays, dtype, trained=["x"])
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        assert_same_bits(with_gradients(lambda x, bias: x + bias, arrays, dtype, trained=["x"]), expected)
    assert_all_taken(report, "add", has_gradient=True)


@st.composite
def images(draw):
    """A shape with 0 to 3 spatial axes and several values per channel, its channels and its data format."""
    rank, channels = draw(st.integers(0, 3)), draw(st.sampled_from([1, 3, 16, 37]))
    channels_last = rank > 0 and draw(st.booleans())
    size = draw(st.lists(st.integers(1, 9), min_size=rank, max_size=rank))
    shape = image(draw(st.integers(4, 7)), channels, size, channels_last)
    return shape, channels, data_format(rank, channels_last) if rank else "NC"


@given(seeds, dtypes, images(), st.booleans(), st.sampled_from([[], ["x"], ["x", "alpha"]]), is_static)
def test_prelu(seed, dtype, images, is_shared, trained, static):
    shape, channels, layout = images
    arrays = draw_arrays(seed, x=shape, alpha=(1 if is_shared else channels,))
    arrays["x"].flat[::5] = 0

    def layer(x, alpha):
        return functional.prelu(x, alpha, layout)

    assert_all_taken(compare_with_stock(layer, arrays, dtype, trained, static=static), "prelu", bool(trained))


@given(
    seed=seeds,
    dtype=dtypes,
    images=images(),
    is_affine=st.sampled_from([True, True, False]),
    trained=st.sampled_from([[], ["x"], ["scale", "bias"], ["x", "scale", "bias"]]),
    static=is_static,
    options=st.fixed_dictionaries(
        {
            "training": st.booleans(),
            "use_global_stats": st.sampled_from([None, None, False, True]),
            "momentum": st.sampled_from([0.9, 0.0, 0.25, 1.0]),
            "epsilon": st.sampled_from([1e-5, 1e-3]),
        }
    ),
)
def test_batch_norm(seed, dtype, images, is_affine, trained, static, options):
    shape, channels, layout = images
    vectors = dict.fromkeys(["mean", "var", *["scale", "bias"] * is_affine], (channels,))
    arrays = draw_arrays(seed, x=shape, **vectors)
    arrays["var"] = np.abs(arrays["var"]) + 0.5
    trained = [name for name in trained if name in arrays]

    def layer(x, mean, var, scale=None, bias=None):
        return functional.batch_norm(x, mean, var, scale, bias, data_format=layout, **options)

    report = compare_with_stock(layer, arrays, dtype, trained, static=static)
    if layout == "NC":
        assert not taken(report)
        assert "too small to gain" in reasons(report)["batch_norm"]
    else:
        assert_all_taken(report, "batch_norm", bool(trained))


@both_widths
@pytest.mark.parametrize("training", [False, True])
def test_a_large_batch_norm_after_a_linear_layer(dtype, training):
    arrays = draw_arrays(0, x=(1024, 512), **dict.fromkeys(["mean", "var", "scale", "bias"], (512,)))
    arrays["var"] = np.abs(arrays["var"]) + 0.5

    def layer(x, mean, var, scale, bias):
        return functional.batch_norm(x, mean, var, scale, bias, training, data_format="NC")

    report = compare_with_stock(layer, arrays, dtype, ["x", "scale", "bias"])
    assert_all_taken(report, "batch_norm", has_gradient=True)
