"""algorithm="fast" behind each of PyTorch's front ends, and PyTorch's own switch for it."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import convgrad.torch as ct
from convgrad._cpu.conv import chooser
from support.machine import INTEGER_VARIANTS, STAND_IN, using_instruction_set


@pytest.fixture(autouse=True)
def stand_in():
    """Whether a real processor's integers pay depends on its make."""
    torch.compiler.reset()
    with using_instruction_set(STAND_IN):
        yield


@pytest.fixture
def settings():
    yield torch.backends.mkldnn.conv
    torch.backends.mkldnn.conv.fp32_precision = "none"


def wide_block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(192, 256, 1, bias=False), nn.BatchNorm2d(256), nn.GELU())


def takes_integers(run):
    """In a step of `run`, which stands for a `wide_block`. Its results are held to the bound."""
    x, dy = torch.randn(4, 192, 14, 14, requires_grad=True), torch.randn(4, 256, 14, 14)
    chooser.last_run()
    y = run(x)
    ran = [*chooser.last_run().values()]
    found = y, *torch.autograd.grad(y, (x, next(run.parameters())), dy)
    ran += chooser.last_run().values()
    exact = wide_block().double()
    y = exact(x.double())
    for ours, theirs in zip(found, (y, *torch.autograd.grad(y, (x, exact[0].weight), dy.double())), strict=True):
        assert (ours - theirs).norm() <= 3e-4 * theirs.norm()
    assert len(ran) == 3
    (answer,) = {variant in INTEGER_VARIANTS for variant in ran}
    return answer


def compiled(**options):
    return torch.compile(wide_block(), backend="convgrad", options=options)


def test_each_front_end_takes_the_name():
    with ct.enable("fast"):
        assert takes_integers(wide_block())
    assert takes_integers(compiled(algorithm="fast"))
    assert takes_integers(ct.accelerate(wide_block(), algorithm="fast"))
    assert takes_integers(ct.ResnetUnit.from_modules(*wide_block()[:2], act="gelu", algorithm="fast"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_and_pickles_keep_it(duplicate):
    assert takes_integers(duplicate(ct.accelerate(wide_block(), algorithm="fast")))
    assert takes_integers(duplicate(ct.ResnetUnit.from_modules(*wide_block()[:2], act="gelu", algorithm="fast")))


@pytest.mark.parametrize(
    ("of_unit", "of_layer", "expected"), [("auto", "fast", True), ("direct", "fast", False), ("fast", "direct", False)]
)
def test_a_unit_of_accelerated_layers(of_unit, of_layer, expected):
    unit = ct.ResnetUnit.from_modules(*wide_block()[:2], act="gelu", algorithm=of_unit)
    assert takes_integers(ct.accelerate(unit, algorithm=of_layer)) == expected


@pytest.mark.parametrize("front_end", ["enable", "backend"])
def test_pytorchs_switch_is_followed_from_call_to_call(front_end, settings):
    model = compiled() if front_end == "backend" else wide_block()
    with ct.enable() if front_end == "enable" else nullcontext():
        for precision, expected in ("none", False), ("tf32", True), ("ieee", False), ("bf16", True):
            settings.fp32_precision = precision
            assert takes_integers(model) == expected, precision


def test_the_switch_leaves_direct_and_accelerated_layers_alone(settings):
    settings.fp32_precision = "tf32"
    with ct.enable("direct"):
        assert not takes_integers(wide_block())
    assert not takes_integers(compiled(algorithm="direct"))
    assert not takes_integers(ct.accelerate(wide_block()))
