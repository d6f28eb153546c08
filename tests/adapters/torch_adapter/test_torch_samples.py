"""`enable` against stock PyTorch, on its own operator samples and on random layers: values, strides and errors."""

import random

import pytest
import torch
from hypothesis import settings
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import convgrad.torch as ct
from support.tensors import as_channels_last, moving_strides, taken

settings.load_profile("seeded")  # importing PyTorch's samples loads a profile of ten examples

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore:Using padding='same'")]

NAMES = [
    *(f"nn.functional.conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
    *(f"nn.functional.{name}" for name in ("batch_norm", "group_norm", "instance_norm", "unfold")),
    "native_batch_norm",
]
OPERATORS = {info.name: info for info in op_db if info.name in NAMES and not info.variant_test_name}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 5e-2, torch.complex64: 2e-4}


def outcome(function, arguments, options):
    """The results, the gradients and the arguments afterwards; or the error."""
    arguments, options = tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), (arguments, options)
    )
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    try:
        y, *_ = results = tree_leaves(function(*arguments, **options))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        return type(error), str(error)
    if inputs := [tensor for tensor in tensors if tensor.requires_grad]:
        dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
        results += torch.autograd.grad(y, inputs, dy, allow_unused=True, materialize_grads=True)
    return results + tensors


def assert_same_outcome(function, arguments, options, tolerance):
    expected = outcome(function, arguments, options)
    with ct.enable():
        found = outcome(function, arguments, options)
    if isinstance(expected, tuple):
        assert found == expected
        return
    for ours, theirs in zip(found, expected, strict=True):
        size = max(float(theirs.detach().nan_to_num().abs().max()), 1) if theirs.numel() else 1
        assert_close(ours, theirs, rtol=0, atol=tolerance * size, equal_nan=True)
        assert moving_strides(ours) == moving_strides(theirs)


def in_channels_last(tensor):
    return as_channels_last(tensor.detach()).requires_grad_(tensor.requires_grad) if tensor.ndim > 2 else tensor


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, dtype):
    info = OPERATORS[name]
    if dtype not in info.supported_dtypes("cpu"):
        pytest.skip("PyTorch has not this operator for this type")
    with ct.report() as report:
        for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
            for x in sample.input, in_channels_last(sample.input):
                assert_same_outcome(info.op, (x, *sample.args), sample.kwargs, TOLERANCES[dtype])
    assert report.entries
    assert taken(report) or dtype in (torch.bfloat16, torch.complex64)


@pytest.mark.parametrize("name", [name for name in NAMES if OPERATORS[name].error_inputs_func])
def test_error_cases(name):
    for case in OPERATORS[name].error_inputs("cpu"):
        sample = case.sample_input
        with ct.enable(), pytest.raises(case.error_type, match=case.error_regex):
            OPERATORS[name].op(sample.input, *sample.args, **sample.kwargs)


def arranged(rng, shape, dtype):
    """A leaf with strides of one of the kinds that programs have."""
    tensor, kind = torch.randn(shape).to(dtype), rng.choice(["first", "last", "last", "permuted"])
    if kind == "permuted":
        order = rng.sample(range(len(shape)), len(shape))
        tensor = tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(shape))])
    return (as_channels_last(tensor) if kind == "last" else tensor).requires_grad_()


def random_convolution(rng):
    """Some are wrong."""
    pick = rng.choice
    axes, groups, transposed = pick([1, 2, 3]), pick([1, 1, 2]), pick([False, True])
    dtype = pick([torch.float32, torch.float64])
    ins, outs, kernel = pick([1, 2, 8]), pick([1, 2, 8]), rng.choices([2, 3, 4], k=axes)
    x = arranged(rng, (pick([2, 2, 1, 17, 0]), groups * ins, *rng.choices([8, 8, 7, 7, 1], k=axes)), dtype)
    w = arranged(rng, (groups * ins, outs, *kernel) if transposed else (groups * outs, ins, *kernel), dtype)
    bias = pick([None, None, *[torch.randn(groups * outs, dtype=dtype, requires_grad=True)] * 3, torch.ones(2)])
    stride, padding, dilation = [pick([1, 2])] * axes, [pick([0, 1, 1, 3])], [pick([1, 1, 2])] * axes
    extra = [pick([0, 0, 1]) if transposed else 0] * axes
    return torch.convolution, (x, w, bias, stride, padding, dilation, transposed, extra, groups)


def random_norm(rng):
    pick = rng.choice
    dtype, size = pick([torch.float64, torch.float32, torch.bfloat16]), rng.choices([5, 6, 1], k=rng.randrange(4))
    channels, wide = pick([6, 6, 1]), torch.promote_types(dtype, torch.float32)
    x = arranged(rng, (pick([7, 9]), channels, *size), dtype)
    scale, bias = (pick([(1 + torch.rand(channels, dtype=wide)).requires_grad_(), None]) for _ in range(2))
    if max(size, default=1) > 1 and pick([False, True]):
        # PyTorch's own backward pass fails on a bias without a scale.
        return torch.nn.functional.group_norm, (x, pick([1, 3, 6]), scale, None if scale is None else bias)
    running = pick([[torch.randn(channels, dtype=wide), 1 + torch.rand(channels, dtype=wide)], [None, None]])
    return torch.nn.functional.batch_norm, (x, *running, scale, bias, pick([False, True]), pick([0.1, 1.0, 1.5]))


@pytest.mark.parametrize(("draw", "operators"), [(random_convolution, 2), (random_norm, 4)])
def test_random_calls(draw, operators):
    with ct.report() as report:
        for seed in range(4 * settings.default.max_examples):
            function, arguments = draw(random.Random(seed))
            assert_same_outcome(function, arguments, {}, TOLERANCES[arguments[0].dtype])
    assert len(taken(report)) == operators


@pytest.mark.parametrize(
    "options",
    [
        ((6, 7), 2),
        ((6, 7), 3),
        ((6, 7), (2, 2), 1, 0, 0),
        ((6, 7), 2, 1, -1),
        ((0, 7), 2),
        ((5, 6), 2, 2, 1),
        ((6, 7), 9),
    ],
)
@pytest.mark.parametrize("shape", [(2, 12, 30), (12, 30), (2, 13, 30), (0, 12, 30), (1, 2, 12, 30)])
def test_fold(shape, options):
    columns = torch.randn(shape[::-1], dtype=torch.float64).permute(*range(len(shape))[::-1]).requires_grad_()
    assert_same_outcome(torch.nn.functional.fold, (columns, *options), {}, 1e-12)
