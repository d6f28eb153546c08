"""Small programs drawn at random, under the backend and in eager PyTorch. A failure prints the program."""

import copy
import random
import textwrap
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, given, note, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad.torch as ct
from support.tensors import as_channels_last, moving_strides, taken

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore:Using padding='same'")]

# In a step, `a` is most often the last result, so that chains form; `b` is any earlier one; `i` picks a shared layer.
CONVOLUTIONS = [
    "m.conv[{i}]({a})",
    "m.conv[{i}]({a})",
    "F.conv2d({a}, m.conv[{i}].weight, None, 1, m.cells, m.cells)",
    "F.conv2d({a}, m.conv[{i}].weight[..., 1:], m.conv[{i}].bias, padding='same')",
    "F.conv2d(F.pad({a}, (m.cells, 2 - m.cells, 1, 1)), m.conv[{i}].weight, m.conv[{i}].bias)",
    "F.conv2d(F.pad({a}, (1, 1, 1, 1), 'reflect'), m.conv[{i}].weight)",
    "F.conv_transpose2d({a}, m.conv[{i}].weight, m.conv[{i}].bias, 1, m.cells, 0, 1, m.cells)",
]
NORMS = [
    "m.bn[{i}]({a})",
    "m.bn[{i}]({a})",
    "F.batch_norm({a}, m.means[{i}:{i} + 4], m.variances[{i}:{i} + 4], m.gn.weight, m.gn.bias, m.training, 0.5)",
    "F.batch_norm({a}, m.means[:4], m.variances[:4], m.gn.weight, m.gn.bias, bool({i}), m.share)",
    "m.gn({a})",
    "F.group_norm({a}, m.cells, eps=m.share)",
    "F.instance_norm({a}, weight=m.gn.weight, bias=m.gn.bias)",
]
SCALES_AND_SHIFTS = [
    "{a} * m.gn.weight.view(1, 4, 1, 1) + m.gn.bias.view(1, 4, 1, 1)",
    "m.means[:4, None, None] + m.variances[:4, None, None].rsqrt() * {a}",
    "({a} - m.bn[{i}].running_mean.view(4, 1, 1)) / m.gn.weight.view(4, 1, 1)",
    "{a}.mul_(m.gn.weight[:, None, None]).sub_(m.gn.bias[:, None, None])",
    "torch.addcmul(m.gn.bias.view(4, 1, 1), {a}, m.bn[{i}].weight.view(4, 1, 1))",
    "{a} + m.gn.bias.view(4, 1, 1)",
]
SUMS = ["{a} + {b}", "{b} + {a}", "{a}.add_({b} * 1)", "{a}.add_({b})", "{b}.add_({a})"]
ACTIVATIONS = [
    "{a}.relu()",
    "{a}.relu_()",
    "F.leaky_relu({a}, m.share)",
    "F.silu({a})",
    "F.gelu(F.dropout({a}, 0.0))",
    "m.prelu[{i}]({a})",
    "m.prelu[{i}](F.dropout2d({a}, 0.5, False))",
]
# What hands on the memory order of its input.
BLIND = [
    "F.max_pool2d({a}, 3, 1, 1)",
    "F.interpolate(F.avg_pool2d({a}, 2), scale_factor=2.0)",
    "{a} * {b}.mean((2, 3), keepdim=True).sigmoid()",
    "{a} * {b}",
    "F.conv2d(torch.cat([{a}, {b}], 1), m.conv[{i}].weight.repeat(1, 2, 1, 1), padding=1)",
]
# At a NaN, PyTorch's own gradient of these depends on whether its vector loop or its scalar loop meets the entry.
CLAMPS = ["F.relu6({a}, inplace=True)", "F.hardtanh({a}, 0.0, m.top)", "F.hardswish({a})"]
# What stands between the steps of a chain.
INTERRUPTIONS = [
    "{b}[:]",
    "{b}.mT",
    "{b}.detach()",
    "{b}.mul_(1.5)",
    "({b}[:, :2].relu_(), {b})[1]",
    "{b}.relu_()",
    "m.conv[{i}]({b})",
    "m.bn[{i}]({b})",
    "F.batch_norm({b}, m.means[1:], m.variances[1:], None, None, m.training, 0.25)",
    "{b} * m.bn[{i}].running_var.view(4, 1, 1).clone()",
    "{b} + m.means.mul_(0.5)[:4, None, None]",
    "break_graph({b})",
]
OPTION_FORMS = [lambda number: number, lambda number: np.array(number)[()], torch.tensor]
TOLERANCES = {"rtol": 1e-7, "atol": 1e-7, "equal_nan": True}


