"""`report(compare=True)` measures a sample of the calls on both sides, and changes nothing."""

import copy
import math

import pytest
import torch
from torch import nn

import convgrad.torch as ct
from convgrad._adapter.records import Comparison
from convgrad.torch._enable import comparison
from convgrad.torch._enable.comparison import compare_if_wanted


def compared(ours, theirs, *arguments):
    with ct.report(compare=True) as report:
        compare_if_wanted("operator", ours, theirs, arguments)
    return report.comparisons


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_operator_is_compared_and_nothing_changes(dtype):
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.GroupNorm(4, 32), nn.ConvTranspose2d(32, 2, 2), nn.Unfold(2)
    model = nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)
    for name in "running_mean", "running_var":  # which lie apart in one buffer
        setattr(model[1], name, torch.ones(64, dtype=dtype)[::2])
    twin, x = copy.deepcopy(model), torch.randn(8, 3, 100, 100, dtype=dtype)
    with ct.enable():
        twin(x).square().mean().backward()
        with ct.report() as plain, ct.report(compare=True) as report:
            model(x).square().mean().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (model, twin)), rtol=0, atol=0)

    assert not plain.comparisons
    assert {(entry.reason, entry.calls) for entry in report.entries} == {(None, 1)}
    assert {each[:2] for each in report.comparisons} == {entry[:2] for entry in report.entries}
    assert len({each.operator for each in report.comparisons}) == 8
    for each in report.comparisons:
        assert min(each.seconds, each.framework_seconds) > 0
        assert each.overhead_seconds > each.seconds + each.framework_seconds
        assert each.difference < 10_000 * torch.finfo(dtype).eps
    assert "Largest relative difference" in str(report)


def test_calls_are_sampled_ever_more_rarely_and_afresh_in_each_report(monkeypatch):
    measured = []

    def measure(_ours, _theirs, arguments):
        measured.append(int(arguments[0]))
        return 1.0, 3.0, 1 / measured[-1]

    monkeypatch.setattr(comparison, "_measure", measure)
    for _ in range(2):
        with ct.report(compare=True) as report:
            for number in range(1, 121):
                compare_if_wanted("operator", None, None, [torch.tensor([number])])
        (total,) = report.comparisons
        assert total._replace(overhead_seconds=0) == Comparison("operator", ((1,),), 120, 120.0, 360.0, 1.0, 0)
    assert measured == [1, 10, 100] * 2


def test_a_call_that_is_left_to_pytorch_is_compared_too_and_listed_once():
    with ct.enable(), ct.report(compare=True) as report:
        torch.conv2d(torch.ones(1, 1, 4, 4), torch.ones(1, 1, 3, 3))
    assert [(entry.reason, entry.calls) for entry in report.entries] == [("it is too small to gain", 1)]
    assert [(each.calls, each.difference) for each in report.comparisons] == [(1, 0)]


def test_the_difference_of_known_results():
    def difference(ours, theirs):
        return compared(lambda: ours, lambda: theirs)[0].difference

    image, noise = torch.ones(1, 4, 4), torch.tensor([1e-6])
    holed = image.index_fill(1, torch.tensor([0]), math.nan)
    assert difference(1.5 * image, image) == 0.5
    assert difference((1e6 * image, 1.5 * image, None), (1e6 * image, image, image)) == 0.5
    assert difference((image, noise), (image, -noise)) == pytest.approx(2e-6 / 4)
    assert difference(1.5 * holed, holed) == pytest.approx(0.5)
    assert difference(0 * image, 0 * image) == 0
    assert difference(holed, image) == difference(image, 0 * image) == math.inf


def test_a_failure_of_pytorchs_kernel_is_not_the_programs():
    def out_of_memory():
        raise RuntimeError("not enough memory")

    assert compared(lambda: torch.ones(1), out_of_memory) == []
