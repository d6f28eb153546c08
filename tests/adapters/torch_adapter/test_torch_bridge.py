"""The bridge finds each tensor's place by its name, and a plan's key tells apart all calls that differ."""

from collections import namedtuple

import numpy as np
import pytest
import torch

from convgrad._activations import ACTIVATIONS
from convgrad.torch._bridge import Kernel, signature_of
from convgrad.torch._ops.activations import TORCH_ACTIVATIONS
from convgrad.torch._ops.conv import ConvInputs, ConvOptions, ConvResult, TransposeInputs
from convgrad.torch._records import RecordReader

OPTIONS = ConvOptions(
    stride=[1], padding=[0, 0], dilation=[1], groups=1, algorithm="direct", x_channels_last=False, y_channels_last=False
)
X, W = torch.tensor([[[1.0, 2.0, 3.0]]]), torch.tensor([[[10.0, 1.0]]])


def test_the_order_of_the_fields_does_not_matter():
    Reversed = namedtuple("Reversed", "bias w x")
    result = ConvResult(torch.empty(1, 1, 2))
    Kernel("conv", Reversed, ConvResult, conv=OPTIONS)(Reversed(x=X, w=W, bias=torch.tensor([0.5])), result)
    assert result.y.tolist() == [[[12.5, 23.5]]]


@pytest.mark.parametrize(("fields", "words"), [("x weight", "no tensor 'weight'"), ("x w y", "each once")])
def test_an_unknown_or_repeated_name_is_an_error_when_the_call_is_planned(fields, words):
    with pytest.raises(AssertionError, match=words):
        Kernel("conv", namedtuple("Inputs", fields), ConvResult, conv=OPTIONS)


@pytest.mark.parametrize("inputs", [(X, W, None), TransposeInputs(y=X, w=W)], ids=["a tuple", "another record"])
def test_only_the_planned_records_are_taken(inputs):
    result = ConvResult(torch.zeros(1, 1, 2))
    with pytest.raises(AssertionError, match="the records are"):
        Kernel("conv", ConvInputs, ConvResult, conv=OPTIONS)(inputs, result)
    assert not result.y.any()


def test_a_record_is_read_from_values_by_their_names():
    assert RecordReader(ConvInputs, ["w", None, "x"])([1, 2, 3, 4]) == ConvInputs(x=3, w=1, bias=None)
    for names in ["x", "weight"], ["x", "x"]:
        with pytest.raises(AssertionError, match="expected fields of ConvInputs, each once"):
            RecordReader(ConvInputs, names)


def test_a_signature_has_all_but_the_values_of_tensors():
    square = torch.zeros(2, 2)
    tensors = [square, square.T, square.double(), square.int(), square.view(4), square[:1], square[None]]
    others = [None, 0, False, 0.0, -0.0, 1, "", "a", "a\0", "ab", "abcdefgh", "abcdefghi", [], [0], [[0]], [[], 0]]
    signatures = [signature_of(value) for value in tensors + others]
    assert None not in signatures
    assert len(set(signatures)) == len(signatures)
    assert signature_of(square, [1, 0.5]) == signature_of(square + 1, (np.int64(1), np.float64(0.5)))


@pytest.mark.parametrize("value", [object(), 2**64, torch.zeros(2).to_sparse(), torch.zeros([1] * 9), [0] * 1000])
def test_what_it_cannot_read_has_no_signature(value):
    assert signature_of(value) is None


def test_pytorch_has_each_activation():
    assert [None, *TORCH_ACTIVATIONS] == list(ACTIVATIONS)
