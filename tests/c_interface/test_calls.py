"""The C table gives the facade's bits, and makes its checks."""

import ctypes as c
import mmap
import threading

import numpy as np
import pytest

import convgrad
from support import c_table
from support.arrays import FLOAT_TYPES, LAYOUTS, Guarded, Storage, misaligned, normals
from support.c_calls import FAULTS, OPERATIONS, table_call
from support.c_table import API, CANCELLED, OK, VALUE_ERROR, ints, sized, tensor, window
from support.layers import MEDIUM_LAYERS

every_operation = pytest.mark.parametrize("operation", OPERATIONS)


@every_operation
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_the_table_gives_the_bits_of_the_facade(operation, dtype):
    for threads in (0, 1, 7):
        call = table_call(operation, dtype)
        assert call.run(threads=threads) == OK
        assert call.message == ""
        assert call.matches_facade()


@every_operation
def test_the_context_and_the_strides_may_be_null(operation):
    call = table_call(operation)
    for described in call.tensors.values():
        described.strides = None
        described.data, described.byte_offset = described.data - 40, 40
    assert getattr(API, operation)(None, *call.arguments.values()) == OK
    assert call.matches_facade()


@pytest.mark.parametrize("device", [c_table.CUDA_HOST, 11], ids=["CUDA", "ROCm"])
def test_pinned_memory_is_the_hosts(device):
    call = table_call("conv")
    for described in call.tensors.values():
        described.device.device_type = device
    assert call.run() == OK
    assert call.matches_facade()


@every_operation
def test_a_small_stack_is_enough(operation):
    call = table_call(operation)
    previous = threading.stack_size(256 << 10)
    try:
        (thread := threading.Thread(target=call.run)).start()
    finally:
        threading.stack_size(previous)
    thread.join()
    assert call.matches_facade()


def test_a_dltensor_passes_as_it_is(rng):
    x, y = normals(rng, (3, 4, 10))[::-1, :, ::2], np.empty((3, 4, 5), np.float32)
    alpha = normals(rng, 4)
    capsules = [array.__dlpack__() for array in (x, alpha, y)]
    tensors = [c_table.Tensor.from_address(c_table.capsule_pointer(capsule, b"dltensor")) for capsule in capsules]
    assert API.prelu(None, *tensors, sized(c_table.PreluOptions)) == OK
    assert np.array_equal(y, convgrad.prelu(x, alpha))


@every_operation
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_tensor_is_refused(operation, fault):
    spoil, status, words = FAULTS[fault]
    for name in table_call(operation).tensors:
        call = table_call(operation)
        spoil(call.tensors[name])
        assert call.run() == status, name
        assert words in call.message
        assert call.wrote_nothing()


@every_operation
def test_a_wrong_rank_or_an_overlapping_output_is_refused(operation):
    for name in table_call(operation).expected:
        call = table_call(operation)
        call.tensors[name].ndim -= 1
        assert call.run() == VALUE_ERROR, name
        call.tensors[name].ndim += 1
        source = next(described for other, described in call.tensors.items() if other not in call.expected)
        call.tensors[name].data = source.data + 8
        assert call.run() == VALUE_ERROR, name
        assert "shares memory" in call.message
        assert call.wrote_nothing()


@every_operation
def test_a_null_argument_is_refused_unless_it_is_optional(operation):
    optional = {"bias", "shortcut", "z", "dz", "dw", "dbias", "dalpha"}
    optional |= {"conv_transpose": {"size"}, "conv_grad": {"dx"}, "prelu_grad": {"dx"}}.get(operation, set())
    for name in table_call(operation).arguments:
        call = table_call(operation)
        call.arguments[name] = None
        if name in optional:
            assert call.run() == OK, name
        else:
            assert call.run() == VALUE_ERROR, name
            assert "NULL" in call.message
            assert call.wrote_nothing()


