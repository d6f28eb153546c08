"""The fused unit's saved state in the caller's own arrays."""

import numpy as np
import pytest

import convgrad
from support.accuracy import same_bits
from support.arrays import normals

NAMES = ("conv", "mean", "invstd", "conv_z", "mean_z", "invstd_z", "mask")


def arrays_of(saved):
    return {name: array for name in NAMES if (array := getattr(saved, name)) is not None}


@pytest.mark.parametrize("act", ["relu", None, "silu"])
@pytest.mark.parametrize("mode", ["train", "frozen"])
@pytest.mark.parametrize("residual", ["plain", "added", "shortcut"])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("last_in_memory", [False, True])
def test_a_rebuilt_saved_gives_the_same_gradients(rng, last_in_memory, layout, residual, mode, act):
    def image(channels):
        values = normals(rng, (2, 5, 7, channels) if last_in_memory else (2, channels, 5, 7))
        return np.moveaxis(values, -1 if last_in_memory else 1, convgrad.channel_axis(layout))

    x, w, z, dy = image(3), normals(rng, (4, 3, 3, 3)), image(4), image(4)
    bn, bn_z = (convgrad.BatchNorm(*rng.uniform(0.5, 1, (4, 4)).astype(np.float32)) for _ in range(2))
    options = {"padding": 1, "act": act, "mode": mode, "layout": layout, "z": None if residual == "plain" else z}
    if residual == "shortcut":
        options["shortcut"] = convgrad.Shortcut(normals(rng, (4, 2, 1, 1)), bn_z, groups=2)
    y, saved = convgrad.resnet_unit(x, w, bn, **options)
    expected = convgrad.resnet_unit_grad(saved, dy)

    state = {name: np.zeros_like(array) for name, array in arrays_of(saved).items()}
    assert same_bits(convgrad.resnet_unit(x, w, bn, state=state, **options)[0], y)
    assert all(same_bits(state[name], array) for name, array in arrays_of(saved).items())
    options |= {"z": z.shape} if residual == "added" and act != "silu" else {}
    bare = convgrad.BatchNorm(bn.scale, bn.bias if act == "silu" else None, None, None)
    rebuilt = convgrad.resnet_unit_saved(x, w, bare, state, **options)
    for gradient, original in zip(convgrad.resnet_unit_grad(rebuilt, dy), expected, strict=True):
        assert same_bits(gradient, original)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"mean_z": zeros(2)}, ValueError, "state has the entries"),
        ({"mask": None}, ValueError, "state has the entries"),
        ({"conv": zeros(12)}, ValueError, r'state\["conv"\] has shape'),
        ({"conv": zeros(2, 2, 4)}, ValueError, "saved.conv has shape"),
        ({"conv": zeros(2, 2, 6)[..., ::2]}, ValueError, "saved.conv has other strides"),
        ({"mean": zeros(3)}, ValueError, "saved.mean has shape"),
        ({"mask": zeros(1, dtype=np.uint8)}, ValueError, "saved.mask has shape"),
        ({"mask": zeros(2)}, TypeError, "saved.mask has type"),
    ],
)
def test_a_bad_state_is_refused_and_nothing_is_written(change, error, words):
    x, w, bn = zeros(2, 2, 3) + 1, zeros(2, 2, 1) + 1, convgrad.BatchNorm.identity(2)
    state = {"conv": zeros(2, 2, 3), "mean": zeros(2), "invstd": zeros(2), "mask": zeros(2, dtype=np.uint8)} | change
    state = {name: array for name, array in state.items() if array is not None}
    with pytest.raises(error, match=words):
        convgrad.resnet_unit(x, w, bn, state=state)
    with pytest.raises(error, match=words):
        convgrad.resnet_unit_grad(convgrad.resnet_unit_saved(x, w, bn, state), x)
    assert not any(array.any() for array in (*state.values(), bn.mean))


def test_other_misuses_of_state():
    x, w, bn = zeros(2, 2, 3), zeros(2, 2, 1), convgrad.BatchNorm.identity(2)
    state = {"conv": x, "mean": zeros(2), "invstd": zeros(2)}
    for call, error, words in [
        (lambda: convgrad.resnet_unit(x, w, bn, act=None, state=state), ValueError, "memory"),
        (lambda: convgrad.resnet_unit(x, w, bn, state=[x]), TypeError, "state is of type list"),
        (lambda: convgrad.resnet_unit(x, w, bn, mode="infer", state=state), ValueError, "saves nothing"),
        (lambda: convgrad.resnet_unit_saved(x, w, bn, state, mode="infer"), ValueError, "saves nothing"),
    ]:
        with pytest.raises(error, match=words):
            call()
