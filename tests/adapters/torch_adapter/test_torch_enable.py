"""`enable` behind whole programs."""

import copy
import warnings
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import convgrad.torch as ct
from support.processes import python_output
from support.tensors import (
    LAZY_FORMS,
    as_channels_last,
    moving_strides,
    needs_torchscript,
    output_and_gradients,
    spelled_out,
    taken,
)

CONVOLUTION = {"convolution", "convolution_backward"}
NORMS = {f"native_{kind}_norm{end}" for kind in ("batch", "group") for end in ("", "_backward")}


def network(dtype=torch.float64):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.ConvTranspose2d(8, 4, 2, 2)
    return nn.Sequential(*layers, nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv2d(4, 2, 2, padding="valid")).to(dtype)


def images(dtype=torch.float64):
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(2)).to(dtype)


def trained(model, x):
    return [*output_and_gradients(model, [x], list(model.parameters())), *model.buffers()]


def assert_as_stock(program, operators, tolerance=1e-10):
    """`program` makes all that it needs."""
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with ct.enable(), ct.report() as report:
        assert_close(program(), expected, rtol=tolerance, atol=tolerance)
    assert taken(report) == operators


def test_it_is_switched_on_and_off():
    def runs_on_convgrad():
        with ct.report() as report:
            functional.conv2d(torch.ones(2, 8, 9, 9), torch.ones(8, 8, 3, 3))
        assert ct.is_enabled() == bool(taken(report))
        return ct.is_enabled()

    try:
        with warnings.catch_warnings(action="error"):
            ct.enable()
        with ct.enable("direct"):
            assert runs_on_convgrad()
        assert runs_on_convgrad()
        ct.disable()
        ct.disable()
        assert not runs_on_convgrad()
        with pytest.raises(KeyError), ct.enable():
            raise KeyError
        assert not runs_on_convgrad()
    finally:
        ct.disable()


def test_a_lone_thread_gives_pytorch_its_kernels_back():
    program = """
        import gc, torch, convgrad.torch as ct
        gc.disable()  # it must not wait for a collection
        tables = [torch._C._dispatch_dump_table("aten::native_batch_norm")]
        for switch in ct.enable, ct.disable:
            switch()
            tables.append(torch._C._dispatch_dump_table("aten::native_batch_norm"))
        print(tables[1] == tables[0], tables[2] == tables[0])
    """
    assert python_output(program) == "False True"


def test_a_bad_algorithm_changes_nothing():
    with pytest.raises(ValueError, match="algorithm is 'fastest'"):
        ct.enable("fastest")
    assert not ct.is_enabled()


def test_direct_is_exact_on_halves_in_both_passes_and_auto_on_whole_numbers():
    x, w = (torch.randint(-3, 4, shape) / 2 for shape in ((4, 32, 24, 24), (32, 32, 3, 3)))

    def run(x, w):
        y = functional.conv2d(x.requires_grad_(), w.requires_grad_(), padding=1)
        return [each.float() for each in (y, *torch.autograd.grad(y, (x, w), x.detach()))]

    exact = run(x.double(), w.double())
    with ct.enable("direct"):
        assert all(map(torch.equal, run(x, w), exact))
    with ct.enable():
        assert not all(map(torch.equal, run(x, w), exact))
        assert all(torch.equal(ours, 4 * theirs) for ours, theirs in zip(run(2 * x, 2 * w), exact, strict=True))


