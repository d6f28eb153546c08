"""convgrad.torch on CUDA tensors: real ones on a card, and stand-ins on the emulator."""

import copy
import gc
import weakref

import pytest

from support.mirror import IS_EMULATED


@pytest.fixture
def torch(context):
    torch = pytest.importorskip("torch")
    import convgrad.torch  # noqa: F401

    torch.manual_seed(0)
    if IS_EMULATED:
        from support.torch_on_emulator import tensors_on_the_emulator

        with tensors_on_the_emulator():
            yield torch
    elif torch.cuda.is_available():
        yield torch
    else:
        pytest.skip("needs PyTorch with CUDA")


def every_function(x, w, alpha):
    import convgrad.torch as ct

    back = ct.conv_transpose(ct.prelu(ct.conv(x, w, alpha, stride=2), alpha), w, stride=2)
    return ct.col2vol(ct.vol2col(ct.prelu(back, 0.25), (2, 2)), back.shape[2:])


def every_function_in_pytorch(x, w, alpha):
    from torch.nn import functional

    back = functional.conv_transpose2d(functional.prelu(functional.conv2d(x, w, alpha, 2), alpha), w, stride=2)
    return functional.fold(functional.unfold(functional.leaky_relu(back, 0.25), 2), back.shape[2:], 2)


def operands():
    from support.tensors import leaves

    return [tensor.detach().cuda().requires_grad_() for tensor in leaves((2, 3, 9, 9), (4, 3, 3, 3), (4,))]


@pytest.fixture(params=["functions", "unit"])
def step(request, torch):
    """An input, and a function that gives its gradient."""
    from support.torch_units import unit_with_shortcut

    if request.param == "functions":
        x, w, alpha = operands()
        dy, forward = torch.randn_like(x), lambda: every_function(x, w, alpha)
    else:
        # Without a bias and in evaluation, PyTorch itself computes nothing, which a stand-in could not capture.
        unit, x = unit_with_shortcut().cuda().eval(), torch.randn(2, 4, 5, 5).double().cuda().requires_grad_()
        unit.conv.bias, z = None, x.detach().flip(0)
        dy, forward = torch.randn(2, 6, 3, 3).to(x), lambda: unit(x, z)
    return x, lambda: torch.autograd.grad(forward(), x, dy)[0]


@pytest.mark.parametrize("on_side", [False, True])
def test_the_functions_run_the_gpu_kernels(torch, launched, on_side):
    from support.tensors import output_and_gradients

    with torch.cuda.stream(torch.cuda.Stream() if on_side else torch.cuda.current_stream()):
        inputs = operands()
        torch.testing.assert_close(
            *(output_and_gradients(function, inputs) for function in (every_function, every_function_in_pytorch))
        )
    assert {"prelu", "prelu_grad", "vol2col", "col2vol", "depthwise"} <= {launch["name"] for launch in launched}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_tensors_reach_the_tensor_cores(torch, launched, dtype):
    import convgrad.torch as ct
    from support.tensors import as_channels_last

    def results(function, dtype):
        leaves = [as_channels_last(tensor.to(dtype)).requires_grad_() for tensor in (x, w)]
        y = function(*leaves)
        return [tensor.double() for tensor in (y, *torch.autograd.grad(y, leaves, dy.to(y)))]

    x, w, dy = (torch.randint(-1, 2, shape).cuda() for shape in ((2, 8, 5, 5), (8, 8, 3, 3), (2, 8, 3, 3)))
    expected = results(torch.nn.functional.conv2d, torch.float64)
    torch.testing.assert_close(results(ct.conv, getattr(torch, dtype)), expected, rtol=0, atol=1e-9)
    assert "conv_mma" in {launch["name"] for launch in launched}


def test_the_unit_runs_them_and_accelerate_does_not(torch, launched):
    import convgrad.torch as ct
    from support.tensors import assert_same_layers, leaves

    stock = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()).double().cuda()
    x = leaves((2, 3, 9, 9))[0].cuda()
    assert_same_layers(ct.accelerate(copy.deepcopy(stock)), stock, x)
    assert not launched
    assert_same_layers(ct.ResnetUnit.from_modules(*copy.deepcopy(stock)[:2]), stock, x)
    assert launched


def test_the_unit_saves_its_state_as_cuda_tensors(torch, launched):
    from support.tensors import as_channels_last, assert_same_layers, leaves
    from support.torch_units import Separate, unit_with_shortcut

    with torch.cuda.stream(torch.cuda.Stream()):
        unit = unit_with_shortcut().cuda()
        separate, inputs = Separate(unit), [as_channels_last(x.cuda()) for x in leaves((2, 4, 5, 5), (2, 4, 5, 5))]
        for training in True, False:
            with torch.autograd.graph.save_on_cpu(pin_memory=not IS_EMULATED):
                assert_same_layers(unit.train(training), separate.train(training), *inputs)
    assert launched


@pytest.mark.parametrize("residual", ["added", "shortcut"])
@pytest.mark.parametrize("act", ["leaky_relu", "silu"])
def test_the_unit_has_its_other_activations(torch, launched, act, residual):
    from support.tensors import assert_same_layers
    from support.torch_units import Separate, unit_and_inputs

    with torch.cuda.stream(torch.cuda.Stream()):
        unit, inputs = unit_and_inputs(residual, act=act, slope=0.3)
        assert_same_layers(unit.cuda(), Separate(unit), *[tensor.cuda() for tensor in inputs])
    assert launched


def test_a_step_can_be_captured_in_a_graph(torch, step):
    x, gradient = step
    gradient()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gradient()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert torch.equal(captured, gradient())


def test_no_tensor_outlives_its_call(torch, step, monkeypatch):
    """``mode="reduce-overhead"`` raises an error if one does."""
    lent, export = [], torch.Tensor.__dlpack__
    monkeypatch.setattr(
        torch.Tensor,
        "__dlpack__",
        lambda tensor, **options: lent.append(weakref.ref(tensor)) or export(tensor, **options),
    )
    gc.disable()
    try:
        step[1]()
        assert lent
        assert not any(tensor() is not None for tensor in lent)
    finally:
        gc.enable()


def test_all_memory_is_pytorchs(torch, step, monkeypatch):
    import convgrad
    from convgrad._gpu.runtime import driver

    convgrad.cuda.empty_cache()
    for name in "allocate", "allocate_in_graph":
        monkeypatch.delattr(driver, name)
    expected = step[1]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step[1]()
    graph.replay()
    assert torch.equal(captured, expected)


@pytest.mark.skipif(IS_EMULATED, reason="needs a card, for PyTorch's own CUDA kernels")
def test_the_compiler_can_reduce_the_overhead(torch):
    from support.tensors import output_and_gradients

    compiled = torch.compile(every_function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = operands()
        results = output_and_gradients(compiled, inputs)
        torch.testing.assert_close(results, output_and_gradients(every_function_in_pytorch, inputs))
