"""convgrad.ndimage against SciPy's own."""

import tracemalloc
from textwrap import dedent

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import convgrad
from convgrad import ndimage
from convgrad._cpu.conv import chooser
from support.accuracy import assert_equal, same_bits
from support.hand_made import DATA, FILTERS, radii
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
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=4, unique=True).map(sorted))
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
    assert result.flags.c_contiguous
    assert_equal(result, expected)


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
def test_many_tiles_and_long_filters_keep_whole_sums_whole(rng, shape, kernel, dtype):
    source, weights = whole_numbers(rng, shape, dtype), whole_numbers(rng, kernel, "i8", low=0) // 9
    results = []
    for threads in 1, 3:
        with convgrad.threads(threads):
            results.append(ndimage.convolve(source, weights, mode="constant", cval=2))
    assert same_bits(*results)
    assert_equal(results[0], theirs.convolve(source, weights, mode="constant", cval=2))


def assert_as_scipy(source, weights, **options):
    """float64 sums differ at most as a fused multiply-add would make them, and so hardly ever in a narrower type."""
    result, expected = (module.correlate(source, weights, **options) for module in (ndimage, theirs))
    if result.dtype.kind != "f":
        assert_equal(result, expected)
        return
    finite = np.where(np.isfinite(source), abs(source.astype(float)), 0)
    rounding = np.size(weights) * 2.0**-53 * theirs.correlate(finite, np.abs(weights), **options | {"output": float})
    assert_equal(result[~np.isfinite(expected)], expected[~np.isfinite(expected)])
    with np.errstate(invalid="ignore", over="ignore"):
        assert not (abs(result - expected) > rounding + np.spacing(abs(expected)) * (result.itemsize < 8)).any()
    assert_equal(np.isfinite(result), np.isfinite(expected))
    assert np.count_nonzero(result[rounding == 0]) == 0


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("weights", ["disc", "Gaussian", "scattered zeros"])
@pytest.mark.parametrize(("dtype", "kernel"), [("f8", (5, 4)), ("f4", (3, 3)), ("f4", (27, 29))], ids=str)
def test_hand_made_filters_on_structured_data(instruction_set, rng, dtype, kernel, weights, data):
    source = DATA[data](rng, (1, 1, 90, 130), 12)[0, 0].astype(dtype)
    assert_as_scipy(source, FILTERS[weights](rng, (1, 1, *kernel))[0, 0])


@pytest.mark.parametrize(
    ("shape", "kernel", "dtype", "is_fourier"),
    [
        ((400, 700), (31, 30), "f4", True),
        ((90, 100, 3), (25, 25, 1), "u1", True),
        ((2, 3, 9000), (1, 1, 801), "i2", True),
        ((30, 40, 50), (9, 11, 10), ">u2", True),
        ((500, 40), (401, 1), "f4", None),
        ((9, 8, 10, 20), (4, 4, 4, 5), "f4", False),
        ((90, 100), (31, 30), "f8", False),
        ((90, 100), (31, 30), "i4", False),
    ],
    ids=str,
)
def test_long_filters_take_the_fourier_method_where_it_cannot_show(rng, shape, kernel, dtype, is_fourier):
    source, weights = (200 * rng.random(shape) - 50 * ("u" not in dtype)).astype(dtype), rng.random(kernel)
    chooser.last_run()
    with convgrad.threads(1):
        assert_as_scipy(source, weights / weights.sum())
    assert is_fourier in (None, chooser.last_run() == {"image": "fourier"})


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("output", [*INTEGERS, ">i2", ">f4", "f4", "f8"])
@pytest.mark.parametrize("dtype", [*INTEGERS, ">i4", ">f8", "f4", "f8"])
def test_every_conversion(instruction_set, rng, dtype, output, order):
    source = np.asarray(whole_numbers(rng, (5, 37), dtype) * np.dtype(dtype).type(11), dtype, order)
    assert_as_scipy(source, [[1.25, -2, 3.5]], output=np.dtype(output))


@pytest.mark.parametrize("dtype", ["f2", "g", bfloat16])
def test_types_that_scipy_lacks(rng, dtype):
    source, weights = whole_numbers(rng, (6, 5), dtype), whole_numbers(rng, (2, 3), dtype)
    result = ndimage.correlate(source, weights)
    assert result.dtype == dtype
    assert_equal(result, theirs.correlate(source.astype(float), weights.astype(float)))


