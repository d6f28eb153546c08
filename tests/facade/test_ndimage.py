"""convgrad.ndimage against SciPy's own."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from convgrad import ndimage
from support.accuracy import assert_equal, same_bits
from support.processes import python_output
from support.strategies import generators, storages

theirs = pytest.importorskip("scipy.ndimage")

MODES = ("reflect", "mirror", "nearest", "wrap", "constant", "grid-mirror", "grid-wrap", "grid-constant")
INTEGERS = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "?")
TYPES = ("f4", "f8", "c8", "c16", ">f4", ">u2", *INTEGERS)
functions = st.sampled_from(["correlate", "convolve"])


def whole_numbers(rng, shape, dtype, low=-9):
    values = rng.integers(0 if np.dtype(dtype).kind in "ub" else low, 10, shape)
    return np.asarray(values + 1j * rng.integers(low, 10, shape) if np.dtype(dtype).kind == "c" else values).astype(
        dtype
    )


@given(functions, st.sampled_from(MODES), st.sampled_from(TYPES), generators, st.data())
def test_any_call_gives_scipys_result(function, mode, dtype, rng, data):
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=6))
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=3, unique=True).map(sorted))
    kernel = [data.draw(st.integers(1, 2 * shape[axis])) for axis in axes]  # SciPy goes wrong on far longer ones
    source = data.draw(storages(len(shape))).place(whole_numbers(rng, shape, dtype))
    weights = whole_numbers(rng, kernel, data.draw(st.sampled_from(["f4", "i8", "f8", "c16"])))
    is_complex = "c" in (source.dtype.kind, weights.dtype.kind)
    options = {
        "output": data.draw(
            st.none() | st.sampled_from(["c8", "c16"] if is_complex else ["f4", "f8", "u1", "i2", "i8"])
        ),
        "mode": mode,
        "cval": data.draw(st.sampled_from([0, 3, -2.0])),
        "origin": [data.draw(st.integers(-(taps // 2), (taps - 1) // 2)) for taps in kernel],
        "axes": axes,
    }
    result, expected = (getattr(module, function)(source, weights, **options) for module in (ndimage, theirs))
    assert result.dtype == expected.dtype.newbyteorder("=")
    np.testing.assert_allclose(result, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("function", ["correlate", "convolve"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_origin_and_type(rng, mode, dtype, function):
    source, weights = whole_numbers(rng, (6, 5), dtype), whole_numbers(rng, (4, 3), "f8") / 4
    for origin in np.ndindex(4, 3):
        options = {"mode": mode, "cval": 5, "origin": (origin[0] - 2, origin[1] - 1)}
        assert_equal(*(getattr(module, function)(source, weights, **options) for module in (ndimage, theirs)))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4"])
@pytest.mark.parametrize(
    ("shape", "kernel"), [((700, 401, 3), (3, 3, 1)), ((300, 500), (25, 24)), ((1_500_000,), (300,))]
)
def test_many_tiles_and_long_filters_keep_whole_sums_whole(rng, monkeypatch, shape, kernel, dtype):
    monkeypatch.setattr("convgrad.ndimage._tiles._TILE_BYTES", 2**18)
    source, weights = whole_numbers(rng, shape, dtype), whole_numbers(rng, kernel, "i8", low=0) // 9
    results = []
    for threads in 1, 3:
        with convgrad.threads(threads):
            results.append(ndimage.convolve(source, weights, mode="constant", cval=2))
    assert same_bits(*results)
    np.testing.assert_allclose(results[0], theirs.convolve(source, weights, mode="constant", cval=2), rtol=0, atol=0.01)


def test_a_blurred_photograph_is_within_one_of_scipys_and_a_flat_one_stays_flat(rng):
    photograph, weights = rng.integers(0, 256, (200, 200), np.uint8), np.full((7, 7), 1 / 49)
    difference = ndimage.correlate(photograph, weights).astype(int) - theirs.correlate(photograph, weights)
    assert abs(difference).max() <= 1
    assert np.count_nonzero(difference) < 0.03 * difference.size  # one sum in 49 is whole
    assert (ndimage.correlate(np.full((9, 9), 200, np.uint8), weights) == 200).all()


def test_integers_are_not_copied_whole():
    source = np.ones((6000, 6000), np.uint8)
    output = np.empty_like(source)
    tracemalloc.start()
    with convgrad.threads(2):
        assert ndimage.correlate(source, np.ones((3, 3)), output) is output
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.nbytes / 2
    assert (output == 9).all()


def test_in_place_empty_and_without_axes(rng):
    source, weights = whole_numbers(rng, (9, 8), "f8"), whole_numbers(rng, (3, 2), "f8")
    expected = theirs.correlate(source, weights)
    assert_equal(ndimage.correlate(source, weights, source), expected)
    assert ndimage.correlate(source[:0], weights).shape == (0, 8)
    assert ndimage.correlate(3, 2) == ndimage.correlate(3.0, 2) == 6


@pytest.mark.parametrize("axes", [(2, 0), (-1, 1), (2, 0, 1), 1])
def test_axes_in_any_order(rng, axes):
    count = np.size(axes)
    source, weights = whole_numbers(rng, (6, 7, 8), "f8"), whole_numbers(rng, (3, 4, 5)[:count], "f8")
    options = {"axes": axes, "origin": (1, 0, -1)[:count]}
    assert_equal(ndimage.convolve(source, weights, **options), theirs.convolve(source, weights, **options))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weights": np.ones(3)}, ValueError, "expected 2 axes"),
        ({"weights": np.ones((0, 3))}, ValueError, "none of them empty"),
        ({"input": np.ones((2,) * 4), "weights": np.ones((2,) * 4)}, ValueError, "at most three"),
        ({"mode": "edge"}, ValueError, "mode is 'edge'"),
        ({"mode": ["wrap"] * 2}, TypeError, "mode is"),
        ({"origin": 2}, ValueError, "origin is 2; expected -1 to 1"),
        ({"origin": [0]}, ValueError, "origin is"),
        ({"axes": (0, 0)}, ValueError, "axes"),
        ({"cval": 1j}, ValueError, "cval is"),
        ({"weights": np.ones((3, 3), complex)}, TypeError, "expected a complex type"),
        ({"input": np.ones((4, 5))}, ValueError, "output has shape"),
        ({"input": np.ma.masked_all((4, 4))}, ValueError, "filled"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(change, error, words):
    output = np.full((4, 4), 7.0)
    with pytest.raises(error, match=words):
        ndimage.correlate(**{"input": np.ones((4, 4)), "weights": np.ones((3, 3)), "output": output} | change)
    assert (output == 7).all()


@pytest.mark.parametrize("dtype", ["f8", "c16", "i8"])
@pytest.mark.parametrize("mode", MODES[:5])
def test_the_operator_is_the_matrix_of_convolve_and_has_its_adjoint(rng, mode, dtype):
    weights, shape = whole_numbers(rng, (4, 1, 3), dtype), (5, 2, 3)
    operator = ndimage.convolution_operator(weights, shape, mode)
    matrix = np.stack([theirs.convolve(unit.reshape(shape), weights, mode=mode).ravel() for unit in np.eye(30)], 1)
    assert_equal(operator @ np.eye(30), matrix)
    assert_equal(operator.H @ np.eye(30), matrix.conj().T)
    assert_equal(operator.rmatvec(1j * np.arange(30)), matrix.conj().T @ (1j * np.arange(30)))


def test_a_solver_undoes_a_blur(rng):
    from scipy.sparse.linalg import lsqr

    image, weights = rng.random((20, 30)), np.outer([1, 4, 1], [1, 5, 2])
    solution = lsqr(
        ndimage.convolution_operator(weights, image.shape),
        ndimage.convolve(image, weights).ravel(),
        atol=1e-12,
        btol=1e-12,
    )[0]
    np.testing.assert_allclose(solution.reshape(image.shape), image, atol=1e-7)


def test_the_filters_need_no_scipy():
    source = (
        "import sys; sys.modules['scipy'] = None; import convgrad; print(convgrad.ndimage.convolve([1, 2], [1, 1]))"
    )
    assert python_output(source) == "[3 4]"
