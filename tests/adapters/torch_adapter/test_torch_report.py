"""`report` lists every call, in both passes, with the reason why PyTorch kept it."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import convgrad.torch as ct
from support.torch_programs import rewritten_graph

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SMALL = "it is too small to gain"


class Tagged(torch.Tensor):
    pass


def calls_in_a_step(model, x):
    model(x).sum().backward()
    with ct.report() as report:
        model(x).sum().backward()
    counts = Counter()
    for entry in report.entries:
        counts[entry.operator, entry.reason] += entry.calls
    return counts


def test_the_report_gives_counts_times_and_reasons():
    x, w = torch.ones(2, 8, 9, 9), torch.ones(8, 8, 3, 3)
    with ct.enable(), ct.report() as report:
        for _ in range(3):
            functional.conv2d(x, w)
        functional.conv2d(x[:1, :1, :4, :4], w[:1, :1])
        with ct.report() as inner:
            functional.conv2d(x.long(), w.long())
        ct.prelu(x, 0.5)
    functional.conv2d(x, w)
    assert {(entry.operator, entry.shapes[0], entry.reason, entry.calls) for entry in report.entries} == {
        ("convolution", (2, 8, 9, 9), None, 3),
        ("convolution", (1, 1, 4, 4), "it is too small to gain", 1),
        ("convolution", (2, 8, 9, 9), "its type is torch.int64", 1),
        ("prelu", (2, 8, 9, 9), None, 1),
    }
    assert len(inner.entries) == 1
    assert all(entry.seconds > 0 for entry in report.entries)
    ours, theirs = str(report).split("Left to PyTorch: 2 calls")
    assert ours.startswith("On convgrad: 4 calls")
    assert "convolution  [2, 8, 9, 9] [8, 8, 3, 3]\n" in ours
    assert "[1, 1, 3, 3]: it is too small to gain" in theirs


@pytest.mark.parametrize(
    ("dynamic", "with_a_norm"),
    [
        (False, ["batch_norm", "batch_norm_grad"]),
        (
            True,
            [
                "resnet_unit (conv, batch_norm, relu)",
                "normalize (batch_norm, relu)",
                "normalize_grad (batch_norm, relu)",
            ],
        ),
    ],
)
def test_what_the_backend_leaves_is_listed_with_its_gradient(dynamic, with_a_norm):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU())
    found = calls_in_a_step(torch.compile(model, backend="convgrad", dynamic=dynamic), torch.randn(2, 1, 4, 4))
    assert found == {(name, SMALL): 1 for name in ("conv", "conv_grad", *with_a_norm)}


def test_a_call_that_enable_gets_from_the_backend_is_listed_once():
    with ct.enable():
        found = calls_in_a_step(torch.compile(nn.Conv2d(1, 2, 1), backend="convgrad"), torch.randn(2, 1, 4, 4))
    assert found == {("convolution", SMALL): 1, ("convolution_backward", SMALL): 1}


@pytest.mark.usefixtures("any_size")
def test_a_call_under_a_mode_names_the_mode():
    graph, inputs = rewritten_graph(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), torch.randn(4, 8, 9, 9))
    with ct.report() as report, FlopCounterMode(display=False):
        graph(*inputs)
    ((operator, _, reason, *_),) = report.entries
    assert (operator, "mode" in reason) == ("normalize (batch_norm, relu)", True)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("mode", "create_graph", "reason"),
    [(FlopCounterMode(display=False), False, None), (nullcontext(), True, "it is itself differentiated")],
)
def test_the_gradient_of_a_fused_norm(mode, create_graph, reason):
    model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
    loss = torch.compile(model, backend="convgrad")(torch.randn(4, 8, 9, 9)).sum()
    with ct.report() as report, mode:
        torch.autograd.grad(loss, model[0].weight, create_graph=create_graph)
    assert {entry.operator for entry in report.entries} == {"normalize_grad (batch_norm, relu)"}
    assert {entry.reason for entry in report.entries} == {None, reason}  # the mask is read by convgrad either way


@pytest.mark.parametrize(
    ("layer", "operator"),
    [(nn.Conv2d(8, 8, 3), "conv"), (nn.ConvTranspose2d(8, 8, 3), "conv_transpose"), (nn.PReLU(), "prelu")],
)
def test_what_an_accelerated_layer_hands_back(layer, operator):
    found = calls_in_a_step(ct.accelerate(layer), torch.randn(2, 8, 9, 9).as_subclass(Tagged))
    assert found == {(name, "an operand is of the subclass Tagged"): 1 for name in (operator, f"{operator}_grad")}


def test_a_unit_says_why_it_does_not_fuse():
    unit = ct.ResnetUnit(8, 8, 3)
    unit.bn.register_forward_hook(lambda *_: None)
    hooked = "a layer has a hook, or a patched method"
    expected = [("conv", None), ("conv_grad", None), ("batch_norm", hooked), ("batch_norm_grad", hooked)]
    assert calls_in_a_step(unit, torch.randn(2, 8, 9, 9)) == Counter(expected)
