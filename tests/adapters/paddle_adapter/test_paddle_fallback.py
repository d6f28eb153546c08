"""What stays with Paddle's own kernels: its bits, its errors and its habits."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops, nn
from paddle.nn import functional

import convgrad.paddle
from convgrad.paddle._kernels import KERNELS
from support.paddle_runs import assert_close, assert_same_bits, draw_arrays, reasons, taken, with_gradients
from support.processes import python_output

in_both_modes = pytest.mark.parametrize("static", [False, True], ids=["eager", "static"])
NORM = {"x": (4, 3, 5), "mean": (3,), "var": (3,), "scale": (3,), "bias": (3,)}
IMAGES = {"x": (2, 3, 6, 6), "w": (3, 3, 3, 3)}


def batch_norm(x, mean, var, scale, bias):
    return functional.batch_norm(x, mean, var, scale, bias, training=True, data_format="NCL")


def outcome(function, arrays, trained=None, static=False):
    """The arrays of `with_gradients`, or the error's type and the sentence that names its cause."""
    untouched = paddle.jit.not_to_static(function)  # Paddle cannot parse the source of a lambda in a table

    def call(**tensors):
        return untouched(**tensors)

    try:
        return with_gradients(
            paddle.jit.to_static(call, full_graph=True) if static else call, arrays, "float32", trained
        )
    except (ValueError, RuntimeError, TypeError, OSError) as error:
        return type(error), [line for line in str(error).splitlines() if "(at " in line or "Error: " in line][-1:]


def assert_same_outcome(found, expected):
    if isinstance(expected, dict):
        assert_same_bits(found, expected)
    else:
        assert found == expected


EVERY_KERNEL = """
    import hashlib, sys
    import paddle
    from paddle import nn

    def digest():
        hashed = hashlib.sha256()
        for dtype in "float32", "float64":
            paddle.seed(0)
            paddle.set_default_dtype(dtype)
            flat = nn.Sequential(
                nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8, 0.8, 1e-3), nn.PReLU(8), nn.Conv2D(8, 8, 3, dilation=2, groups=8),
                nn.Conv2DTranspose(8, 4, 3, 2, 1, groups=2), nn.Conv2DTranspose(4, 4, 2, groups=4),
            )
            deep = nn.Sequential(nn.Conv3D(4, 6, 2, groups=2), nn.Conv3DTranspose(6, 2, 2, 2))
            for layers, shape in (flat, [2, 3, 12, 12]), (deep, [2, 4, 4, 5, 6]):
                for model in layers, paddle.jit.to_static(nn.Sequential(*layers), full_graph=True):
                    y = model(paddle.randn(shape))
                    y.square().sum().backward()
                    gradients = [each.grad for each in layers.parameters() if not each.stop_gradient]
                    for tensor in y, *layers.parameters(), *gradients:
                        hashed.update(tensor.numpy().tobytes())
        return hashed.hexdigest()

    stock = digest()
    import convgrad.paddle

    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        ours = digest()
    print(stock != ours, stock == digest(), *sorted({entry.operator for entry in report.entries}))
"""


def test_disabling_gives_the_bits_of_a_paddle_that_never_met_convgrad():
    names = sorted(kernel.name for kernel in KERNELS if kernel.stock_function)
    assert python_output(EVERY_KERNEL).split() == ["True", "True", *names]


DECLINED = {
    "one value per channel": (batch_norm, NORM | {"x": (1, 3, 1)}, None, "batch_norm"),
    "only one of the scale and the bias": (batch_norm, NORM, ["bias"], "batch_norm_grad"),
    "kernel": (lambda x, w: functional.conv2d(x, w, stride=2), IMAGES | {"x": (2, 3, 2, 6)}, None, "conv2d"),
    'neither "NCHW" nor "NHWC"': (
        lambda x, alpha: _C_ops.prelu(x, alpha, "NCDHW", "channel"),
        {"x": (2, 3, 4, 5, 3), "alpha": (3,)},
        None,
        "prelu",
    ),
}


@in_both_modes
@pytest.mark.parametrize("reason", DECLINED)
def test_a_declined_call_gives_paddles_result_and_is_listed(reason, static):
    function, shapes, trained, operator = DECLINED[reason]
    arrays = draw_arrays(0, **shapes)
    expected = outcome(function, arrays, trained, static)
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        found = outcome(function, arrays, trained, static)
    if not isinstance(expected, dict):  # as in some versions
        assert found == expected
        return
    assert reason in reasons(report)[operator]
    if trained:  # the forward pass was convgrad's
        assert_close(found, expected, "float32")
    else:
        assert_same_bits({"y": found["result"]}, {"y": expected["result"]})