@pytest.mark.parametrize("colours", [slice(None), slice(None, None, -1), slice(3)], ids=str)
@pytest.mark.parametrize("mode", MODES[:5])
def test_interleaved_colours(instruction_set, rng, mode, colours):
    source = whole_numbers(rng, (300, 211, 4), "i2")[..., colours]
    assert_as_scipy(source, whole_numbers(rng, (3, 6, 1), "f8"), mode=mode, cval=7)


def test_weights_that_scipy_skips():
    source = np.array([1, np.inf, 3, np.nan, 5, 1e30, 7])
    for weights in [0.5, 0, 0.5], [1, 2e-16, 1], [np.nan, 0, 1], [0, 0, 0]:
        assert_equal(ndimage.correlate(source, weights), theirs.correlate(source, weights))


def test_sums_are_made_in_float64(rng):
    laplacian = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    assert_as_scipy((1e4 + 0.01 * rng.standard_normal((64, 64))).astype("f4"), laplacian)
    assert_as_scipy(rng.integers(60000, 60050, (64, 64), "u2"), 1 / 9 - (laplacian < 0), output="f4")
    assert_as_scipy(np.full((8, 8), np.finfo("f4").min), np.full((5, 5), 0.04))
    narrow_bell = np.exp(-200 * radii((41, 41)) ** 2)
    with np.errstate(all="raise"):
        assert ndimage.correlate(np.ones((64, 64), "f4"), narrow_bell).min() > 1


@pytest.mark.parametrize("cval", [0, 1, 1j])
@pytest.mark.parametrize("weights", [[1.0, 1.0], [1, 2j]], ids=str)
def test_an_infinite_real_part_spoils_only_what_it_is_multiplied_into(weights, cval):
    source = np.array([1 + 1j, complex(np.inf, 1), 2j, 3])
    result, expected = (module.convolve(source, weights, mode="constant", cval=cval) for module in (ndimage, theirs))
    assert_equal(result.view(float), expected.view(float))


@pytest.mark.parametrize("weight_type", ["f4", "f8"])
@pytest.mark.parametrize("side", [3, 5, 7, 23, 31])
@pytest.mark.parametrize(("dtype", "value"), [("u1", 255), ("u2", 200), ("u2", 65535), ("i2", -3001), ("i4", 10**6)])
def test_an_average_leaves_a_flat_image_unchanged(dtype, value, side, weight_type):
    bell = np.exp(-3 * radii((side, side)) ** 2).astype(weight_type)
    for weights in np.ones((side, side), weight_type) / side**2, bell / bell.sum():
        assert (ndimage.convolve(np.full((70, 80), value, dtype), weights) == value).all()


@pytest.mark.parametrize(("dtype", "side"), [("i8", 3), ("u1", 3), ("i2", 5), ("u2", 25)])
def test_an_integer_is_the_exact_average_without_its_fraction(rng, dtype, side):
    source, box = rng.integers(0, 100, (64, 64)).astype(dtype), np.ones((side, side))
    source[0, 0] = min(np.iinfo(dtype).max, 2 * 10**13)  # which may not move any other sum
    assert_equal(ndimage.correlate(source, box / side**2), theirs.correlate(source, box, np.int64) // side**2)


def test_exact_weights_move_no_sum():
    assert_as_scipy(np.array([2**30 + 3, 2**30 - 1], "i4"), np.array([0.25], "f4"))


def test_a_thread_that_outlives_the_main_one():
    source = """
        import threading, numpy as np, convgrad
        def job():
            threading.main_thread().join()
            with convgrad.threads(2):
                print(convgrad.ndimage.convolve(np.ones((2000, 2000), np.uint8), np.ones((3, 3)))[0, 0])
        threading.Thread(target=job).start()
    """
    assert python_output(dedent(source)) == "9"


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


def test_the_operator_takes_three_long_axes_at_most():
    with pytest.raises(ValueError, match="at most three"):
        ndimage.convolution_operator(np.ones((2,) * 4), (3,) * 4)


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
