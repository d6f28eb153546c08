"""convgrad.phi: Paddle's conventions for the fused unit."""

import numpy as np
import pytest

from convgrad import phi
from support.accuracy import BOUNDS, FUSED_UNIT_FACTOR, assert_equal
from support.arrays import FIRST, FLOAT32, LAST, from_layout, to_layout
from support.layers import Layer
from support.unit_trial import RESIDUALS, UnitTrial

BOUND = FUSED_UNIT_FACTOR * BOUNDS["auto"][FLOAT32]
# With 3 channels and a 3x3 kernel, the shape of the filter is no guide to the order of its axes.
LAYER = Layer((2, 3, 7, 8), (4, 3, 3, 3))
PADDLE_NAMES = {"x": "x", "z": "z", "w": "filter_x", "w_z": "filter_z"}
STATISTICS = {
    "saved_mean": "mean",
    "saved_invstd": "invstd",
    "running_mean": "running_mean",
    "running_var": "running_var",
}


def paddle_form(array, data_format):
    layout = LAST if data_format == "NHWC" else FIRST
    return to_layout(array if array.ndim == 4 else array.reshape(1, -1, 1, 1), layout).copy()


def paddle_arguments(trial, data_format="NHWC"):
    return {
        PADDLE_NAMES.get(name, name if name.endswith("_z") else name + "_x"): paddle_form(array, data_format)
        for name, array in (trial.inputs | trial.running).items()
    }


def assert_matches(trial, result, arguments, data_format="NHWC"):
    layout = LAST if data_format == "NHWC" else FIRST
    y = from_layout(result.out, layout)
    trial.expected["y"].assert_within(BOUND, y, "out")
    for image in trial.layers:
        suffix = "_z" if image == "z" else ""
        trial.expected["conv" + suffix].assert_within(BOUND, from_layout(getattr(result, f"conv_{image}"), layout))
        for field, name in STATISTICS.items():
            statistic = getattr(result, f"{field}_{image}")
            assert statistic.shape == arguments["scale_x"].shape
            trial.expected[name + suffix].assert_within(BOUND, statistic.ravel(), field)
        assert getattr(result, f"running_mean_{image}") is arguments[f"mean_{image}"]
        assert getattr(result, f"running_var_{image}") is arguments[f"var_{image}"]
    if "z" not in trial.layers:
        assert result[-5:] == (None,) * 5

    names = [name for name in ("x", "w", "scale", "bias", "z", "w_z", "scale_z", "bias_z") if name in trial.inputs]
    expected = trial.expected_gradients(y > 0 if trial.act else True)
    for name, gradient in zip(names, phi.resnet_unit_grad(result, to_layout(trial.dy, layout)), strict=True):
        assert gradient.shape == paddle_form(trial.inputs[name], data_format).shape
        gradient = from_layout(gradient, layout).reshape(trial.inputs[name].shape)
        expected["d" + name].assert_within(BOUND, gradient, name)


@pytest.mark.parametrize("flag", [None, "is_test", "use_global_stats", "use_addto"])
@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_results_and_gradients(data_format, residual, flag):
    trial = UnitTrial(LAYER, FLOAT32, "frozen" if flag in ("is_test", "use_global_stats") else "train", residual, {})
    arguments = paddle_arguments(trial, data_format)
    options = {"fuse_add": residual != "plain", "has_shortcut": residual == "shortcut"} | ({flag: True} if flag else {})
    result = phi.resnet_unit(**arguments, stride_z=2, data_format=data_format, **options)
    assert_matches(trial, result, arguments, data_format)


def test_the_shortcut_shares_all_geometry_but_the_stride():
    shared = {"padding": 2, "dilation": 2}
    layer, shortcut = Layer((2, 4, 9, 9), (6, 2, 3, 3), 3, **shared), Layer((2, 6, 5, 5), (6, 3, 3, 3), 2, **shared)
    trial = UnitTrial(layer, FLOAT32, "train", shortcut, {}, act=None, momentum=0.25, eps=0.1)
    arguments = paddle_arguments(trial)
    options = {"stride": 3, "stride_z": 2, "group": 2, "momentum": 0.25, "epsilon": 0.1, "act_type": ""}
    result = phi.resnet_unit(**arguments, **shared, **options, has_shortcut=True)
    assert result.bit_mask is None
    assert_matches(trial, result, arguments)


def test_z_is_ignored_without_fuse_add_or_has_shortcut():
    trial = UnitTrial(LAYER, FLOAT32, "train", "plain", {})
    arguments = paddle_arguments(trial)
    assert_matches(trial, phi.resnet_unit(**arguments, z=np.ones((5, 5))), arguments)


def test_a_1x1_filter_may_be_channels_first_under_nhwc():
    trial = UnitTrial(Layer((2, 5, 4, 4), (3, 5, 1, 1)), FLOAT32, "train", "plain", {})
    result = phi.resnet_unit(**paddle_arguments(trial) | {"filter_x": trial.inputs["w"]})
    y = from_layout(result.out, LAST)
    trial.expected["y"].assert_within(BOUND, y)
    (dw,) = phi.resnet_unit_grad(result, to_layout(trial.dy, LAST), wrt=("w",))
    trial.expected_gradients(y > 0)["dw"].assert_within(BOUND, dw)


def test_running_statistics_with_gaps_are_updated_where_they_lie():
    trial = UnitTrial(LAYER, FLOAT32, "train", "plain", {})
    mean = np.zeros((2, 3), np.float32)
    mean[:, :2] = trial.running["mean"].reshape(2, 2)
    phi.resnet_unit(**paddle_arguments(trial) | {"mean_x": mean[:, :2]})
    trial.expected["running_mean"].assert_within(BOUND, mean[:, :2].ravel())
    assert_equal(mean[:, 2], [0, 0])


def test_fields_of_the_result():
    result = phi.resnet_unit(**paddle_arguments(UnitTrial(LAYER, FLOAT32, "train", "plain", {})))
    per_input = [f"{field}_{image}" for image in "xz" for field in ("conv", *STATISTICS)]
    assert result._fields == ("out", "bit_mask", *per_input)
    assert result.bit_mask.nbytes * 8 >= result.out.size


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"act_type": "gelu"}, "act_type"),
        ({"data_format": "CHWN"}, "data_format"),
        ({"fuse_add": True}, "z"),
        ({"has_shortcut": True}, "z"),
        ({"filter_x": np.ones((4, 3, 3, 2), np.float32)}, "filter_x|w"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_bad_arguments_leave_the_running_statistics_alone(change, named):
    trial = UnitTrial(LAYER, FLOAT32, "train", "plain", {})
    arguments = paddle_arguments(trial)
    with pytest.raises((ValueError, TypeError), match=named):
        phi.resnet_unit(**arguments | change)
    assert_equal(arguments["var_x"].ravel(), trial.running["var"])
