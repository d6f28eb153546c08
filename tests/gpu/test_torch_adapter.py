"""convgrad.torch on CUDA tensors. It needs a real card: PyTorch cannot run on the emulator."""

import copy

import pytest


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


def test_the_functions_run_the_gpu_kernels(torch, launched):
    import convgrad.torch as ct
    from support.tensors import leaves, output_and_gradients

    def everything(x, w, alpha):
        back = ct.conv_transpose(ct.prelu(ct.conv(x, w, alpha, stride=2), alpha), w, stride=2)
        return ct.col2vol(ct.vol2col(back, (2, 2)), back.shape[2:])

    inputs = leaves((2, 3, 9, 9), (4, 3, 3, 3), (4,))
    with torch.cuda.stream(torch.cuda.Stream()):
        results = [each.cpu() for each in output_and_gradients(everything, [tensor.cuda() for tensor in inputs])]
    assert launched
    torch.testing.assert_close(results, output_and_gradients(everything, inputs))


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

    unit = unit_with_shortcut().cuda()
    separate, inputs = Separate(unit), [as_channels_last(x.cuda()) for x in leaves((2, 4, 5, 5), (2, 4, 5, 5))]
    for training in True, False:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            assert_same_layers(unit.train(training), separate.train(training), *inputs)
    assert launched


def test_a_training_step_can_be_captured_in_a_graph(torch):
    import convgrad.torch as ct

    x, w = torch.randn(2, 8, 9, 9, device="cuda"), torch.randn(8, 8, 3, 3, device="cuda", requires_grad=True)

    def step():
        return torch.autograd.grad(ct.conv(x, w).square().sum(), w)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.normal_()
    graph.replay()
    assert torch.equal(captured, step())
