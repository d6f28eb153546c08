"""convgrad, and the reference that the other tests trust, against PyTorch in float64."""

import numpy as np
import pytest
from hypothesis import given

import convgrad
from support import reference
from support.accuracy import BOUNDS, FUSED_UNIT_FACTOR, Expected, assert_equal
from support.arrays import FIRST, FLOAT32, FLOAT64, FLOAT_TYPES, LAST, from_layout, integers, normals
from support.layers import FAMILY_LAYERS, MEDIUM_LAYERS, Layer
from support.strategies import generators, layers
from support.unit_trial import RESIDUALS, SUFFIXES, UnitTrial

pytestmark = pytest.mark.peers


def leaf(torch, array):
    return torch.tensor(reference.float64(array), requires_grad=True)


def differentiate(torch, y, leaves, dy):
    return [gradient.numpy() for gradient in torch.autograd.grad(y, leaves, torch.tensor(reference.float64(dy)))]


def torch_conv(torch, layer, x, w, bias=None):
    """PyTorch has no uneven padding, so the input is padded first."""
    functional, window = torch.nn.functional, layer.window
    padded = functional.pad(x, [cells for pair in reversed(window.padding) for cells in pair])
    return getattr(functional, f"conv{x.ndim - 2}d")(padded, w, bias, window.stride, 0, window.dilation, layer.groups)


def conv_and_gradients(torch, layer, x, w, bias, dy):
    leaves = [leaf(torch, array) for array in (x, w, bias)]
    y = torch_conv(torch, layer, *leaves)
    return y.detach().numpy(), *differentiate(torch, y, leaves, dy)


def assert_convolution_matches(torch, rng, layer, dtype):
    x, w, bias, dy = (normals(rng, shape, dtype) for shape in (layer.x, layer.w, layer.w[0], layer.y))
    y, gradients = convgrad.conv(x, w, bias, **layer.options), convgrad.conv_grad(x, w, dy, **layer.options)
    for result, expected in zip((y, *gradients), conv_and_gradients(torch, layer, x, w, bias, dy)[:3], strict=True):
        Expected(expected).assert_within(BOUNDS["auto"][dtype], result)


@given(layers(), generators)
def test_reference_convolution(torch, layer, rng):
    x, w, bias, dy = (integers(rng, shape) for shape in (layer.x, layer.w, layer.w[0], layer.y))
    y, dx, dw, dbias = conv_and_gradients(torch, layer, x, w, bias, dy)
    assert_equal(reference.conv(x, w, bias, **layer.options), y)
    assert_equal(reference.conv_dx(layer.x, w, dy, **layer.options), dx)
    assert_equal(reference.conv_dw(x, layer.w, dy, **layer.options), dw)
    assert_equal(reference.sum_per_channel(dy), dbias)


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", MEDIUM_LAYERS)
def test_medium_layers(torch, rng, name, dtype):
    assert_convolution_matches(torch, rng, MEDIUM_LAYERS[name], dtype)


def test_layers_in_paddles_conventions(torch, rng, conv_case):
    layout = LAST if conv_case["data_format"].endswith("C") else FIRST
    x_shape, padding = from_layout(np.empty(conv_case["x_shape"]), layout).shape, conv_case["padding"]
    if conv_case["padding_algorithm"] != "EXPLICIT":
        padding = conv_case["padding_algorithm"].lower()
    elif len(padding) > len(x_shape) - 2:
        padding = np.reshape(padding, (-1, 2)).tolist()
    layer = Layer(x_shape, conv_case["w_shape"], conv_case["stride"], padding, conv_case["dilation"])
    assert_convolution_matches(torch, rng, layer, FLOAT32)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_centres_an_even_kernel_alike(torch, rng):
    x, w = integers(rng, (1, 2, 7, 8), FLOAT64), integers(rng, (3, 2, 4, 2), FLOAT64)
    y = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(w), padding="same", dilation=(1, 3))
    assert_equal(convgrad.conv(x, w, padding="same", dilation=(1, 3), algorithm="direct"), y.numpy())


