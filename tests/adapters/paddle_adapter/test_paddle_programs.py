"""Whole programs under `enable`: models as users hold them, double gradients, workers, threads, and the switch."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

import convgrad
import convgrad.paddle
from support.machine import STAND_IN, using_instruction_set
from support.paddle_runs import assert_close, assert_same_bits, compare_with_stock, draw_arrays, reasons, taken
from support.processes import python_output


@pytest.fixture
def in_float64():
    paddle.set_default_dtype("float64")
    yield
    paddle.set_default_dtype("float32")


def small_network():
    return nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.PReLU(8), nn.Conv2DTranspose(8, 2, 2, 2))


def state_after_a_step(model, x):
    """Its output, gradients and running statistics. The model is left as it was."""
    before = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    paddle.seed(1)  # for dropout
    y = model(x)
    y.sin().mean().backward()
    found = {"y": y, **model.state_dict()} | {f"d{name}": each.grad for name, each in model.named_parameters()}
    state = {name: tensor.numpy() for name, tensor in found.items() if tensor is not None}
    model.clear_gradients(set_to_zero=False)
    model.set_state_dict(before)
    return state


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize(
    ("name", "static"),
    [("resnet18", False), ("resnet18", True), ("mobilenet_v3_small", False), ("shufflenet_v2_x0_25", False)],
)
def test_a_vision_model(name, static):
    model, x = getattr(paddle.vision.models, name)(num_classes=5), paddle.randn([4, 3, 48, 48])
    model = paddle.jit.to_static(model, full_graph=True) if static else model
    expected = state_after_a_step(model, x)
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        assert_close(state_after_a_step(model, x), expected, "float64")
    calls, layers = taken(report), model.sublayers()
    assert calls["conv2d_grad"] + calls["depthwise_conv2d_grad"] == sum(isinstance(each, nn.Conv2D) for each in layers)
    assert calls["batch_norm_grad"] == sum(isinstance(each, nn.BatchNorm2D) for each in layers)
    assert not reasons(report)


@pytest.mark.parametrize("training", [False, True])
def test_a_model_that_stock_paddle_saved(training, tmp_path):
    x = paddle.randn([4, 3, 8, 8])
    paddle.jit.save(small_network(), str(tmp_path / "model"), [paddle.static.InputSpec([None, 3, 8, 8])])
    model = paddle.jit.load(str(tmp_path / "model"))
    model.train() if training else model.eval()
    run = state_after_a_step if training else lambda model, x: {"y": model(x).numpy()}
    expected = run(model, x)
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        assert_close(run(model, x), expected, "float32")
    forward = {"conv2d": 1, "batch_norm": 1, "prelu": 1, "conv2d_transpose": 1, "add": 2}
    assert taken(report) == forward | {f"{name}_grad": calls for name, calls in forward.items() if training}


def test_a_predictor_without_onednn(tmp_path):
    model, x = small_network(), paddle.randn([4, 3, 8, 8])
    model.eval()
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 3, 8, 8])])
    config = paddle.inference.Config(str(tmp_path / "model.json"), str(tmp_path / "model.pdiparams"))
    config.disable_mkldnn()  # the name that every version has
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        (y,) = paddle.inference.create_predictor(config).run([x])
    assert_close({"y": y.numpy()}, {"y": model(x).numpy()}, "float32")
    assert taken(report)["conv2d"] == 1


def test_a_program_for_an_executor():
    arrays = draw_arrays(0, x=(2, 3, 8, 8), w=(4, 3, 3, 3))
    expected = functional.conv2d(*map(paddle.to_tensor, arrays.values())).numpy()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program := paddle.static.Program()):
            y = functional.conv2d(*(paddle.static.data(name, array.shape) for name, array in arrays.items()))
        with convgrad.paddle.enable(), convgrad.paddle.report() as report:
            (result,) = paddle.static.Executor().run(program, arrays, [y])
    finally:
        paddle.disable_static()
    assert_close({"y": result}, {"y": expected}, "float32")
    assert taken(report) == {"conv2d": 1}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_gradient_penalty(layout):
    def penalty(x, w, scale, bias):
        mean, var = paddle.zeros([4], x.dtype), paddle.ones([4], x.dtype)
        y = functional.conv2d(x, w, padding=1, data_format=layout)
        y = functional.batch_norm(y, mean, var, scale, bias, training=True, data_format=layout).tanh()
        return paddle.grad(y.square().sum(), x, create_graph=True)[0].square()

    arrays = draw_arrays(0, x=(3, 5, 5, 5), w=(4, 5, 3, 3), scale=(4,), bias=(4,))
    report = compare_with_stock(penalty, arrays, "float64")
    assert taken(report) == {"conv2d": 1, "batch_norm": 1, "conv2d_grad": 2, "batch_norm_grad": 2}


def test_a_graph_that_ran_before_the_first_enable():
    source = """
        import paddle
        import convgrad.paddle

        model, x = paddle.jit.to_static(paddle.nn.Conv2D(3, 4, 3), full_graph=True), paddle.randn([2, 3, 8, 8])
        model(x).sum().backward()
        expected, pending = model.weight.grad.numpy(), model(x).sum()
        with convgrad.paddle.enable(), convgrad.paddle.report() as report:
            pending.backward()
            model(x).sum().backward()
        assert abs(model.weight.grad.numpy() - 3 * expected).max() < 1e-3
        print(sorted((entry.operator, entry.calls) for entry in report.entries))
    """
    assert python_output(source) == "[('add', 1), ('add_grad', 2), ('conv2d', 1), ('conv2d_grad', 2)]"


@pytest.mark.parametrize("variables", [{}, {"OMP_NUM_THREADS": "2"}], ids=["own threads", "Paddle's threads"])
def test_the_workers_of_a_data_loader(variables):
    source = """
        import numpy as np
        import paddle
        import convgrad.paddle

        class Blurred(paddle.io.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                with convgrad.paddle.report() as report:
                    y = paddle.nn.functional.conv2d(paddle.full([2, 32, 48, 48], index), paddle.ones([32, 32, 3, 3]))
                return y.numpy(), np.array([entry.reason is None for entry in report.entries])

        convgrad.paddle.enable()
        Blurred()[0]  # so that the workers inherit a pool of threads
        for index, (y, was_taken) in enumerate(paddle.io.DataLoader(Blurred(), num_workers=2, timeout=60)):
            print(np.allclose(y, 288 * index), was_taken.tolist())
    """
    assert python_output(source, **variables).splitlines() == ["True [[True]]"] * 6


def test_threads_call_and_report_at_once():
    x, w = paddle.randn([2, 8, 20, 20]), paddle.randn([8, 8, 3, 3])
    with convgrad.paddle.enable(), convgrad.paddle.report() as report, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda index: functional.conv2d(x[:, :, index % 5 :], w).numpy(), range(200)))
    assert all(np.array_equal(result, results[index % 5]) for index, result in enumerate(results))
    assert [entry.calls for entry in report.entries] == [40] * 5


def test_no_python_runs_in_a_call():
    x, w, calls = paddle.randn([2, 8, 20, 20]), paddle.randn([8, 8, 3, 3]), []
    with convgrad.paddle.enable(), convgrad.paddle.report() as report:
        sys.setprofile(lambda frame, event, _argument: event == "call" and calls.append(frame))
        paddle._C_ops.conv2d(x, w, [1, 1], [0, 0], "EXPLICIT", [1, 1], 1, "NCHW")
        sys.setprofile(None)
    assert (calls, taken(report)) == ([], {"conv2d": 1})


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
def test_the_algorithm_is_convgrads(algorithm):
    arrays = draw_arrays(0, x=(4, 64, 24, 24), w=(64, 64, 3, 3))
    assert not np.array_equal(convgrad.conv(**arrays), convgrad.conv(**arrays, algorithm="direct"))
    with convgrad.paddle.enable(algorithm):
        y = functional.conv2d(*map(paddle.to_tensor, arrays.values()))
    assert_same_bits({"y": y.numpy()}, {"y": convgrad.conv(**arrays, algorithm=algorithm)})


def test_fast_takes_integers():
    arrays = draw_arrays(0, x=(3, 192, 14, 14), w=(256, 192, 1, 1))
    with using_instruction_set(STAND_IN), convgrad.paddle.enable("fast"):
        y = functional.conv2d(*map(paddle.to_tensor, arrays.values())).numpy()
        assert_same_bits({"y": y}, {"y": convgrad.conv(**arrays, algorithm="fast")})
        assert not np.array_equal(y, convgrad.conv(**arrays))


def test_the_switch():
    with convgrad.paddle.enable():
        with convgrad.paddle.enable("direct"):
            pass
        assert convgrad.paddle.is_enabled()
    assert not convgrad.paddle.is_enabled()
    with pytest.raises(ValueError, match="algorithm is 'winograd'"):
        convgrad.paddle.enable("winograd")
    assert not convgrad.paddle.is_enabled()


def test_reports_nest_and_can_be_read_while_open():
    x, w = paddle.ones([1, 1, 4, 4]), paddle.ones([2, 1, 3, 3])
    convgrad.paddle.enable()
    functional.conv2d(x, w)
    with convgrad.paddle.report() as outer:
        functional.conv2d(x, w)
        assert taken(outer) == {"conv2d": 1}
        with convgrad.paddle.report() as inner:
            functional.conv2d(x, w)
        functional.conv2d(x[:, :, :2], w, stride=2)
    functional.conv2d(x, w)
    assert [entry[:4] for entry in inner.entries] == [("conv2d", ((1, 1, 4, 4), (2, 1, 3, 3)), None, 1)]
    assert inner.entries[0].seconds > 0
    assert [line.split(",")[0] for line in str(outer).splitlines()[::2]] == [
        "On convgrad: 2 calls",
        "Left to Paddle: 1 call",
    ]
