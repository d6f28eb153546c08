"""Window and channel_axis say what the operations do."""

import numpy as np
import pytest
from hypothesis import given

import convgrad
from convgrad import Window
from support import reference, strategies


@given(strategies.windows())
def test_a_window_predicts_the_shapes_and_the_padding(drawn):
    size, kernel, geometry = drawn
    window, w = Window(kernel, **geometry), np.ones((1, 1, *kernel))
    y = convgrad.conv(np.ones((0, 1, *size)), w, **geometry)
    assert window.output_size(size) == y.shape[2:]
    assert window.padding(size) == reference.Window(size, kernel, **geometry).padding
    assert window.input_size(y.shape[2:], size) == size
    try:
        default = convgrad.conv_transpose(y, w, **geometry).shape[2:]
    except ValueError:
        with pytest.raises(ValueError, match="size"):
            window.input_size(y.shape[2:])
    else:
        assert window.input_size(y.shape[2:]) == default


def test_options_come_out_with_one_int_per_axis():
    window = Window(np.array([3, 2]), stride=np.int8(2), padding=[0, 1, 2, 3], dilation=[1, 4])
    assert (window.kernel, window.stride, window.dilation, window.span) == ((3, 2), (2, 2), (1, 4), (3, 5))
    assert window.padding((9, 9)) == ((0, 1), (2, 3))
    assert window.input_size((4, 5), 9) == (9, 9)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Window(3), TypeError, "kernel is 3"),
        (lambda: Window((3, 0)), ValueError, "kernel is"),
        (lambda: Window((1,) * 4), ValueError, "kernel is"),
        (lambda: Window((3,), stride=0), ValueError, "stride is 0"),
        (lambda: Window((3,), dilation=2**31), ValueError, "dilation is"),
        (lambda: Window((3,), padding=(0, -1)), ValueError, "padding is"),
        (lambda: Window((3,)).output_size((2,)), ValueError, "larger than the padded input"),
        (lambda: Window((3,)).output_size((5, 5)), ValueError, "size is"),
        (lambda: Window((3,), padding=9).output_size((-1,)), ValueError, "size is"),
        (lambda: Window((3,)).input_size((2,), 5), ValueError, "size is"),
        (lambda: convgrad.channel_axis("CHW"), ValueError, "layout"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_channel_axis():
    assert list(map(convgrad.channel_axis, ["channels_first", "nc", "NCDHW", "channels_last", "nlc"])) == [
        1,
        1,
        1,
        -1,
        -1,
    ]
