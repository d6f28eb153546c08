"""convgrad.dask in this process: any chunks give what one call on the whole array gives."""

import math

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
import convgrad.dask as cd
from support import reference, strategies
from support.accuracy import BOUNDS, Expected, assert_equal, same_bits
from support.arrays import FLOAT_TYPES
from support.layers import BORDERS
from support.machine import STAND_IN, using_instruction_set


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(data, array, layout="channels_first"):
    """Cut anywhere, channels too, with chunks of one cell and of none."""
    array = np.moveaxis(array, 1, convgrad.channel_axis(layout))
    cuts = [sorted(data.draw(st.lists(st.integers(0, length), max_size=6 - array.ndim))) for length in array.shape]
    chunks = [tuple(np.diff([0, *edges, length]).tolist()) for edges, length in zip(cuts, array.shape, strict=True)]
    return da.from_array(array, chunks)


def assert_computes_to(lazy, expected):
    """Each chunk has the shape and type that the graph claims."""
    for index, block in zip(np.ndindex(lazy.numblocks), dask.compute(*lazy.to_delayed().ravel()), strict=True):
        assert (block.shape, block.dtype) == (lazy.blocks[index].shape, expected.dtype)
    assert lazy.dtype == expected.dtype
    assert_equal(lazy.compute(), expected)


def integers(rng, *shapes):
    return [rng.integers(-4, 5, shape).astype(np.float32) for shape in shapes]


@given(
    strategies.layers(),
    strategies.layouts,
    strategies.generators,
    st.just("zeros") | st.sampled_from(BORDERS),
    st.data(),
)
def test_any_chunks_give_exact_results(layer, layout, rng, mode, data):
    x, w, dy, bias, back_bias = integers(rng, layer.x, layer.w, layer.y, layer.w[:1], layer.x[1:2])
    options = layer.options | {"layout": layout, "algorithm": "direct", "padding_mode": mode}
    lazy_x, lazy_dy = chunked(data, x, layout), chunked(data, dy, layout)
    lazy_w = chunked(data, w) if data.draw(st.booleans()) else w
    x, dy = (np.moveaxis(image, 1, convgrad.channel_axis(layout)) for image in (x, dy))
    assert_computes_to(cd.conv(lazy_x, lazy_w, bias, **options), convgrad.conv(x, w, bias, **options))
    assert_computes_to(
        cd.conv_transpose(lazy_dy, lazy_w, layer.x[2:], bias=back_bias, **options),
        convgrad.conv_transpose(dy, w, layer.x[2:], bias=back_bias, **options),
    )
    wrt = tuple(data.draw(st.lists(st.sampled_from(["x", "w", "bias"]), min_size=1, unique=True)))
    factors = lazy_x if "w" in wrt else x.shape, lazy_w if "x" in wrt else w.shape
    results = cd.conv_grad(*factors, lazy_dy, wrt=wrt, **options)
    for result, expected in zip(results, convgrad.conv_grad(x, w, dy, wrt=wrt, **options), strict=True):
        assert_computes_to(result, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same", "dilation": 3},
        {"padding": (9, 11), "stride": 2},
        {"padding": (1, 0), "stride": 5},
    ],
)
def test_chunks_far_smaller_than_the_halo(rng, options):
    x, w = integers(rng, (1, 2, 9, 11), (3, 2, 4, 3))
    (dy,) = integers(rng, convgrad.conv(x, w, **options).shape)
    lazy_x, lazy_dy = da.from_array(x, (1, 2, 1, 2)), da.from_array(dy, (1, 3, 2, 1))
    assert_equal(cd.conv(lazy_x, w, **options).compute(), reference.conv(x, w, **options))
    dx, dw = dask.compute(*cd.conv_grad(lazy_x, w, lazy_dy, **options))
    assert_equal(dx, reference.conv_dx(x.shape, w, dy, **options))
    assert_equal(dw, reference.conv_dw(x, w.shape, dy, **options))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_the_accuracy_bound_holds_over_many_chunks_and_bits_repeat(rng, dtype):
    shapes = (2, 16, 60, 60), (64, 16, 3, 3), (2, 64, 60, 60)
    x, w, dy = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    lazy_x, lazy_dy = (da.from_array(image, (1, -1, 10, 10)) for image in (x, dy))
    lazy = cd.conv(lazy_x, w, padding=1), *cd.conv_grad(lazy_x, w, lazy_dy, padding=1, wrt=("x", "w", "bias"))
    exact = (
        reference.conv(x, w, padding=1),
        reference.conv_dx(x.shape, w, dy, padding=1),
        reference.conv_dw(x, w.shape, dy, padding=1),
        reference.sum_per_channel(reference.float64(dy)),
    )
    again = dask.compute(*lazy, scheduler="threads", num_workers=5)
    for result, other, expected in zip(dask.compute(*lazy), again, exact, strict=True):
        assert result.dtype == dtype
        assert same_bits(result, other)
        Expected(expected).assert_within(BOUNDS["auto"][dtype], result)