class Layers(nn.Module):
    """`cells`, `share` and `top` are options, which arrive as Python's numbers, as NumPy's or as tensors."""

    def __init__(self):
        super().__init__()
        self.conv = nn.ModuleList([nn.Conv2d(4, 4, 3, padding=1, bias=bool(i)) for i in range(2)])
        self.bn, self.gn = nn.ModuleList([nn.BatchNorm2d(4) for _ in range(2)]), nn.GroupNorm(2, 4)
        self.prelu = nn.ModuleList([nn.PReLU(1), nn.PReLU(4)])
        self.means, self.variances = nn.Buffer(torch.empty(5)), nn.Buffer(torch.empty(5))
        with torch.no_grad():
            for tensor in (*self.parameters(), *self.buffers()):
                if tensor.ndim == 1:
                    tensor.uniform_(0.5, 1.5)
        self.double()


def break_graph(value):
    torch._dynamo.graph_break()
    return value


def draw_source(rng, activations):
    lines, names = ["v0 = x * 1"], ["v0"]

    def assign(step, a):
        names.append(f"v{len(names)}")
        lines.append(f"{names[-1]} = {step.format(a=a, b=rng.choice(names[:-1]), i=rng.randrange(2))}")
        return names[-1]

    last, interruptions = "v0", rng.choice([0, 0.25, 0.25])
    for _ in range(rng.randint(1, 4)):
        last = rng.choice([last, last, rng.choice(names)])
        if rng.random() < 0.2:
            body = "t"
            for steps in CONVOLUTIONS, NORMS, activations:
                body = rng.choice(steps).format(a=body, i=rng.randrange(2))
            last = assign(f"checkpoint(lambda t: {body}, {{a}}, use_reentrant=False)", last)
            continue
        if rng.random() < 0.2:
            body = "{a}"
            middle, end = rng.choice([NORMS, SCALES_AND_SHIFTS, activations]), rng.choice([CONVOLUTIONS, activations])
            for steps in CONVOLUTIONS, middle, end:
                body = rng.choice(steps).replace("{a}", f"({body})")
            last = assign(body + " + {a}", last)  # a residual block
            continue
        for steps in CONVOLUTIONS, rng.choice([NORMS, NORMS, SCALES_AND_SHIFTS]), SUMS, activations, BLIND:
            while rng.random() < interruptions:
                assign(rng.choice(INTERRUPTIONS), last)
            if rng.random() < (0.3 if steps is BLIND else 0.75):
                last = assign(rng.choice(steps), last)
    lines.append(f"return {last}, {rng.choice(names)}")
    return "def program(m, x):\n" + textwrap.indent("\n".join(lines), "    ")


class Results(NamedTuple):
    forward: list  # the outputs and the buffers
    strides: list
    gradients: tuple | RuntimeError


