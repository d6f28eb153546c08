"""Runs a Paddle function with its gradients, on stock Paddle and on convgrad, and compares the two."""

from collections import Counter

import numpy as np
import paddle

import convgrad.paddle

# Of the largest entry. Float32 is held to stock's float64, since stock's own float32 sums are the less accurate.
TOLERANCES = {"float32": 1e-4, "float64": 1e-11}


def taken(report):
    """How many calls of each operator ran on convgrad."""
    return sum((Counter({each.operator: each.calls}) for each in report.entries if each.reason is None), Counter())


def reasons(report):
    return {entry.operator: entry.reason for entry in report.entries if entry.reason}


def draw_arrays(seed, **shapes):
    """Values that float32 holds exactly."""
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def with_gradients(function, arrays, dtype, trained=None):
    """By name: the result, the gradients of the `trained` operands, and every operand as the call has left it."""
    trained = list(arrays if trained is None else trained)
    tensors = {name: paddle.to_tensor(array.astype(dtype)) for name, array in arrays.items()}
    for name in trained:
        tensors[name].stop_gradient = False
    result = function(**tensors)
    if trained:
        weights = np.random.default_rng(0).standard_normal(tuple(result.shape), np.float32)
        paddle.autograd.backward([result], [paddle.to_tensor(weights.astype(dtype))])
    found = {"result": result, **tensors} | {f"d{name}": tensor.grad for name, tensor in tensors.items()}
    return {name: tensor.numpy() for name, tensor in found.items() if tensor is not None}


def assert_close(results, expected, dtype, least_scale=1.0):
    """`least_scale` is the size of a term, for results that may cancel to nothing."""
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert (result.shape, result.dtype) == (expected[name].shape, dtype), name
        bound = TOLERANCES[dtype] * np.abs(expected[name]).max(initial=least_scale)
        np.testing.assert_allclose(result, expected[name], rtol=0, atol=bound, err_msg=name, equal_nan=False)


def compare_with_stock(function, arrays, dtype, trained=None, *, static=False, algorithm="auto"):
    """Returns the report of convgrad's run."""
    expected = with_gradients(function, arrays, "float64", trained)
    if static:
        function = paddle.jit.to_static(function, full_graph=True)
    with convgrad.paddle.enable(algorithm), convgrad.paddle.report() as report:
        results = with_gradients(function, arrays, dtype, trained)
    assert_close(results, expected, dtype)
    return report


def assert_same_bits(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert (result.shape, result.tobytes()) == (expected[name].shape, expected[name].tobytes()), name
