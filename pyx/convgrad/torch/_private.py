"""Questions that PyTorch answers only through private calls. test_torch_private.py pins them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

# Gives a true value while the compiler would take over the next Python frame. It has no frame of its own.
is_watched: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback

# Whether the tensor still shares its memory with a lazy clone. Most ways to ask for its address would make the copy.
is_copy_on_write: Callable[[Tensor], bool] = torch._C._is_cow_tensor

is_nnpack_enabled: Callable[[], bool] = torch._C._get_nnpack_enabled

_has_storage, _storage_address = torch._C._has_storage, torch._C._data_address


def lies_in_memory(tensor: Tensor) -> bool:
    """Whether it has its values at its address. Sparse and batched tensors have not, nor lazy zeros and negatives."""
    return bool(_has_storage(tensor) and _storage_address(tensor) and not tensor.is_neg())


def address_of(tensor: Tensor) -> int:
    """``data_ptr`` for reading; 0 if it has no memory of its own."""
    start = _storage_address(tensor) if _has_storage(tensor) else 0
    return int(start and start + tensor.storage_offset() * tensor.itemsize)


def gives_channels_last(backward: bool, image: Tensor, w: Tensor, *rest: object) -> bool:
    """Of ``aten::convolution`` with these arguments, or of its gradient. It raises PyTorch's errors for bad ones."""
    backend, backends = torch._C._select_conv_backend(image, w, *rest), torch._C._ConvBackend
    if image.ndim == 3:  # it makes signals contiguous, and then images of one row
        image, w = image.detach().contiguous().unsqueeze(2), w.detach().unsqueeze(2)
    if backward and backend == backends.NnpackSpatial:  # which has no gradient, and borrows one
        image, w, backend = image.detach().contiguous(), w.detach().contiguous(), backends.Slow2d
    return bool(torch._C._conv_determine_backend_memory_format(image, w, backend) != torch.contiguous_format)


def has_function_mode() -> bool:
    """Whether a ``TorchFunctionMode`` is in force, other than a default device, which changes only new tensors."""
    if not torch._C._is_torch_function_mode_enabled():
        return False
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def has_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def overrides_functions(tensor: Tensor) -> bool:
    """Whether PyTorch would now hand a call on this tensor to its class's ``__torch_function__``."""
    disabled = type(tensor).__torch_function__ is torch._C._disabled_torch_function_impl
    return type(tensor) is not Tensor and not disabled and torch._C._is_torch_function_enabled()


def overrides_operators(tensor_class: type[Tensor]) -> bool:
    """Whether it has a ``__torch_dispatch__``, as those do that wrap other tensors."""
    return tensor_class.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def backend_in_force() -> tuple[object, dict[str, Any]]:
    """The function and the options of the backend that `torch.compile` is running under on this thread."""
    backend = is_watched()
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_fn", None), getattr(backend, "kwargs", {}).get("options", {})


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still follow a call of it from a function that it is compiling."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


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
