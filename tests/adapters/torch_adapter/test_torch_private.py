"""What convgrad assumes of PyTorch's private calls. A failure here says which of them a new PyTorch has changed."""

import ast
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from convgrad.torch import _private
from support.processes import python_output
from support.tensors import as_channels_last, lazily_negated, lazy_zeros


class Tagged(torch.Tensor):
    pass


class Wrapping(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_call):
        raise NotImplementedError


def private_names(path):
    """Those after a dot or in an import; but not those of `self`, or of convgrad's own modules."""
    text = path.read_text("utf-8")
    if path.suffix == ".pyx":
        return set(re.findall(r"\.(_[^_\W]\w*)", re.sub(r"from convgrad\S*", "", text)))
    names = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            names.update(part for path in paths if "convgrad" not in path for part in path.split("."))
    return {name for name in names if re.match(r"_[^_]", name)}


def test_no_other_module_uses_a_private_name_of_pytorch():
    folder = Path(_private.__file__).parent
    of_python = {"_current_frames", "_asdict", "_fields", "_make", "_replace"}
    ours = {"_adopt", "_convgrad_algorithm", "_is_watched_by_convgrad", "_original"}
    ours |= {"_function", "_function_with_hidden_gradient", "_forking_function"}
    found = {
        str(path.relative_to(folder)): private_names(path) for path in folder.rglob("*.py*") if path.suffix != ".pyc"
    }
    assert {"_C", "_subclasses", "_forward_hooks"} <= found.pop("_private.py")
    assert not {name: names for name, used in found.items() if (names := used - of_python - ours)}


def test_the_precision_is_read_as_the_public_setting_has_it():
    """In a process of its own, since importing PyTorch's test suite freezes the setting for all backends."""
    program = """
        import torch
        from convgrad.torch._private import allows_fewer_digits
        for owner in torch.backends, torch.backends.mkldnn.conv:
            for owner.fp32_precision in "ieee", "tf32", "none":
                print(torch.backends.mkldnn.conv.fp32_precision, allows_fewer_digits(), end=" ")
    """
    assert python_output(program).split() == 2 * ["ieee", "False", "tf32", "True", "none", "False"]


def test_an_address_is_read_without_copying():
    tensor = torch.ones(8)
    address, clone = tensor.data_ptr(), tensor._lazy_clone()
    assert _private.address_of(clone[2:]) == address + 8
    assert _private.is_copy_on_write(clone)
    assert not _private.is_copy_on_write(torch.ones(8))
    without_memory = [torch.ones(0), tensor.to_sparse(), lazy_zeros(tensor, 2)]
    assert list(map(_private.address_of, without_memory)) == [0] * 3
    assert _private.are_plain_and_in_memory([clone, None, nn.Parameter(tensor)])
    for odd in *without_memory, lazily_negated(tensor), tensor.as_subclass(Tagged):
        assert not _private.are_plain_and_in_memory([clone, odd])
    assert list(map(_private.is_lazy_zero, [lazy_zeros(tensor), 0 * tensor])) == [True, False]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_switches_of_nnpack_and_mkldnn(enabled):
    with torch.backends.nnpack.flags(enabled=enabled), torch.backends.mkldnn.flags(enabled=not enabled):
        assert (_private.is_nnpack_enabled(), _private.is_mkldnn_enabled()) == (enabled, not enabled)


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
def test_the_memory_format_of_a_convolution(arrange):
    arguments = arrange(torch.ones(2, 3, 5, 5)), torch.ones(4, 3, 3, 3), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    assert _private.gives_channels_last(False, *arguments) != torch.convolution(*arguments).is_contiguous()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (torch.device("cpu"), (False, False)),
        (TorchFunctionMode(), (True, False)),
        (FlopCounterMode(display=False), (False, True)),
    ],
)
def test_modes(mode, expected):
    with mode:
        assert (_private.has_function_mode(), _private.has_dispatch_mode()) == expected
        assert not _private.has_tracing_mode()


class Probe(nn.Module):
    """Notes what is true while it runs."""

    def __init__(self, seen):
        super().__init__()
        self.note = lambda names: seen.append(names)

    def forward(self, x):
        answers = {
            "fake": _private.is_fake(x),
            "stand-in": _private.is_stand_in(x),
            "tracing": _private.has_tracing_mode(),
            "exporting": _private.is_exporting(),
            "transform": _private.has_function_transform(),
            "forward mode": _private.is_in_forward_mode(),
        }
        self.note({name for name, answer in answers.items() if answer})
        return x.sin()


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda probe, x: probe(x), set()),
        (lambda probe, x: make_fx(probe)(x), {"tracing"}),
        (lambda probe, x: make_fx(probe, pre_dispatch=True)(x), {"tracing"}),
        (lambda probe, x: make_fx(probe, tracing_mode="fake")(x), {"tracing", "fake", "stand-in"}),
        (lambda probe, x: torch.export.export(probe, (x,), strict=False), {"tracing", "fake", "stand-in", "exporting"}),
        (lambda probe, x: torch.vmap(probe)(x), {"transform"}),
        (lambda probe, x: forward_ad.dual_level()(probe)(x), {"forward mode"}),
    ],
)
def test_tracers_and_transforms(run, expected):
    run(Probe(seen := []), torch.ones(2))
    assert seen == [expected]


