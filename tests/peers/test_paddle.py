"""convgrad.phi against the kernels that it is named after, and the places where the two differ."""

import numpy as np
import pytest

import convgrad
from convgrad import phi
from support.accuracy import BOUNDS, FUSED_UNIT_FACTOR, Expected, assert_equal
from support.arrays import FLOAT32, FLOAT64, normals

pytestmark = pytest.mark.peers
both_widths = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)


def differentiate(paddle, rng, function, *arrays):
    """Paddle's result, a random gradient of it, and the gradients of `arrays`."""
    tensors = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    y = function(*tensors)
    dy = normals(rng, y.shape, arrays[0].dtype)
    return y.numpy(), dy, [gradient.numpy() for gradient in paddle.grad(y, tensors, paddle.to_tensor(dy))]


def assert_close(results, peer_results, factor=1):
    for result, peer_result in zip(results, peer_results, strict=True):
        assert result.dtype == peer_result.dtype
        Expected(peer_result).assert_within(factor * BOUNDS["auto"][result.dtype], result)


@both_widths
def test_convolution_gradients(paddle, rng, conv_case, dtype):
    op, groups, dilations = conv_case["op"], conv_case["groups"], conv_case["dilation"]
    middle = (dilations, groups) if op == "conv2d" else (groups, dilations)
    attributes = (*(conv_case[key] for key in ("stride", "padding", "padding_algorithm")), *middle)
    attributes += (conv_case["data_format"],)
    x, w = normals(rng, conv_case["x_shape"], dtype), normals(rng, conv_case["w_shape"], dtype)
    _, dy, gradients = differentiate(paddle, rng, lambda x, w: getattr(paddle._C_ops, op)(x, w, *attributes), x, w)
    assert_close(getattr(phi, f"{op}_grad")(x, w, dy, *attributes), gradients)


@both_widths
def test_slice_gradients(paddle, rng, slice_case, dtype):
    bounds = [slice_case[key] for key in ("axes", "starts", "ends")]
    attributes = (*bounds, [1] * len(slice_case["axes"]), slice_case["decrease_axis"])
    x = normals(rng, slice_case["x_shape"], dtype)
    _, dy, (dx,) = differentiate(paddle, rng, lambda x: paddle._C_ops.slice(x, *attributes), x)
    assert_equal(phi.slice_grad(x, dy, *attributes), dx)


@both_widths
def test_prelu_gradients(paddle, rng, prelu_case, dtype):
    attributes = prelu_case["data_format"], prelu_case["mode"]
    x, alpha = normals(rng, prelu_case["x_shape"], dtype), normals(rng, prelu_case["alpha_shape"], dtype)
    x.flat[::7] = 0
    _, dy, gradients = differentiate(paddle, rng, lambda x, a: paddle._C_ops.prelu(x, a, *attributes), x, alpha)
    assert_close(phi.prelu_grad(x, alpha, dy, *attributes), gradients)


def test_columns_match_unfold(paddle, rng):
    """Paddle's vol2col has no Python binding; unfold is its 2-D form."""
    x, geometry = normals(rng, (2, 3, 9, 11)), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    col, dcol, (dx,) = differentiate(
        paddle, rng, lambda x: paddle.nn.functional.unfold(x, [3, 2], *map(list, geometry.values())), x
    )
    ours = convgrad.vol2col(x, (3, 2), **geometry)
    assert_equal(ours.reshape(col.shape), col)
    assert_close([convgrad.col2vol(dcol.reshape(ours.shape), x.shape[2:], **geometry)], [dx])


@pytest.mark.parametrize("frozen", [False, True])
def test_unit_matches_its_parts_except_for_the_biased_running_variance(paddle, rng, frozen):
    """The CPU wheel has no fused unit, so it is composed from conv2d, batch_norm and relu."""
    functional = paddle.nn.functional
    x, w, scale, bias, z = (normals(rng, s) for s in [(3, 5, 6, 7), (4, 5, 3, 3), 4, 4, (3, 4, 6, 7)])
    mean, var = normals(rng, 4), rng.uniform(1, 2, 4).astype(np.float32)
    peer_mean, peer_var, var_before = paddle.to_tensor(mean), paddle.to_tensor(var), var.copy()

    def unit(x, w, scale, bias, z):
        c = functional.conv2d(x, w, padding=1)
        return functional.relu(functional.batch_norm(c, peer_mean, peer_var, scale, bias, training=not frozen) + z)

    y, dy, gradients = differentiate(paddle, rng, unit, x, w, scale, bias, z)
    options = {"padding": 1, "data_format": "NCHW", "fuse_add": True, "use_global_stats": frozen}
    result = phi.resnet_unit(x, w, scale, bias, mean, var, z, **options)
    assert_close([result.out, *phi.resnet_unit_grad(result, dy)], [y, *gradients], FUSED_UNIT_FACTOR)
    count = y.size // 4
    biased_var = var if frozen else 0.9 * var_before + (var - 0.9 * var_before) * (count - 1) / count
    assert_close([mean, biased_var], [peer_mean.numpy(), peer_var.numpy()])
