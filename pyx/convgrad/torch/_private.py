"""Every use of PyTorch's private names. test_torch_private.py pins them, and checks that no other module has any."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.utils._device import DeviceContext

# ---- Tensors

PLAIN_TYPES = (Tensor, nn.Parameter)

# Whether the tensor still shares its memory with a lazy clone. Most ways to ask for its address would make the copy.
is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor

_has_storage, _storage_address = torch._C._has_storage, torch._C._data_address


def are_plain_and_in_memory(tensors: Iterable[Any]) -> bool:
    """Whether each is None, or of no subclass and with its values at its address.

    Sparse and batched tensors have not, nor lazy zeros and negatives.
    """
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in PLAIN_TYPES and _has_storage(tensor) and _storage_address(tensor) and not tensor.is_neg()
        ):
            return False
    return True


def address_of(tensor: Tensor) -> int:
    """``data_ptr`` for reading; 0 if it has no memory of its own."""
    start = _storage_address(tensor) if _has_storage(tensor) else 0
    return int(start and start + tensor.storage_offset() * tensor.itemsize)


def is_lazy_zero(tensor: Tensor) -> bool:
    return bool(tensor._is_zerotensor())


def is_fake(value: object) -> bool:
    """Whether it is a tensor with no data, such as the compiler makes of its examples."""
    return type(value) is FakeTensor


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it takes the place of a plain tensor in ``torch.export`` or ``make_fx``."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


def overrides_functions(tensor: Tensor) -> bool:
    """Whether PyTorch would now hand a call on this tensor to its class's ``__torch_function__``."""
    disabled = type(tensor).__torch_function__ is torch._C._disabled_torch_function_impl
    return type(tensor) is not Tensor and not disabled and torch._C._is_torch_function_enabled()


def overrides_operators(tensor_class: type[Tensor]) -> bool:
    """Whether it has a ``__torch_dispatch__``, as those do that wrap other tensors."""
    return tensor_class.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


# ---- PyTorch's choice of a kernel

is_mkldnn_enabled: Callable[[], bool] = torch._C._get_mkldnn_enabled  # the public property is slower
is_nnpack_enabled: Callable[[], bool] = torch._C._get_nnpack_enabled


def allows_fewer_digits() -> bool:
    """By ``torch.backends.mkldnn.conv.fp32_precision``, which is slower to read."""
    return torch._C._get_fp32_precision_getter("mkldnn", "conv") in ("tf32", "bf16")


def gives_channels_last(backward: bool, image: Tensor, w: Tensor, *rest: object) -> bool:
    """Of ``aten::convolution`` with these arguments, or of its gradient. It raises PyTorch's errors for bad ones."""
    backend, backends = torch._C._select_conv_backend(image, w, *rest), torch._C._ConvBackend
    if image.ndim == 3:  # it makes signals contiguous, and then images of one row
        image, w = image.detach().contiguous().unsqueeze(2), w.detach().unsqueeze(2)
    if backward and backend == backends.NnpackSpatial:  # which has no gradient, and borrows one
        image, w, backend = image.detach().contiguous(), w.detach().contiguous(), backends.Slow2d
    return bool(torch._C._conv_determine_backend_memory_format(image, w, backend) != torch.contiguous_format)


def has_amx(dtype: torch.dtype) -> bool:
    """Whether PyTorch can use the processor's matrix unit for this 16-bit type."""
    cpu, bfloat16 = torch.cpu, dtype == torch.bfloat16
    if hasattr(cpu, "get_capabilities"):
        return bool(cpu.get_capabilities().get("amx_bf16" if bfloat16 else "amx_fp16"))
    # PyTorch 2.9 has no public way to ask.
    return bool(cpu._is_amx_tile_supported() if bfloat16 else cpu._is_amx_fp16_supported())


# ---- Modes, transforms and tracers

_MODE_KEYS = torch._C._TorchDispatchModeKey


def has_function_mode() -> bool:
    """Whether a ``TorchFunctionMode`` is in force, other than a default device, which changes only new tensors."""
    if not torch._C._is_torch_function_mode_enabled():
        return False
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def has_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def has_tracing_mode() -> bool:
    """Whether ``make_fx``, ``torch.export`` or AOTAutograd is running the code, to record it or to learn its shapes."""
    modes = [torch._C._get_dispatch_mode(key) for key in (_MODE_KEYS.PROXY, _MODE_KEYS.FAKE)]
    return any(mode is not None for mode in (*modes, torch._ops._get_dispatch_mode_pre_dispatch(_MODE_KEYS.PROXY)))


def has_function_transform() -> bool:
    """Whether one of ``torch.func`` is running, such as ``vmap``."""
    return bool(torch._C._are_functorch_transforms_active())


def is_exporting() -> bool:
    """The compiler of PyTorch 2.9 answers the public question with True, so there the flag behind it decides."""
    return bool(torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True))


# ---- Autograd


def is_in_forward_mode() -> bool:
    """Quicker than asking each tensor for its tangent."""
    return bool(forward_ad._current_level >= 0)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its ``apply``, less the Python in front that serves ``torch.func`` and takes as long as a small kernel."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def is_gradient_needed(node: object) -> bool:
    """Whether the backward pass that is running will reach this node of the autograd graph."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it is one of the leaves that autograd.grad returns
        return True


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return int(torch.autograd._get_sequence_nr())


def nodes_since(number: int, results: Iterable[object]) -> set[Any]:
    """The nodes from this number on that lie behind some tensors, but for those that accumulate into leaves."""
    found, waiting = set(), [result.grad_fn for result in results if isinstance(result, Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() >= number and node.next_functions:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


# ---- Layers

CONV_FORWARD = "_conv_forward"  # the method of a convolution layer that takes the input, the weight and the bias


def has_hooks(layer: Any) -> bool:
    """Its own, or those on every module."""
    own = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(own or nn.modules.module._has_any_global_hook())


def pad_widths_of(layer: Any) -> Sequence[int]:
    """What a convolution layer gives ``F.pad``, if it pads with anything but zeros."""
    return layer._reversed_padding_repeated_twice  # type: ignore[no-any-return]


def output_padding_of(layer: Any, image: Tensor, output_size: list[int] | None) -> Any:
    """That of a transposed convolution layer, or the one that gives `output_size`."""
    kernel = layer.kernel_size
    return layer._output_padding(image, output_size, layer.stride, layer.padding, kernel, len(kernel), layer.dilation)


# ---- The compiler and its graphs

# Gives a true value while the compiler would take over the next Python frame. It has no frame of its own.
is_compiler_watching: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback

builtin_pad = torch._C._nn.pad  # what the compiler makes of ``F.pad``
# What decomposing an exported program makes of a batch norm.
frozen_batch_norm = torch.ops.aten._native_batch_norm_legit_no_training.default
batch_norm_without_running_statistics = torch.ops.aten._native_batch_norm_legit.no_stats


def backend_in_force() -> tuple[object, dict[str, Any]]:
    """The function and the options of the backend that `torch.compile` is running under on this thread."""
    backend = is_compiler_watching()
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_fn", None), getattr(backend, "kwargs", {}).get("options", {})


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still follow a call of it from a function that it is compiling."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def checkpoint_nodes(module: GraphModule) -> list[Node]:
    """The compiler's calls in place of ``torch.utils.checkpoint``. The first argument of each names its body."""
    return list(module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint))


def checkpoint_context_of(body: GraphModule) -> Any:
    """The ``context_fn`` that the program gave to the checkpoint, or None."""
    return body.meta.get("_checkpoint_context_fn")