def test_a_function_runs_without_the_python_in_front_of_its_apply():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _ctx, x, _other: 2 * x)
        backward = staticmethod(lambda _ctx, dy: (3 * dy, None))

    x = torch.ones((), requires_grad=True)
    y = _private.bare_apply(Doubled)(x, "anything")
    assert (y, *torch.autograd.grad(y, x)) == (2, 3)


def test_the_gradients_that_a_backward_pass_needs():
    leaves = [torch.ones(1, requires_grad=True) for _ in range(2)]
    y, seen = leaves[0].sin() * leaves[1].sin(), []
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(lambda _: seen.extend(map(_private.is_gradient_needed, nodes)))
    torch.autograd.grad(y, leaves[1])
    assert seen == [False, True]


def test_what_layers_keep_private():
    layer = nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="reflect")
    assert list(_private.pad_widths_of(layer)) == [2, 2, 1, 1]
    x = torch.randn(1, 1, 4, 4)
    assert torch.equal(getattr(layer, _private.CONV_FORWARD)(x, layer.weight, layer.bias), layer(x))
    assert not _private.has_hooks(layer)
    with nn.modules.module.register_module_forward_hook(print):
        assert _private.has_hooks(layer)
    layer.register_forward_pre_hook(print)
    assert _private.has_hooks(layer)
    assert list(_private.output_padding_of(nn.ConvTranspose2d(1, 1, 3, 2), x, [9, 10])) == [0, 1]


@pytest.mark.usefixtures("fresh_compiler")
def test_the_checkpoints_of_a_graph():
    def backend(module, _examples):
        bodies = [module.get_submodule(node.args[0].target) for node in _private.checkpoint_nodes(module)]
        seen.extend(map(_private.checkpoint_context_of, bodies))
        return lambda x: (x,)

    def program(x):
        x = checkpoint(torch.sin, x, use_reentrant=False)
        return checkpoint(torch.cos, x, use_reentrant=False, context_fn=no_contexts)

    seen = []
    torch.compile(program, backend=backend, fullgraph=True)(torch.ones(2, requires_grad=True))
    assert seen == [None, no_contexts]


def no_contexts():
    return nullcontext(), nullcontext()


def test_subclasses():
    tensors = torch.ones(1), torch.nn.Parameter(torch.ones(1)), torch.ones(1).as_subclass(Tagged)
    assert list(map(_private.overrides_functions, tensors)) == [False, False, True]
    with torch._C.DisableTorchFunctionSubclass():
        assert not _private.overrides_functions(tensors[2])
    assert list(map(_private.overrides_operators, (torch.Tensor, Tagged, Wrapping))) == [False, False, True]


@pytest.mark.usefixtures("fresh_compiler")
def test_the_backend_in_force_is_seen_from_a_frame_that_is_not_compiled():
    def backend(module, _examples, options):
        return module.forward

    def look():
        return _private.backend_in_force()

    def program():
        torch._dynamo.graph_break()
        return look()

    for function in program, look, _private.backend_in_force:
        _private.never_compile_alone(function)
    assert torch.compile(program, backend=backend, options={"a": 1})() == (backend, {"a": 1})
    assert look() == (None, {})
    assert not _private.is_compiler_watching()


def test_the_nodes_that_a_call_has_made():
    earlier = torch.ones(2, requires_grad=True).sin()
    first = _private.next_node_number()
    result = earlier.cos() * torch.ones(2, requires_grad=True)
    assert {node.name() for node in _private.nodes_since(first, [result, None])} == {"CosBackward0", "MulBackward0"}


def test_an_exchange_table_may_lack_its_entry_that_describes_a_tensor():
    program = """
        import ctypes, torch

        table, name = (ctypes.c_uint32 * 64)(1, 2), b"dlpack_exchange_api"  # a version, and then nothing but NULL
        new_capsule = ctypes.pythonapi.PyCapsule_New
        new_capsule.restype = ctypes.py_object
        new_capsule.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
        torch.Tensor.__dlpack_c_exchange_api__ = new_capsule(table, name, None)
        import convgrad.torch
        print(convgrad.torch.conv(torch.ones(1, 1, 4), torch.ones(1, 1, 3)).tolist())
    """
    assert python_output(program) == "[[[3.0, 3.0]]]"