def before_a_guard_page(original, size):
    """A copy of the struct's first `size` bytes, which it claims to have. Any access past them ends the process."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    copy = type(original).from_buffer(pages, mmap.PAGESIZE - size)
    c.memmove(c.addressof(copy), c.addressof(original), min(size, c.sizeof(original)))
    copy.size = size
    assert c.CDLL(None).mprotect(c.c_void_p(c.addressof(copy) + size), c.c_size_t(mmap.PAGESIZE), 0) == 0
    return copy


@every_operation
@pytest.mark.parametrize("difference", [-24, -16, -8, 8])
def test_a_struct_of_another_size_is_refused_with_advice_to_recompile(operation, difference):
    call = table_call(operation)
    structs = {name: argument for name, argument in call.arguments.items() if hasattr(argument, "size")}
    assert "options" in structs
    for name, struct in structs.items():
        size = max(c.sizeof(struct) + difference, 8)
        call.arguments[name] = before_a_guard_page(struct, size)
        assert call.run() == VALUE_ERROR
        assert call.message.startswith(f"{name}.size is {size}; expected {c.sizeof(struct)}: recompile")
        call.arguments[name] = struct
    assert call.wrote_nothing()


@every_operation
def test_a_context_of_another_size_is_refused_and_told_why_if_it_has_the_room(operation):
    call, message = table_call(operation), c_table.Context.message
    for size in (8, message.offset + message.size - 8, message.offset + message.size, c.sizeof(c_table.Context) + 8):
        context = before_a_guard_page(c_table.Context(), size)
        assert getattr(API, operation)(context, *call.arguments.values()) == VALUE_ERROR
        assert context.size == size
        if size >= message.offset + message.size:
            assert b"recompile" in context.message
    assert call.wrote_nothing()


def scratch_needed(call, threads):
    """Asks with no data, as a caller would before it allocates."""
    addresses = [described.data for described in call.tensors.values()]
    for described in call.tensors.values():
        described.data = None
    assert call.run(dry_run=1, threads=threads) == OK, call.message
    for described, address in zip(call.tensors.values(), addresses, strict=True):
        described.data = address
    return call.context.scratch_needed


@every_operation
@pytest.mark.parametrize("threads", [0, 1, 7])
def test_a_call_works_inside_the_scratch_that_a_dry_run_asks_for(operation, threads):
    call = table_call(operation)
    needed = scratch_needed(call, threads)
    assert call.run(dry_run=1) == OK
    scratch = Guarded((needed,), np.uint8, Storage(offset=3))
    assert call.run(threads=threads, scratch=scratch.array.ctypes.data, scratch_bytes=needed - 1) == VALUE_ERROR
    assert f"at least {needed}" in call.message
    assert call.wrote_nothing()
    assert call.run(threads=threads, scratch=scratch.array.ctypes.data, scratch_bytes=needed) == OK
    assert call.matches_facade()
    assert (scratch.take() != 0xFF).any(), "the scratch was not used"


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", MEDIUM_LAYERS)
def test_the_scratch_needed_does_not_depend_on_addresses(name, order):
    layer, needs = MEDIUM_LAYERS[name], set()
    per_axis = layer.window.stride, layer.window.dilation, *zip(*layer.window.padding, strict=True)
    geometry = c_table.Window(*((c.c_int64 * 3)(*a) for a in per_axis))
    options = sized(c_table.ConvOptions, window=geometry, groups=layer.groups)
    for offset, dry_run in ((0, 1), (0, 0), (1, 0)):
        x, y = (tensor(Guarded(s, np.float32, Storage(order, offset=offset), 0).array) for s in (layer.x, layer.y))
        w = tensor(np.zeros(layer.w, np.float32))
        forward, backward = (sized(c_table.Context, dry_run=dry_run) for _ in range(2))
        assert API.conv(forward, x, w, None, y, options) == OK
        assert API.conv_grad(backward, x, w, y, None, tensor(w.array.copy()), None, options) == OK
        needs.add((forward.scratch_needed, backward.scratch_needed))
        assert API.conv_transpose(backward, y, w, None, None, x, options) == OK
        needs.add(backward.scratch_needed)
    assert len(needs) == 2


def test_the_callback_cancels_from_the_calling_thread():
    callers = []

    def poll(argument):
        callers.append((threading.get_ident(), argument))
        return len(callers) == 2

    endless = tensor(np.broadcast_to(np.float32(1), (2**30, 3, 2**14)))
    alpha, dalpha = (tensor(np.ones(3, np.float32)) for _ in range(2))
    context = sized(c_table.Context, poll=c_table.Poll(poll), poll_argument=1234)
    assert API.prelu_grad(context, endless, alpha, endless, None, dalpha, sized(c_table.PreluOptions)) == CANCELLED
    assert callers == [(threading.get_ident(), 1234)] * 2
    assert b"cancelled" in context.message


@every_operation
@pytest.mark.parametrize("pool", ["prompt", "late", "inline", "refusing"])
def test_lent_threads_give_the_same_bits(operation, pool):
    call, helpers = table_call(operation, scale=8), []

    def lend(_argument, task, data):
        helpers.append(threading.Thread(target=task, args=(data,)))
        if pool in ("prompt", "inline"):
            helpers[-1].start() if pool == "prompt" else helpers[-1].run()
        return pool == "refusing"

    context = sized(c_table.Context, threads=3, lend=c_table.Lend(lend))
    assert getattr(API, operation)(context, *call.arguments.values()) == OK
    assert call.matches_facade()
    for helper in helpers if pool in ("prompt", "late") else ():
        helper.run() if pool == "late" else helper.join()
    assert helpers
    assert call.matches_facade()


def outline(*shape):
    return c_table.Tensor(None, ndim=len(shape), dtype=c_table.DType(2, 32, 1), shape=ints(*shape))


def test_the_activation_of_a_norm():
    call = table_call("normalize")
    x, scale, bias, z, y = (call.tensors[name].array for name in ("x", "scale", "bias", "z", "y"))
    options = call.arguments["options"]
    options.activation, options.slope = c_table.ACT_LEAKY_RELU, 0.25
    assert call.run() == OK
    expected, _ = convgrad.normalize(x, convgrad.GroupNorm(scale, bias, 3), z=z, act="leaky_relu", slope=0.25)
    assert np.array_equal(y, expected)
    options.activation = 8
    assert call.run() == VALUE_ERROR
    assert "activation is 8" in call.message


@pytest.mark.parametrize(("operation", "result"), [("conv", "y"), ("conv_transpose", "x")])
def test_the_activation_of_a_convolution(operation, result):
    call = table_call(operation)
    options, sums = call.arguments["options"], call.expected[result]
    options.activation, options.slope, options.accumulate = c_table.ACT_LEAKY_RELU, 0.25, 1
    assert call.run() == VALUE_ERROR
    assert call.wrote_nothing()
    options.accumulate = 0
    assert call.run() == OK
    assert np.array_equal(call.tensors[result].array, np.where(sums > 0, sums, 0.25 * sums))


def normals_like(array, order):
    values = np.random.default_rng(1).standard_normal(array.shape)
    return Guarded(array.shape, array.dtype, Storage(order), values).array


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize(
    ("operation", "result"), [("conv", "y"), ("conv_transpose", "x"), ("conv_grad", "dx"), ("resnet_unit_grad", "dx")]
)
def test_an_added_image(operation, result, order):
    call = table_call(operation)
    holder, field = (
        (call.arguments["main"], "added_to_dx") if "unit" in operation else (call.arguments["options"], "added")
    )
    added = normals_like(call.expected[result], order)
    for wrong in added[1:], added.astype(np.float64), call.tensors[result].array[::-1]:
        setattr(holder, field, c.pointer(tensor(wrong)))
        assert call.run() != OK
        assert field in call.message
        assert call.wrote_nothing()
    setattr(holder, field, c.pointer(tensor(added)))
    call.expected[result] = call.expected[result] + added
    assert call.run() == OK
    assert call.matches_facade()


@every_operation
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_only_filters_and_the_vectors_that_go_with_them_may_be_misaligned(operation, dtype):
    for name, described in table_call(operation, dtype).tensors.items():
        if described.array.itemsize == 1:
            continue
        call, moved = table_call(operation, dtype), misaligned(described.array)
        call.tensors[name].data = moved.ctypes.data
        if name.removesuffix("_z") in ("w", "scale", "bias"):
            assert call.run() == OK, name
            assert call.matches_facade()
        else:
            assert call.run() == VALUE_ERROR, name
            assert "misaligned" in call.message


@pytest.mark.parametrize(("operation", "result"), [("conv", "y"), ("conv_transpose", "x"), ("normalize", "y")])
def test_prelu_as_an_activation(operation, result):
    call = table_call(operation)
    options, y = call.arguments["options"], call.tensors[result].array
    options.activation = c_table.ACT_NONE
    assert call.run() == OK
    alpha = np.linspace(-1, 1, y.shape[1], dtype=np.float32)
    expected, options.activation = convgrad.prelu(y, alpha), c_table.ACT_PRELU
    for wrong in None, c.pointer(tensor(alpha[1:])):
        options.alpha = wrong
        assert call.run() == VALUE_ERROR
        assert call.message.startswith("alpha")
    options.alpha = c.pointer(tensor(alpha))
    assert call.run() == OK
    assert np.array_equal(y, expected)


def test_conv_grad_refuses_an_activation_that_it_would_ignore():
    call = table_call("conv_grad")
    call.arguments["options"].activation = c_table.ACT_RELU
    assert call.run() == VALUE_ERROR
    assert "expected none" in call.message
    assert call.wrote_nothing()


def test_a_smooth_activation_needs_the_added_input_for_its_gradient():
    call = table_call("normalize_grad")
    call.arguments["options"].activation = c_table.ACT_SILU
    assert call.run() == VALUE_ERROR
    assert "z is NULL" in call.message
    assert call.wrote_nothing()


def test_shape_queries():
    conv = sized(c_table.ConvOptions, window=window(stride=2, padding=1), groups=2)
    columns = sized(c_table.ColumnsOptions, window=window(stride=2), axes=2, layout=1)
    image, filters = outline(2, 6, 5, 5), outline(6, 2, 3, 3)
    queries = [
        (API.conv_shape, (outline(2, 4, 9, 10), filters, conv), [2, 6, 5, 5]),
        (API.conv_transpose_shape, (image, filters, None, conv), [2, 4, 9, 9]),
        (API.conv_transpose_shape, (image, filters, ints(9, 10), conv), [2, 4, 9, 10]),
        (API.vol2col_shape, (outline(9, 10, 4), ints(3, 2), columns), [4, 3, 2, 4, 5]),
        (API.col2vol_shape, (outline(4, 3, 2, 4, 5), ints(9, 10), columns), [9, 10, 4]),
    ]
    for query, arguments, expected in queries:
        answer = c_table.Shape()
        assert query(None, *arguments, answer) == OK
        assert answer.shape[: answer.ndim] == expected
        assert query(None, *arguments, None) == VALUE_ERROR
        assert query(None, outline(3), *arguments[1:], answer) == VALUE_ERROR


def test_a_padding_mode():
    x, w, y, col = (
        np.float32([[[1, 2, 3]]]),
        np.ones((1, 1, 1), np.float32),
        np.zeros((1, 1, 7), np.float32),
        np.zeros((1, 1, 1, 7), np.float32),
    )
    wide = window(padding=2)
    conv = sized(c_table.ConvOptions, window=wide, groups=1, padding_mode=1)
    columns = sized(c_table.ColumnsOptions, window=wide, axes=1, padding_mode=4)
    assert API.conv(None, tensor(x), tensor(w), None, tensor(y), conv) == OK
    assert API.vol2col(None, tensor(x), ints(1), tensor(col), columns) == OK
    assert (y.ravel().tolist(), col.ravel().tolist()) == ([3, 2, 1, 2, 3, 2, 1], [2, 3, 1, 2, 3, 1, 2])
    conv.padding_mode = 5
    assert API.conv(None, tensor(x), tensor(w), None, tensor(y), conv) == VALUE_ERROR


def test_the_table_tells_the_default_count_of_threads():
    assert API.get_num_threads() == convgrad.get_num_threads()
    with convgrad.threads(5):
        assert API.get_num_threads() == 5