def results_of(program, model, x, as_option):
    """Of two calls with different options, and then of one without gradients."""
    results = []
    for options in (1, 0.25, 6.0), (2, 0.5, 1.0):
        model.cells, model.share, model.top = map(as_option, options)
        leaf = x.clone().requires_grad_()
        outputs = program(model, leaf)
        weights = torch.randn(2, *x.shape, generator=torch.Generator().manual_seed(1), dtype=x.dtype)
        forward = [tensor.detach().clone() for tensor in (*outputs, *model.buffers())]
        try:
            loss = sum((output * weight).sum() for output, weight in zip(outputs, weights, strict=True))
            gradients = torch.autograd.grad(loss, [leaf, *model.parameters()], materialize_grads=True)
        except RuntimeError as error:
            gradients = error
        results.append(Results(forward, [moving_strides(output) for output in outputs], gradients))
    with torch.no_grad():
        outputs = program(model, x.clone())
    return [*results, Results([*outputs, *model.buffers()], [moving_strides(output) for output in outputs], ())]


class WithOwnStatistics:
    """``torch.nn.functional``, whose frozen batch norm takes its gradient with the statistics as they are by then."""

    def __getattr__(self, name):
        return getattr(functional, name)

    @staticmethod
    def batch_norm(x, mean, var, scale, bias, training, momentum):
        statistics = (mean, var) if training else (mean.clone(), var.clone())
        return functional.batch_norm(x, *statistics, scale, bias, training, momentum)


def are_same(gradients, others):
    is_refused = isinstance(gradients, RuntimeError) or isinstance(others, RuntimeError)
    return not is_refused and all(torch.allclose(*pair, equal_nan=True) for pair in zip(gradients, others, strict=True))


def compare(seed):
    """Returns the operators that ran on convgrad, or None if PyTorch cannot run or trace the program."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    has_nan, as_option = rng.random() < 0.3, rng.choice(OPTION_FORMS)
    source = draw_source(rng, ACTIVATIONS if has_nan else ACTIVATIONS + CLAMPS)
    model, x = Layers().train(rng.random() < 0.5), torch.randn(2, 4, 6, 6, dtype=torch.float64)
    x = rng.choice([torch.clone, as_channels_last])(x)
    if has_nan:
        rng.choice([x, x, model.conv[1].bias, model.bn[0].bias, model.means]).detach().numpy().flat[2] = np.nan
    note(f"{source}\ntraining: {model.training}, NaN: {has_nan}, options: {type(as_option(1))}")

    def run(backend=None, functions=functional):
        exec(source, scope := {"F": functions, "checkpoint": checkpoint, "break_graph": break_graph})
        torch.compiler.reset()
        program = torch.compile(scope["program"], backend=backend) if backend else scope["program"]
        return results_of(program, copy.deepcopy(model), x, as_option)

    def fails(backend):
        try:
            run(backend)
        except Exception:
            return True
        return False

    try:
        with ct.report() as report:
            found = run("convgrad")
    except Exception:
        if fails(None) or fails("eager"):  # the compiler itself fails on some options within checkpoints
            return None
        raise
    for ours, theirs, sound in zip(found, run(), run(functions=WithOwnStatistics()), strict=True):
        assert_close(ours.forward, theirs.forward, **TOLERANCES)
        assert ours.strides == theirs.strides
        if not are_same(theirs.gradients, sound.gradients):
            break  # eager PyTorch refuses them or gets them wrong, and a checkpoint may have run again or not
        if isinstance(ours.gradients, RuntimeError):  # as when a buffer that a checkpoint reads has changed
            assert isinstance(run("eager")[0].gradients, RuntimeError), ours.gradients
            break
        assert_close(ours.gradients, theirs.gradients, **TOLERANCES)
        if x.is_contiguous() and ".mT" not in source:  # so no order that the backend chose may show
            assert all(gradient.is_contiguous() for gradient in ours.gradients[:1])
    return taken(report)


def test_drawn_programs_give_the_results_of_eager_pytorch():
    operators = set()

    @settings(max_examples=min(settings.default.max_examples, 400), suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**32))
    def draw(seed):
        found = compare(seed)
        assume(found is not None)
        operators.update(found)

    draw()
    for words in (
        "resnet_unit (",
        "resnet_unit_grad (",
        "normalize (",
        ", add",
        "conv_grad",
        "conv (",
        "scale_shift",
        "prelu",
    ):
        assert any(words in name for name in operators), words