EMPTY = {
    "conv": (lambda x, w: functional.conv2d(x, w), IMAGES | {"x": (0, 3, 6, 6)}),
    "channels last": (lambda x, w: functional.conv2d(x, w, data_format="NHWC"), IMAGES | {"x": (0, 6, 6, 3)}),
    "conv3d": (lambda x, w: functional.conv3d(x, w), {"x": (0, 3, 4, 4, 4), "w": (2, 3, 1, 1, 1)}),
    "transposed": (lambda x, w: functional.conv2d_transpose(x, w), IMAGES | {"x": (0, 3, 6, 6)}),
    "bias": (lambda x, bias: x + bias, {"x": (0, 3, 4, 4), "bias": (1, 3, 1, 1)}),
    "prelu": (lambda x, alpha: functional.prelu(x, alpha), {"x": (0, 3, 4), "alpha": (3,)}),
    "batch norm": (batch_norm, NORM | {"x": (0, 3, 5)}),
}


@in_both_modes
@pytest.mark.parametrize("layer", EMPTY)
def test_an_empty_batch(layer, static):
    function, shapes = EMPTY[layer]
    arrays = draw_arrays(0, **shapes)
    trained = [name for name in arrays if name not in ("mean", "var")]
    expected = outcome(function, arrays, trained, static)
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        assert_same_outcome(outcome(function, arrays, trained, static), expected)
    assert not taken(report)


BAD = {
    "channels": (lambda x, w: functional.conv2d(x, w), IMAGES | {"w": (3, 2, 3, 3)}),
    "two types": (lambda x, w: functional.conv2d(x, w.astype("float64")), IMAGES),
    "integers": (lambda x, w: functional.conv2d(x.astype("int32"), w.astype("int32")), IMAGES),
    "three paddings": (lambda x, w: _C_ops.conv2d(x, w, [1, 1], [0, 0, 0], "EXPLICIT", [1, 1], 1, "NCHW"), IMAGES),
    "transposed types": (lambda x, w: functional.conv2d_transpose(x.astype("float64"), w), IMAGES),
    "slopes' type": (lambda x, alpha: functional.prelu(x, alpha.astype("float64")), {"x": (2, 3), "alpha": (3,)}),
    "scale's type": (lambda x, mean, var, scale, bias: batch_norm(x, mean, var, scale.astype("float64"), bias), NORM),
    "scale's length": (batch_norm, NORM | {"scale": (4,)}),
    "norm's format": (
        lambda x, mean, var, scale, bias: _C_ops.batch_norm(
            x, mean, var, scale, bias, False, 0.9, 1e-5, "NDHWC", False, False
        )[0],
        NORM | {"x": (4, 3, 3)},
    ),
}


@pytest.mark.parametrize("fault", BAD)
def test_errors_are_paddles(fault):
    function, shapes = BAD[fault]
    arrays = draw_arrays(0, **shapes)
    expected = outcome(function, arrays, trained=[])
    assert not isinstance(expected, dict)
    with convgrad.paddle.enable():
        assert outcome(function, arrays, trained=[]) == expected


def test_a_failed_allocation_raises_paddles_error():
    x, w = paddle.ones([1, 1, 1, 1]), paddle.ones([1, 1, 1, 1])
    with convgrad.paddle.enable():
        with pytest.raises(MemoryError):
            functional.conv2d(x, w, padding=2**23)
        assert functional.conv2d(x, w).item() == 1


@pytest.mark.parametrize("forward_is_ours", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_either_pass_may_be_paddles(forward_is_ours, training):
    model, x = nn.Sequential(nn.Conv2D(3, 4, 3), nn.PReLU(4), nn.BatchNorm2D(4, 1.0)), paddle.randn([2, 3, 6, 6])
    model.train() if training else model.eval()
    learnt = [each for each in model.parameters() if not each.stop_gradient]
    expected = paddle.grad(model(x).sin().sum(), learnt)
    (convgrad.paddle.enable if forward_is_ours else convgrad.paddle.disable)()
    loss = model(x).sin().sum()
    (convgrad.paddle.disable if forward_is_ours else convgrad.paddle.enable)()
    results = paddle.grad(loss, learnt)
    assert_close(*({i: each.numpy() for i, each in enumerate(found)} for found in (results, expected)), "float32")


def test_views_and_borrowed_memory_give_what_clean_tensors_do():
    x, w = paddle.randn([2, 6, 6, 3]), paddle.randn([8, 3, 3, 3])
    views = x.transpose([0, 3, 1, 2]), w[1::2]
    misaligned = np.frombuffer(bytearray(1 + 4 * int(x.size)), np.float32, offset=1).reshape(2, 3, 6, 6)
    misaligned[...] = views[0].numpy()
    borrowed = paddle.utils.dlpack.from_dlpack(misaligned.__dlpack__())
    with convgrad.paddle.enable():
        expected = functional.conv2d(*(paddle.to_tensor(view.numpy()) for view in views)).numpy()
        assert_same_bits({"y": functional.conv2d(*views).numpy()}, {"y": expected})
        assert_close({"y": functional.conv2d(borrowed, views[1]).numpy()}, {"y": expected}, "float32")