def test_a_nan_reaches_what_it_reaches_in_memory(rng):
    x, w = rng.normal(size=(1, 2, 8, 8)), rng.normal(size=(2, 2, 3, 3))
    x[0, 1, 3, 4] = np.nan
    for name in "conv", "conv_transpose":
        result = getattr(cd, name)(da.from_array(x, 4), w, stride=2).compute()
        assert_equal(np.isnan(result), np.isnan(getattr(convgrad, name)(x, w, stride=2)))


def test_input_as_users_hold_it(rng):
    pixels = rng.integers(0, 99, (2, 1, 9)).astype(">u2")
    lazy, w = da.from_array(pixels, 4), np.ones((1, 1, 3), np.float32)
    assert_computes_to(cd.conv(lazy, w, padding=np.array([1, 2])), convgrad.conv(pixels, w, padding=(1, 2)))
    assert_computes_to(cd.conv(pixels, [[[1, 2]]], [3], layout="ncl"), convgrad.conv(pixels, [[[1, 2]]], [3]))
    assert_computes_to(cd.conv_transpose(lazy, w, stride=4), convgrad.conv_transpose(pixels, w, stride=4))
    for wrt in "x", "w", "bias":
        expected = convgrad.conv_grad(pixels, w, pixels, padding="SAME", wrt=wrt)
        assert_computes_to(cd.conv_grad(lazy, w, lazy, padding="SAME", wrt=wrt), expected)


def test_a_filter_may_change_once_the_graph_is_built():
    x, w = da.ones((1, 1, 4), chunks=2), np.ones((1, 1, 1))
    first = cd.conv(x, w)
    w *= 2
    assert [y.sum() for y in dask.compute(first, cd.conv(x, w))] == [4, 8]


def unreadable(shape, chunks):
    def fail():
        raise AssertionError("a chunk was computed")

    return da.map_blocks(fail, chunks=da.core.normalize_chunks(chunks, shape), meta=np.empty((0,) * len(shape), "f4"))


