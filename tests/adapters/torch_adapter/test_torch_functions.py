"""convgrad.torch's functions: values, derivatives of two orders, and what they ask of the kernels."""

from functools import partial
from textwrap import dedent

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck
from torch.testing import assert_close

import convgrad
import convgrad.torch as ct
from support import reference, strategies
from support.processes import python_output
from support.tensors import LAZY_FORMS, as_channels_last, leaves, output_and_gradients, spelled_out

# name: (function, the shapes of its tensors)
CASES = {
    "conv 1-D": (partial(ct.conv, stride=2, padding=(1, 2)), [(2, 3, 7), (2, 3, 3), (2,)]),
    "conv 2-D": (partial(ct.conv, padding="same", dilation=(1, 2), groups=2), [(1, 4, 3, 4), (2, 2, 2, 3), (2,)]),
    "conv 3-D last": (partial(ct.conv, stride=(1, 2, 1), layout="NDHWC"), [(1, 3, 4, 2, 2), (2, 2, 2, 2, 1)]),
    "depthwise": (partial(ct.conv, padding=1, groups=2), [(1, 2, 3, 3), (4, 1, 3, 3)]),
    "transposed": (
        lambda y, w, bias: ct.conv_transpose(y, w, (6, 5), bias=bias, stride=2, padding=1, groups=2),
        [(2, 2, 3, 3), (2, 2, 3, 3), (4,)],
    ),
    "transposed same": (partial(ct.conv_transpose, stride=2, padding="same", layout="NLC"), [(1, 3, 2), (2, 3, 3)]),
    "vol2col": (partial(ct.vol2col, kernel=2, stride=(1, 2, 1), padding=(0, 1, 0)), [(2, 3, 3, 2)]),
    "im2col last": (partial(ct.vol2col, kernel=(2, 3), padding="same", layout="NHWC"), [(2, 3, 3, 2)]),
    "col2vol": (partial(ct.col2vol, size=3), [(2, 2, 2, 2, 2, 2, 2)]),
    "col2im last": (partial(ct.col2vol, size=(4, 5), stride=2, layout="NHWC"), [(2, 2, 2, 3, 2, 2)]),
    "reflected": (partial(ct.conv, padding=(3, 1), padding_mode="reflect"), [(1, 2, 3, 4), (2, 2, 2, 3), (2,)]),
    "transposed wrap": (partial(ct.conv_transpose, padding=1, padding_mode="circular"), [(1, 2, 4), (2, 3, 3)]),
    "vol2col edge": (partial(ct.vol2col, kernel=(3,), padding=2, padding_mode="edge"), [(2, 3)]),
    "prelu all": (ct.prelu, [(3, 4), (1,)]),
    "prelu channel": (ct.prelu, [(2, 3, 4), (3,)]),
    "prelu channel last": (partial(ct.prelu, mode="channel", layout="NLC"), [(2, 4, 3), (1, 3, 1)]),
    "prelu element": (partial(ct.prelu, mode="element"), [(2, 3, 2), (1, 3, 2)]),
    "leaky relu": (partial(ct.prelu, alpha=0.1), [(2, 3)]),
}
every_case = pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=list(CASES))


@every_case
def test_first_and_second_derivatives(function, shapes):
    assert gradcheck(function, leaves(*shapes), check_batched_grad=True)
    assert gradgradcheck(function, leaves(*shapes))


@every_case
def test_derivatives_with_some_inputs_frozen(function, shapes):
    for free in range(len(shapes)):
        inputs = [tensor.requires_grad_(index == free) for index, tensor in enumerate(leaves(*shapes))]
        assert gradcheck(function, inputs, fast_mode=True)
        assert gradgradcheck(function, inputs, fast_mode=True)


@given(strategies.layers(), strategies.layouts)
def test_convolutions_match_the_reference(layer, layout):
    x, w, bias, dy = leaves(layer.x, layer.w, layer.w[:1], layer.y)
    axis = convgrad.channel_axis(layout)
    y = ct.conv(x.movedim(1, axis), w, bias, layout=layout, **layer.options).movedim(axis, 1)
    back = ct.conv_transpose(dy.movedim(1, axis), w, layer.x[2:], layout=layout, **layer.options).movedim(axis, 1)
    results = y, back, *grad(y, (x, w, bias), dy)
    x, w, bias, dy = (tensor.detach().numpy() for tensor in (x, w, bias, dy))
    dx, dw = reference.conv_dx(x.shape, w, dy, **layer.options), reference.conv_dw(x, w.shape, dy, **layer.options)
    expected = reference.conv(x, w, bias, **layer.options), dx, dx, dw, reference.sum_per_channel(dy)
    assert_close(results, [torch.from_numpy(array) for array in expected], rtol=1e-10, atol=1e-10)