@pytest.mark.parametrize("output_padding", [0, 1])
def test_conv_transpose(torch, rng, output_padding):
    y, w, bias = (integers(rng, shape, FLOAT64) for shape in [(2, 4, 5, 6), (4, 3, 3, 2), 6])
    options = {"stride": (2, 3), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
    tensors = map(torch.tensor, (y, w, bias))
    x = torch.nn.functional.conv_transpose2d(*tensors, output_padding=output_padding, **options).numpy()
    size = x.shape[2:] if output_padding else None
    assert_equal(convgrad.conv_transpose(y, w, size, bias=bias, algorithm="direct", **options), x)


def test_columns_match_unfold_and_fold(torch, rng):
    x, geometry = integers(rng, (2, 3, 9, 11)), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    unfolded = torch.nn.functional.unfold(torch.tensor(x), (3, 2), **geometry)
    folded = torch.nn.functional.fold(unfolded, x.shape[2:], (3, 2), **geometry)
    for library in (reference, convgrad):
        col = library.vol2col(x, (3, 2), **geometry)
        assert_equal(col.reshape(unfolded.shape), unfolded.numpy())
        assert_equal(library.col2vol(col, x.shape[2:], **geometry), folded.numpy())


@pytest.mark.parametrize("slopes", [1, 3])
def test_prelu_with_zero_and_nan(torch, rng, slopes):
    x, alpha, dy = (integers(rng, shape, FLOAT64) for shape in [(2, 3, 17), slopes, (2, 3, 17)])
    x[0, 0, 0] = np.nan if slopes > 1 else 0
    leaves = leaf(torch, x), leaf(torch, alpha)
    y = torch.nn.functional.prelu(*leaves)
    dx, dalpha = differentiate(torch, y, leaves, dy)
    for library, slope in [(reference, alpha[:, None]), (convgrad, alpha)]:
        assert_equal(library.prelu(x, slope), y.detach().numpy())
        gradients = library.prelu_grad(x, slope, dy)
        assert_equal(gradients[0], dx)
        assert_equal(gradients[1].ravel(), dalpha)


@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("mode", ["train", "frozen"])
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_unit_with_momentum_of_one_minus_pytorchs(torch, name, mode, residual):
    trial = UnitTrial(FAMILY_LAYERS[name], FLOAT64, mode, residual, {}, momentum=0.75)
    leaves = {name: leaf(torch, array) for name, array in trial.inputs.items()}
    running = {name: torch.tensor(array) for name, array in trial.running.items()}
    y = leaves["z"] if residual == "added" else 0
    for image, layer in trial.layers.items():
        w, *bn = ((leaves | running)[name + SUFFIXES[image]] for name in ("w", "mean", "var", "scale", "bias"))
        c = torch_conv(torch, layer, leaves[image], w)
        y = y + torch.nn.functional.batch_norm(c, *bn, training=mode == "train", momentum=0.25)
    y = y.relu()
    gradients = differentiate(torch, y, list(leaves.values()), trial.dy)
    peer = {"y": y.detach().numpy()} | {"d" + name: g for name, g in zip(leaves, gradients, strict=True)}
    peer |= {"running_" + name: tensor.numpy() for name, tensor in running.items()}

    expected, results = trial.expected | trial.expected_gradients(peer["y"] > 0), trial.run("auto")
    bound = FUSED_UNIT_FACTOR * BOUNDS["auto"][FLOAT64]
    for result, values in peer.items():
        expected[result].assert_within(bound, values, f"the reference's {result}")
        Expected(values).assert_within(bound, results[result], result)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_tensors_are_accepted_through_dlpack(torch, rng, dtype):
    x, w = integers(rng, (2, 3, 5, 6)), integers(rng, (4, 3, 2, 2))
    tensors = (torch.tensor(array).to(getattr(torch, dtype), memory_format=torch.channels_last) for array in (x, w))
    y = convgrad.conv(*tensors, algorithm="direct")
    assert y.dtype.name == dtype
    assert_equal(y, reference.conv(x, w))