def test_nothing_is_computed_that_is_not_needed():
    huge, w = unreadable((1, 1, 2**18, 2**18, 2**18), 2**17), np.ones((1, 1, 3, 3, 3), np.float32)
    assert cd.conv(huge, w, padding="same").chunks == cd.conv_transpose(huge, w, padding=1).chunks == huge.chunks
    assert cd.conv_grad(huge, w, huge, padding=1)[0].chunks == huge.chunks
    x = unreadable((1, 1, 8), 4)
    assert cd.conv_grad(x, np.ones((1, 1, 1)), da.ones(x.shape), wrt="x").compute().sum() == 8
    half = da.concatenate([da.ones((1, 1, 8), chunks=4), x], axis=2)
    assert cd.conv(half, np.ones((1, 1, 3)), padding=1)[..., :4].compute().tolist() == [[[2, 3, 3, 3]]]


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 1), (2, 2), (3, 2), (7, 2)])
def test_going_down_and_up_again_keeps_the_chunks(kernel, stride):
    x, w = da.ones((1, 1, 64), chunks=16), np.ones((1, 1, kernel))
    y = cd.conv(x, w, stride=stride, padding="same")
    assert y.chunks[2] == (16 // stride,) * 4
    assert cd.conv_transpose(y, w, stride=stride, padding="same").chunks == x.chunks


def test_halos_hold_the_cells_around_each_chunk_and_no_more():
    x = da.ones((1, 2, 12, 12, 12), chunks=(1, 2, 4, 4, 4))
    graph = dict(cd.conv(x, np.ones((1, 2, 3, 3, 3)), padding=1).dask)
    halos = dask.get(graph, [key for key in graph if key[0].startswith("halo-")])
    assert len(halos) == 3 * 2 * 2 * 9  # axes, sides of a cut, cuts, chunks along a cut
    assert sum(halo.size for halo in halos) == 2 * (5 + 6 + 5) ** 3 - math.prod(x.shape)
    assert all(halo.base is None for halo in halos)


def test_channels_last_chunks_stay_so_in_memory():
    y = cd.conv(da.from_array(np.ones((1, 8, 8, 3)), (1, 4, 4, 3)), np.ones((5, 3, 3, 3)), layout="NHWC")
    assert all(block.flags.c_contiguous for block in dask.compute(*y.to_delayed().ravel()))


X, W = unreadable((2, 2, 8), 2), np.ones((3, 2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: cd.conv(X, W[:, :1]), ValueError, "channels"),
        (lambda: cd.conv(X[0, 0], W), ValueError, "x has shape"),
        (lambda: cd.conv(X, W, np.ones(2)), ValueError, "bias"),
        (lambda: cd.conv(X, W, dilation=4), ValueError, "larger than the padded input"),
        (lambda: cd.conv(X, W, stride=1.5), TypeError, "stride"),
        (lambda: cd.conv(X, W, algorithm="fft"), ValueError, "algorithm"),
        (lambda: cd.conv(X, W, padding_mode="mirror"), ValueError, "padding_mode"),
        (lambda: cd.conv(X[X[:, 0, 0] > 0], W), ValueError, "compute_chunk_sizes"),
        (lambda: cd.conv_transpose(X, W[:2], 20), ValueError, "size"),
        (lambda: cd.conv_grad(X, W[:2], X), ValueError, "dy has shape"),
        (lambda: cd.conv_grad(X, W[:2], X[:1], padding=1), ValueError, "batch of 2"),
        (lambda: cd.conv_grad((2.5, 2, 8), W[:2], X, padding=1, wrt="x"), ValueError, "batch of 2.5"),
        (lambda: cd.conv_grad(X.shape, W[:2], X, padding=1), TypeError, "x is the shape"),
        (lambda: cd.conv_grad(X, W[:2], X, padding=1, wrt="z"), ValueError, "wrt"),
    ],
)
def test_errors_come_when_the_graph_is_built(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("mode", ["zeros", "wrap"])
def test_complex_numbers(rng, mode):
    shapes = (2, 2, 9), (3, 2, 3), (2, 3, 9)
    x, w, dy = (
        real + 1j * imaginary for real, imaginary in zip(integers(rng, *shapes), integers(rng, *shapes), strict=True)
    )
    options, wrt = {"padding": 1, "padding_mode": mode}, ("x", "w", "bias")
    assert_computes_to(cd.conv(da.from_array(x, 4), w, **options), convgrad.conv(x, w, **options))
    results = cd.conv_grad(da.from_array(x, 4), w, da.from_array(dy, 3), wrt=wrt, **options)
    for result, expected in zip(results, convgrad.conv_grad(x, w, dy, wrt=wrt, **options), strict=True):
        assert_computes_to(result, expected)


def test_a_very_wide_border_is_summed_accurately():
    dy, options = np.full((1, 1, 400_002, 2), 0.1, np.float32), {"padding": (200_000, 0), "padding_mode": "edge"}
    dx = cd.conv_transpose(dy, np.ones((1, 1, 1, 1), np.float32), (2, 2), **options).compute()
    np.testing.assert_allclose(dx, 20_000.1, rtol=1e-6)


def test_fast_takes_integers_in_each_chunk(rng):
    x, w = rng.standard_normal((6, 192, 14, 14), np.float32), rng.standard_normal((256, 192, 1, 1), np.float32)
    with using_instruction_set(STAND_IN):
        y = cd.conv(da.from_array(x, chunks=(3, -1, -1, -1)), w, algorithm="fast").compute()
    exact = convgrad.conv(x.astype(np.float64), w)
    assert BOUNDS["auto"][x.dtype] < np.linalg.norm(y - exact) / np.linalg.norm(exact) < BOUNDS["fast"][x.dtype]
