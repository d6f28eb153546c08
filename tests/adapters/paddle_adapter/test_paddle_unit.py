"""`paddle.incubate`'s ResNetUnit, against the same steps in stock Paddle's own layers."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paddle.incubate.operators import ResNetUnit
from paddle.incubate.operators.resnet_unit import resnet_unit  # bound before any `enable`
from paddle.nn import functional

import convgrad.paddle
from convgrad import phi
from support.paddle_runs import assert_close, assert_same_bits, draw_arrays, reasons, taken, with_gradients
from support.processes import start_python

BRANCH = ("filter", "scale", "bias", "mean", "var")
MOMENTUM, EPSILON = 0.75, 2.0**-10


def fused(options):
    def unit(x, filter_x, scale_x, bias_x, mean_x, var_x, z=None, filter_z=None, scale_z=None, bias_z=None,
             mean_z=None, var_z=None):  # fmt: skip
        return resnet_unit(x, filter_x, scale_x, bias_x, mean_x, var_x, z, filter_z, scale_z, bias_z, mean_z, var_z,
                           momentum=MOMENTUM, eps=EPSILON, **options)  # fmt: skip

    return unit


def in_steps(options):
    layout, is_frozen = options["data_format"], options["is_test"] or options["use_global_stats"]
    axes = (0, 1, 2) if layout == "NHWC" else (0, 2, 3)

    def branch(x, w, scale, bias, running_mean, running_var, stride):
        w = w.transpose([0, 3, 1, 2]) if layout == "NHWC" else w
        geometry = {name: options[name] for name in ("padding", "dilation", "groups")}
        y = functional.conv2d(x, w, stride=stride, data_format=layout, **geometry)
        if is_frozen:
            return (y - running_mean) * (running_var + EPSILON).rsqrt() * scale + bias
        mean, samples = y.mean(axes, keepdim=True), int(y.size) // int(scale.size)
        var = (y - mean).square().mean(axes, keepdim=True)
        running_mean.set_value(MOMENTUM * running_mean + (1 - MOMENTUM) * mean)
        running_var.set_value(MOMENTUM * running_var + (1 - MOMENTUM) * var * (samples / (samples - 1)))
        return (y - mean) * (var + EPSILON).rsqrt() * scale + bias

    def unit(**tensors):
        y = branch(tensors["x"], *(tensors[f"{name}_x"] for name in BRANCH), options["stride"])
        if options["has_shortcut"]:
            y = y + branch(tensors["z"], *(tensors[f"{name}_z"] for name in BRANCH), options["stride_z"])
        elif options["fuse_add"]:
            y = y + tensors["z"]
        return functional.relu(y) if options["act"] else y

    return unit


@st.composite
def units(draw):
    """Its options and its arrays."""
    layout, residual = draw(st.sampled_from(["NHWC", "NCHW"])), draw(st.sampled_from([None, "add", "shortcut"]))
    taps, stride, dilation, groups = (draw(st.sampled_from(each)) for each in ([1, 3], [1, 2], [1, 1, 2], [1, 1, 2]))
    ins, outs, size = groups * draw(st.sampled_from([2, 9])), groups * draw(st.sampled_from([4, 17])), (6, 10)
    options = {"stride": stride, "stride_z": 1, "padding": dilation * (taps // 2), "dilation": dilation}
    options |= {"groups": groups, "data_format": layout, "act": draw(st.sampled_from(["relu", ""]))}
    options |= {"fuse_add": residual == "add", "has_shortcut": residual == "shortcut"}
    frozen_by = draw(st.sampled_from([None, None, "is_test", "use_global_stats"]))
    options |= {name: name == frozen_by for name in ("is_test", "use_global_stats")}

    def shape(first, channels, lengths):
        return (first, *lengths, channels) if layout == "NHWC" else (first, channels, *lengths)

    def branch(suffix, channels):
        vectors = {f"{name}_{suffix}": shape(1, outs, (1, 1)) for name in BRANCH[1:]}
        return {f"filter_{suffix}": shape(outs, channels // groups, (taps, taps)), **vectors}

    shapes, small = {"x": shape(3, ins, size), **branch("x", ins)}, [length // stride for length in size]
    if residual:
        shapes["z"] = shape(3, outs if residual == "add" else 3 * groups, small)
    if residual == "shortcut":
        shapes |= branch("z", 3 * groups)
    arrays = draw_arrays(draw(st.integers(0, 1000)), **shapes)
    return options, {name: np.abs(array) + 0.5 if name.startswith("var") else array for name, array in arrays.items()}


@given(units(), st.data(), st.sampled_from(["float32", "float64"]), st.sampled_from([False, False, True]))
def test_random_units(unit, data, dtype, static):
    options, arrays = unit
    learnt = [name for name in arrays if not name.startswith(("mean", "var"))]
    trained = data.draw(st.just(learnt) | st.lists(st.sampled_from(learnt), unique=True))
    expected = with_gradients(in_steps(options), arrays, "float64", trained)
    function = paddle.jit.to_static(fused(options), full_graph=True) if static else fused(options)
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        results = with_gradients(function, arrays, dtype, trained)
    assert_close(results, expected, dtype)
    assert taken(report) == dict.fromkeys(["resnet_unit", "resnet_unit_grad"][: 1 + bool(trained)], 1)


@given(units())
def test_the_unit_has_the_bits_of_phi(unit):
    options, arrays = unit
    with convgrad.paddle.enable():
        results = with_gradients(fused(options), arrays, "float32", trained=[])
    renamed = {{"groups": "group", "act": "act_type"}.get(name, name): value for name, value in options.items()}
    out = phi.resnet_unit(**arrays, momentum=MOMENTUM, epsilon=EPSILON, **renamed).out
    assert_same_bits(results, {"result": out, **arrays})


class Block(paddle.nn.Layer):
    def __init__(self, layout):
        super().__init__()
        self.first = ResNetUnit(4, 8, 3, stride=2, data_format=layout)
        self.second = ResNetUnit(8, 8, 3, data_format=layout, has_shortcut=True, num_channels_z=4, stride_z=2)
        self.third = ResNetUnit(8, 8, 1, data_format=layout, fuse_add=True)

    def forward(self, x):
        y = self.second(self.first(x), x)
        return self.third(y, y)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("full_graph", [None, True, False], ids=["eager", "traced", "by bytecode"])
def test_a_block_of_units_trains(layout, full_graph):
    convgrad.paddle.enable()
    block, x = Block(layout), paddle.randn([8, 4, 4, 4])
    model = block if full_graph is None else paddle.jit.to_static(block, full_graph=full_graph)
    wanted, optimizer = (
        functional.relu(model(x).detach().flip(0)),
        paddle.optimizer.Adam(0.02, parameters=block.parameters()),
    )
    losses = []
    with convgrad.paddle.report() as report:
        for _ in range(40):
            losses.append(functional.mse_loss(model(x), wanted))
            losses[-1].backward()
            optimizer.step()
            optimizer.clear_grad()
    assert float(losses[-1]) < 0.2 * float(losses[0])
    assert taken(report) == {"resnet_unit": 120, "resnet_unit_grad": 120}
    assert float(block.second.mean_z.abs().min()) > 0


def test_a_saved_unit_uses_its_running_statistics(tmp_path):
    convgrad.paddle.enable()
    unit, frozen, x = ResNetUnit(4, 8, 3), ResNetUnit(4, 8, 3, is_test=True), paddle.randn([2, 5, 5, 4])
    unit(x)
    frozen.set_state_dict(unit.state_dict())
    paddle.jit.save(unit, str(tmp_path / "unit"), [paddle.static.InputSpec([2, 5, 5, 4])])
    assert np.array_equal(paddle.jit.load(str(tmp_path / "unit"))(x), frozen(x))


def test_a_float64_unit_keeps_its_norm_in_float32():
    convgrad.paddle.enable()
    narrow, wide, x = ResNetUnit(4, 7, 3), ResNetUnit(4, 7, 3), paddle.randn([2, 5, 5, 4])
    wide.filter_x = paddle.create_parameter(narrow.filter_x.shape, "float64")
    wide.filter_x.set_value(narrow.filter_x.astype("float64"))
    narrow(x).square().sum().backward()
    wide(x.astype("float64")).square().sum().backward()
    results, expected = (
        {"scale": unit.scale_x.grad.numpy(), "bias": unit.bias_x.grad.numpy()} for unit in (wide, narrow)
    )
    assert_close(results, expected, "float32")


def test_an_empty_batch_has_gradients_of_zero_and_keeps_the_statistics():
    convgrad.paddle.enable()
    unit = ResNetUnit(4, 8, 3)
    y = unit(paddle.zeros([0, 5, 5, 4]))
    assert list(y.shape) == [0, 5, 5, 8]
    paddle.autograd.backward([y], [y.detach()])
    assert not unit.filter_x.grad.numpy().any()
    assert not unit.mean_x.numpy().any()


@pytest.mark.parametrize("name", ["x", "first.filter_x", "second.bias_z", "third.scale_x"])
def test_one_gradient_alone(name):
    convgrad.paddle.enable()
    block, x = Block("NHWC"), paddle.to_tensor(paddle.randn([4, 4, 4, 4]), stop_gradient=False)
    tensor = {"x": x, **dict(block.named_parameters())}[name]
    (alone,) = paddle.grad(block(x).square().sum(), tensor)
    block(x).square().sum().backward()
    assert_close({name: alone.numpy()}, {name: tensor.grad.numpy()}, "float32")


def test_two_losses_on_one_graph():
    convgrad.paddle.enable()
    block, x = Block("NHWC"), paddle.randn([4, 4, 4, 4])
    y = block(x)
    (expected,) = paddle.grad(y.sum() + y.square().sum(), block.first.filter_x, retain_graph=True)
    y.sum().backward(retain_graph=True)
    y.square().sum().backward()
    assert_close({"dw": block.first.filter_x.grad.numpy()}, {"dw": expected.numpy()}, "float32")


def test_old_graphs_are_refused():
    source = """
        import paddle, convgrad.paddle
        from paddle.incubate.operators import ResNetUnit

        paddle.enable_static()
        convgrad.paddle.enable()
        ResNetUnit(4, 4, 3)(paddle.static.data("x", [2, 4, 4, 4]))
    """
    error = start_python(source, FLAGS_enable_pir_api="0").stderr.splitlines()[-1]
    assert error.startswith("RuntimeError: resnet_unit has no CPU kernel in Paddle's old graphs")


def test_a_double_gradient_is_refused():
    convgrad.paddle.enable()
    x = paddle.to_tensor(paddle.randn([4, 4, 4, 4]), stop_gradient=False)
    with pytest.raises(RuntimeError, match="resnet_unit_grad doesn't have any grad"):
        paddle.grad(ResNetUnit(4, 4, 3)(x).square().sum(), x, create_graph=True)


def test_the_gradient_may_follow_the_block():
    unit, x = ResNetUnit(4, 8, 3), paddle.randn([2, 5, 5, 4])
    with convgrad.paddle.enable():
        (expected,) = paddle.grad(unit(x).square().sum(), unit.filter_x)
        loss = unit(x).square().sum()
    assert_close({"dw": paddle.grad(loss, unit.filter_x)[0].numpy()}, {"dw": expected.numpy()}, "float32")


@pytest.mark.parametrize("options", [{}, {"has_shortcut": True, "num_channels_z": 4}])
def test_without_convgrad_there_is_still_no_kernel(options):
    convgrad.paddle.enable()
    convgrad.paddle.disable()
    x = paddle.randn([2, 5, 5, 4])
    with pytest.raises(RuntimeError, match=r"NotFound.*convgrad\.paddle is not enabled"):
        ResNetUnit(4, 8, 3, **options)(x, x)


@pytest.mark.parametrize(
    ("options", "x", "z", "message"),
    [
        ({"act": "gelu"}, [2, 5, 5, 4], None, 'neither "relu" nor ""'),
        ({}, [2, 5, 5, 6], None, "a filter does not fit its input"),
        ({}, [1, 1, 1, 4], None, "one value per channel"),
        ({"fuse_add": True}, [2, 5, 5, 4], [2, 5, 5, 4], r"z has shape \(2, 5, 5, 4\)"),
        ({"has_shortcut": True}, [2, 5, 5, 4], None, "InvalidArgument"),
        ({"has_shortcut": True}, [2, 5, 5, 4], [2, 4, 4, 1], "shortcut turns z into shape"),
    ],
)
def test_bad_arguments_raise_and_write_nothing(options, x, z, message):
    unit = ResNetUnit(4, 8, 3, **options)
    with convgrad.paddle.enable(), convgrad.paddle.report() as report, pytest.raises(ValueError, match=message):
        unit(paddle.randn(x), z and paddle.randn(z))
    assert not unit.mean_x.numpy().any()
    assert not taken(report)
    assert not reasons(report)