@given(strategies.windows(), strategies.layouts)
def test_columns_match_the_reference(window, layout):
    size, kernel, geometry = window
    vol, axis = torch.randint(-9, 9, (2, 3, *size)), convgrad.channel_axis(layout)
    col = ct.vol2col(vol.movedim(1, axis), kernel, layout=layout, **geometry)
    assert_close(col, torch.from_numpy(reference.vol2col(vol.numpy(), kernel, **geometry)))
    back = ct.col2vol(col, size, layout=layout, **geometry).movedim(axis, 1)
    assert_close(back, torch.from_numpy(reference.col2vol(col.numpy(), size, **geometry)))


def test_columns_are_unfold_and_fold():
    (x,), options = leaves((2, 3, 6, 7)), {"stride": 2, "padding": 1, "dilation": (1, 2)}
    col = ct.vol2col(x, (2, 3), **options)
    flat = torch.nn.functional.unfold(x, (2, 3), **options)
    assert_close(col.flatten(4).flatten(1, 3), flat)
    assert_close(ct.col2vol(col, (6, 7), **options), torch.nn.functional.fold(flat, (6, 7), (2, 3), **options))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_narrower_types_keep_their_bounds(dtype, bound):
    inputs = [*leaves((2, 24, 12, 12), (64, 24, 3, 3), dtype=dtype), *leaves((64,), dtype=torch.float32)]
    results = output_and_gradients(ct.conv, inputs)
    assert [result.dtype for result in results] == [dtype, dtype, dtype, torch.float32]
    exact = output_and_gradients(torch.nn.functional.conv2d, [tensor.double() for tensor in inputs])
    for result, expected in zip(results, exact, strict=True):
        assert (result - expected).norm() <= bound * expected.norm()


def test_types_are_promoted_and_autocast_is_obeyed():
    x, w = torch.ones(1, 1, 4, dtype=torch.uint8), torch.ones(1, 1, 2)
    assert ct.conv(x, w).dtype == torch.float32
    assert ct.conv(x, w.int()).dtype == ct.conv(w, w.double()).dtype == ct.prelu(x, 0.5).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        assert ct.conv(w, w).dtype == ct.conv_transpose(w, w).dtype == ct.prelu(w, 0.5).dtype == torch.bfloat16
        assert ct.conv(w.double(), w.double()).dtype == torch.float64
        assert ct.vol2col(w, (1,)).dtype == torch.float32


def address(array):
    if array is None:
        return None
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_is_copied(calls, dtype):
    big, w = leaves((2, 4, 12, 6), (5, 4, 3, 3), dtype=dtype)
    x = as_channels_last(big)[:, :, 1::2]
    y = ct.conv(x, w)
    dy = torch.ones((), dtype=dtype).expand_as(y)
    dx, dw = grad(y, (x, w), dy)
    forward, backward = calls
    assert list(map(address, (*forward.operands[:2], forward.options["out"]))) == list(map(address, (x, w, y)))
    assert list(map(address, (*backward.operands[:3], *backward.options["out"]))) == list(
        map(address, (x, w, dy, dx, dw))
    )
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert dx.is_contiguous(memory_format=torch.channels_last)


def test_tensors_can_still_be_resized():
    x = torch.ones(1, 1, 4)
    y = ct.conv(x, x)
    assert x.resize_(1000).numel() == y.resize_(1000).numel() == 1000


@pytest.mark.parametrize("function", [ct.conv, ct.conv_transpose])
def test_the_way_of_cuda_tensors_gives_the_same_bits(monkeypatch, function):
    x, w, bias = leaves((2, 4, 7, 6), (4, 4, 3, 3), (4,))

    def run():
        return output_and_gradients(lambda x, w, bias: function(x, w, bias=bias, stride=2), (x, w, bias))

    through_the_table = run()
    monkeypatch.setattr(ct._ops.conv, "_suits_bridge", lambda *_: False)
    monkeypatch.setattr(ct._ops.operator, "_plans", {})
    monkeypatch.delattr(ct._bridge, "Kernel")
    torch.testing.assert_close(run(), through_the_table, rtol=0, atol=0)


READS_TENSORS = """
    import convgrad.torch as ct
    torch.manual_seed(0)
    x, w = torch.randn(4, 9, 12, 8).movedim(-1, 1)[1:, :, ::2], torch.randn(16, 8, 3, 3)
    with ct.enable(), ct.report() as report:
        for dtype in torch.float32, torch.bfloat16, torch.float16, torch.float64:
            print(ct.conv(x.to(dtype), w.to(dtype)).tolist())
        print(torch.conv2d(x, w).tolist(), [entry.reason for entry in report.entries])
"""


def test_a_pytorch_without_the_exchange_table_gives_the_same_bits():
    name = "__dlpack_c_exchange_api__"
    if not hasattr(torch.Tensor, name):
        pytest.skip("this PyTorch has no exchange table to remove")
    remove = f"import torch; del torch.Tensor.{name}"
    outputs = [python_output(f"{start}\n{dedent(READS_TENSORS)}") for start in ("import torch", remove)]
    assert outputs[0] == outputs[1]
    assert outputs[0].endswith("[None, None]")


