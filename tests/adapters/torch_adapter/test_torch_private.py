"""What convgrad assumes of PyTorch's private calls. A failure here says which of them a new PyTorch has changed."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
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


def test_an_address_is_read_without_copying():
    tensor = torch.ones(8)
    address, clone = tensor.data_ptr(), tensor._lazy_clone()
    assert _private.address_of(clone[2:]) == address + 8
    assert _private.is_copy_on_write(clone)
    assert not _private.is_copy_on_write(torch.ones(8))
    without_memory = [torch.ones(0), tensor.to_sparse(), lazy_zeros(tensor, 2)]
    assert list(map(_private.address_of, without_memory)) == [0] * 3
    assert _private.lies_in_memory(clone)
    assert not any(map(_private.lies_in_memory, [*without_memory, lazily_negated(tensor)]))


@pytest.mark.parametrize("enabled", [True, False])
def test_the_switch_of_nnpack(enabled):
    with torch.backends.nnpack.flags(enabled=enabled):
        assert _private.is_nnpack_enabled() == enabled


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
    assert not _private.is_watched()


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