@pytest.mark.usefixtures("any_size")
class TestPrograms:
    @pytest.mark.parametrize("training", [True, False])
    @pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
    def test_both_passes(self, arrange, training):
        assert_as_stock(lambda: trained(network().train(training), arrange(images())), CONVOLUTION | NORMS)

    def test_unfold_and_fold(self):
        def patches(x):
            return functional.fold(functional.unfold(x, (3, 2), 2, 1, (2, 1)) ** 2, (8, 8), (3, 2), 2, 1, (2, 1))

        assert_as_stock(lambda: output_and_gradients(patches, [images()]), {"im2col", "col2im"})

    def test_double_backward(self):
        def program():
            model, x = network(), images().requires_grad_()
            (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
            return torch.autograd.grad(dx.square().sum(), list(model.parameters()))

        uncalled = {"native_group_norm_backward"} if torch.__version__ < "2.14" else set()
        assert_as_stock(program, CONVOLUTION | NORMS - uncalled, 1e-8)

    def test_jvp(self):
        operators = {"convolution", "native_batch_norm", "native_group_norm"}
        assert_as_stock(lambda: torch.func.jvp(network().eval(), (images(),), (images().cos(),)), operators)

    def test_gradients_per_sample(self):
        def program():
            model = nn.Sequential(network()[0], network()[3]).double()

            def loss(parameters, x):
                return torch.func.functional_call(model, parameters, x[None]).square().sum()

            return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), images())

        assert_as_stock(program, CONVOLUTION)

    def test_autocast(self):
        def program():
            model = nn.Sequential(*network(torch.float32)[:4])
            return trained(torch.autocast("cpu")(model), images(torch.float32), model)

        def trained(run, x, model):
            found = output_and_gradients(run, [x], [model[0].weight, model[3].weight])
            return [each / each.abs().max() for each in found]

        assert_as_stock(program, CONVOLUTION | {"native_batch_norm", "native_batch_norm_backward"}, 3e-2)

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    @pytest.mark.parametrize("how", ["script", "trace"])
    @needs_torchscript
    def test_torchscript(self, how):
        convert = torch.jit.script if how == "script" else lambda model: torch.jit.trace(model, images())
        assert_as_stock(lambda: trained(convert(network().eval()), images()), CONVOLUTION | NORMS)

    def test_inference_mode(self):
        operators = {"convolution", "native_batch_norm", "native_group_norm"}
        assert_as_stock(torch.inference_mode()(lambda: network().eval()(images())), operators)

    @pytest.mark.parametrize("backend", ["eager", "aot_eager"])
    def test_a_compiled_step(self, backend):
        def program():
            model = network()
            torch.compiler.reset()
            torch.compile(lambda x: model(x).square().sum().backward(), backend=backend)(images())
            return [parameter.grad for parameter in model.parameters()]

        torch.manual_seed(0)
        expected = program()
        torch.manual_seed(0)
        with ct.enable(), ct.report() as report:
            assert_close(program(), expected)
        assert taken(report) >= CONVOLUTION

    def test_the_compiler_does_not_trace_a_kernel(self):
        graphs, x, w = [], images(), images()
        skipped = torch.compiler.disable(lambda: functional.conv2d(x, w), recursive=False)
        torch.compiler.reset()
        with ct.enable(), ct.report() as report:
            torch.compile(lambda: skipped(), backend=lambda graph, _: graphs.append(graph) or graph.forward)()
        assert taken(report) == {"convolution"}
        assert not graphs

    def test_a_tensor_subclass(self):
        class Tagged(torch.Tensor):
            pass

        def program():
            found = trained(network(), images().as_subclass(Tagged))
            assert type(found[0]) is Tagged
            return [each.as_subclass(torch.Tensor) for each in found]

        assert_as_stock(program, CONVOLUTION | NORMS)

    @pytest.mark.parametrize("disguise", LAZY_FORMS.values(), ids=LAZY_FORMS)
    def test_lazily_negated_and_zero_tensors(self, disguise):
        x, w = disguise(images()), images()
        expected = functional.conv2d(spelled_out(x), w)
        with ct.enable():
            assert_close(functional.conv2d(x, w), expected)

    def test_an_operand_that_is_copied_on_write_stays_so_and_a_statistic_gets_its_own_memory(self):
        x, shared = images()._lazy_clone(), torch.ones(3).double()
        mean, var = shared._lazy_clone(), shared._lazy_clone()
        with ct.enable(), ct.report() as report:
            functional.conv2d(x, x), functional.batch_norm(images(), mean, var, training=True, momentum=1.0)
        assert taken(report) == {"convolution", "native_batch_norm"}
        assert torch._C._is_cow_tensor(x)
        assert_close([shared, mean], [torch.ones(3).double(), images().mean((0, 2, 3))])

    def test_a_constant_channel_with_an_eps_of_0(self):
        x = images().index_fill(1, torch.tensor(1), 0)
        assert_as_stock(lambda: nn.InstanceNorm2d(3, eps=0.0)(x), set())

    @pytest.mark.parametrize("groups", [1, 4])
    @pytest.mark.parametrize("kernel", [1, 3])
    @pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
    def test_strides_follow_the_switches_of_pytorch(self, arrange, kernel, groups):
        x = arrange(torch.randn(16, 4, 6, 6)).requires_grad_()
        w = torch.randn(8, 4 // groups, kernel, kernel).to(memory_format=torch.channels_last).requires_grad_()

        def program():
            strides = []
            for mkldnn, nnpack in product([True, False], repeat=2):
                with torch.backends.mkldnn.flags(enabled=mkldnn), torch.backends.nnpack.flags(enabled=nnpack):
                    y = functional.conv2d(x, w, groups=groups)
                    strides += map(moving_strides, (y, *torch.autograd.grad(y, (x, w), torch.ones_like(y))))
            return strides

        assert_as_stock(program, CONVOLUTION)

    def test_another_default_device(self):
        x = images()
        with ct.enable(), torch.device("meta"):
            assert functional.conv2d(x, x).is_cpu

    def test_it_follows_the_thread_count_of_pytorch(self):
        from convgrad._cpu.runtime.team import last_team_size

        before = torch.get_num_threads()
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                with ct.enable():
                    functional.conv2d(torch.ones(8, 32, 32, 32), torch.ones(32, 32, 3, 3))
                assert last_team_size() == count
        finally:
            torch.set_num_threads(before)


def test_tools_that_look_at_layers_see_no_change():
    from torch.utils.flop_counter import FlopCounterMode

    def count(model):
        with FlopCounterMode(display=False) as counter:
            model(images()).sum().backward()
        return counter.get_total_flops()

    model = network()
    expected = count(copy.deepcopy(model))
    with ct.enable(), ct.report() as report:
        assert count(model) == expected
    assert taken(report) >= CONVOLUTION


@pytest.mark.parametrize(
    ("x", "w", "dtype", "reason"),
    [
        ((1, 512, 1, 1), (256, 512, 1, 1), torch.float32, "one vector"),
        ((2, 8, 9), (32, 8, 3), torch.bfloat16, "matrix unit"),
    ],
)
def test_layers_that_pytorch_does_faster(monkeypatch, x, w, dtype, reason):
    if hasattr(torch.cpu, "get_capabilities"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    else:
        monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    for algorithm in ("auto", "direct"):
        with ct.enable(algorithm), ct.report() as report:
            getattr(functional, f"conv{len(x) - 2}d")(torch.ones(x, dtype=dtype), torch.ones(w, dtype=dtype))
        (entry,) = report.entries
        assert reason in entry.reason if algorithm == "auto" else entry.reason is None


WORKERS = """
import sys, torch, convgrad.torch as ct
from torch.nn import functional

class Blurred(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        with ct.report() as report:
            y = functional.conv2d(torch.full((1, 16, 40, 40), float(index)), torch.ones(16, 16, 1, 1))
        return y.mean(), report.entries[0].reason is None

ct.enable()
Blurred()[0]  # which starts the threads
print("torch._dynamo" in sys.modules)
for mean, ran in torch.utils.data.DataLoader(Blurred(), 3, num_workers=2, multiprocessing_context="fork", timeout=60):
    print(mean.tolist(), ran.all().item())
"""


def test_forked_workers_and_no_import_of_the_compiler():
    assert python_output(WORKERS).splitlines() == ["False", "[0.0, 16.0, 32.0] True", "[48.0, 64.0, 80.0] True"]


REPLICAS = """
import os, sys, torch, convgrad.torch as ct
from torch import nn

rank = int(os.fork() > 0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", init_method="file://{store}", rank=rank, world_size=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3)).double()
x = torch.randn(2, 2, 8, 9, 9).double()
expected = torch.autograd.grad(model(x.flatten(0, 1)).square().mean(), list(model.parameters()))
with ct.enable(), ct.report() as report:
    replica = nn.parallel.DistributedDataParallel(model)
    replica(x[rank]).square().mean().backward()
torch.testing.assert_close(tuple(parameter.grad for parameter in model.parameters()), expected)
torch.distributed.destroy_process_group()
if rank:
    print(os.wait()[1], sum(entry.calls for entry in report.entries if entry.reason is None))
"""


def test_two_replicas_over_gloo(tmp_path):
    assert python_output(REPLICAS.format(store=tmp_path / "store")).splitlines()[-1] == "0 4"