def test_only_the_gradients_that_are_asked_for_are_computed(calls):
    x, w, bias = leaves((1, 2, 5), (2, 2, 3), (2,))

    def computed(backward, function=ct.conv, inputs=(x, w, bias)):
        loss = function(*inputs).sum()
        calls.clear()
        backward(loss)
        return [call.options.get("wrt", call.name) for call in calls]

    assert computed(torch.Tensor.backward) == [("x", "w", "bias")]
    assert computed(torch.Tensor.backward, inputs=(x.detach(), w, bias.detach())) == [("w",)]
    assert computed(lambda loss: grad(loss, x)) == [("x",)]
    assert computed(lambda loss: loss.backward(inputs=[bias, w])) == [("w", "bias")]
    assert computed(lambda loss: grad(loss, bias), inputs=(x.detach(), w, bias)) == [("bias",)]
    assert computed(lambda loss: grad(loss, x), ct.conv_transpose, (x, w)) == ["conv"]
    assert computed(lambda loss: grad(loss, bias), ct.prelu, (x, bias)) == [("alpha",)]


def test_an_operand_that_changes_before_the_backward_pass_is_noticed():
    x, w = leaves((1, 1, 4), (1, 1, 2))
    hidden = x * 1
    y = ct.conv(hidden, w)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@every_case
@pytest.mark.parametrize("disguise", LAZY_FORMS.values(), ids=list(LAZY_FORMS))
def test_lazily_negated_and_zero_tensors(function, shapes, disguise):
    inputs = leaves(*shapes)
    for index in range(len(inputs)):
        lazy = [*inputs[:index], disguise(inputs[index]), *inputs[index + 1 :]]
        assert_close(output_and_gradients(function, lazy), output_and_gradients(function, map(spelled_out, lazy)))
    y = function(*inputs)
    dy = disguise(torch.randn_like(y))
    assert_close(grad(y, inputs, dy, retain_graph=True), grad(y, inputs, spelled_out(dy)))


def test_forward_mode_is_refused_and_never_dropped():
    x, w = leaves((1, 1, 4), (1, 1, 2))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        with pytest.raises(NotImplementedError):
            ct.conv(dual, w.detach())
        with pytest.raises(NotImplementedError):
            grad(ct.conv(x, w), w, dual[..., :3])
    with pytest.raises(NotImplementedError):
        torch.func.jvp(partial(ct.conv, w=w.detach()), (x.detach(),), (x.detach(),))
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: ct.conv(x, w).sum())(x)


def test_options_in_other_spellings():
    x, w = leaves((1, 2, 5, 6), (2, 2, 2, 2))
    spelled = ct.conv(x, w, stride=np.array([1, 2]), padding=[[1, 0], [0, 2]], groups=np.int8(1), layout="nchw")
    assert_close(spelled, ct.conv(x, w, stride=(1, 2), padding=(1, 0, 0, 2)))
    assert_close(ct.vol2col(x, np.int64(2), padding="SAME"), ct.vol2col(x, [2, 2, 2], padding=(0, 1) * 3))


IMAGE, FILTER = torch.ones(1, 2, 4, 4), torch.ones(3, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ct.conv(IMAGE.numpy(), FILTER), TypeError, "x is of type ndarray"),
        (lambda: ct.conv(IMAGE, FILTER, [0, 0, 0]), TypeError, "bias is of type list"),
        (lambda: ct.conv(IMAGE[0], FILTER), ValueError, "x has shape"),
        (lambda: ct.conv(IMAGE, FILTER[:, :1]), ValueError, "channels"),
        (lambda: ct.conv(IMAGE, FILTER, dilation=2), ValueError, "larger than the padded input"),
        (lambda: ct.conv(IMAGE, FILTER, stride=0), ValueError, "stride"),
        (lambda: ct.conv(IMAGE, FILTER, groups=1.0), TypeError, "groups"),
        (lambda: ct.conv(IMAGE, FILTER, layout="CHW"), ValueError, "layout"),
        (lambda: ct.conv(IMAGE, FILTER, algorithm="fft"), ValueError, "algorithm"),
        (lambda: ct.conv(IMAGE.cfloat(), FILTER), TypeError, "complex"),
        (lambda: ct.conv(IMAGE.to_sparse(), FILTER), TypeError, "x has layout"),
        (lambda: ct.conv(IMAGE, FILTER.to("meta")), TypeError, "one device"),
        (lambda: ct.conv_transpose(IMAGE, FILTER[:2], 9), ValueError, "size is"),
        (lambda: ct.conv_transpose(IMAGE, FILTER[:2], groups=-1), ValueError, "groups"),
        (lambda: ct.vol2col(IMAGE, 2, layout="NCHW"), ValueError, "sequence"),
        (lambda: ct.vol2col(IMAGE, (2,)), ValueError, "vol has shape"),
        (lambda: ct.col2vol(IMAGE, (5, 5)), ValueError, "col has shape"),
        (lambda: ct.prelu(IMAGE, torch.ones(5)), ValueError, "alpha"),
        (lambda: ct.prelu(IMAGE, "0.5"), TypeError, "alpha"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
