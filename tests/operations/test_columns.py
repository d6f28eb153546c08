"""vol2col and col2vol."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from support import reference
from support.accuracy import BOUNDS, Expected, assert_equal, same_bits
from support.arrays import (
    DENSE,
    FIRST,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOAT_TYPES,
    LAST,
    LAYOUTS,
    MOVABLE_TYPES,
    Guarded,
    Storage,
    integers,
    normals,
    to_layout,
)
from support.machine import THREAD_COUNTS, check_everywhere
from support.strategies import float_types, generators, layouts, storages, windows

# (volume with its batch axis, kernel, geometry)
MEDIUM_CASES = {
    "3x3x3": ((1, 3, 9, 13, 37), (3, 3, 3), {"padding": 1}),
    "stride 2": ((2, 5, 9, 12, 71), (3, 3, 3), {"stride": 2, "padding": 1}),
    "stride 3, dilated": ((1, 2, 11, 13, 107), (2, 3, 4), {"stride": 3, "padding": "same", "dilation": (1, 2, 3)}),
    "overlapping patches": ((1, 1, 24, 33, 43), (8, 16, 16), {"stride": 8}),
    "patches with gaps": ((1, 3, 13, 14, 95), (2, 2, 2), {"stride": (3, 4, 5)}),
    "many channels": ((2, 67, 7, 9), (3, 2), {"padding": ((2, 0), (1, 3))}),
    "one long row": ((1, 2, 20_011), (5,), {"padding": 2}),
    "one long row at stride 2": ((1, 1, 40_009), (4,), {"stride": 2}),
    "long kernel": ((1, 2, 1201), (701,), {"padding": 300}),
    "dilation near the stride": ((1, 2, 90, 400), (4, 14), {"stride": (6, 26), "dilation": (9, 22), "padding": 7}),
    "single column": ((3, 2, 501, 1), (3, 1), {"padding": (1, 0)}),
    "padding above the kernel": ((1, 2, 5, 7), (2, 3), {"padding": (9, 40)}),
}
STREAMING_CASES = {
    "large columns": ((1, 2, 31, 33, 48), (3, 3, 3), {"padding": 1}),
    "large volume": ((1, 3, 861, 863), (2, 2), {"stride": 2}),
}


def seen(vol, layout, batched):
    vol = to_layout(vol, layout)
    return vol if batched else vol[0]


def verify_vol2col(vol, kernel, geometry, out_storage, layout, batched=True, thread_counts=THREAD_COUNTS):
    expected = reference.vol2col(vol, kernel, **geometry)[... if batched else 0]

    def run():
        out = Guarded(expected.shape, vol.dtype, out_storage)
        convgrad.vol2col(seen(vol, layout, batched), kernel, layout=layout, out=out.array, **geometry)
        return {"col": out.take()}

    check_everywhere(run, lambda results: assert_equal(results["col"], expected), thread_counts)


def fold(col, shape, geometry, out_storage, layout, batched=True, initial=None):
    out = Guarded(shape, col.dtype, out_storage, initial)
    options = {"layout": layout, "out": seen(out.array, layout, batched), "accumulate": initial is not None}
    convgrad.col2vol(col if batched else col[0], shape[2:], **geometry, **options)
    return {"vol": out.take()}


def column_shape(shape, kernel, geometry):
    return (*shape[:2], *kernel, *reference.Window(shape[2:], kernel, **geometry).output)


@st.composite
def small_cases(draw):
    size, kernel, geometry = draw(windows())
    batched = draw(st.booleans())
    shape = (draw(st.integers(0, 3)) if batched else 1, draw(st.sampled_from([1, 2, 3, 17])), *size)
    return shape, kernel, geometry, batched


@given(small_cases(), float_types | st.sampled_from(MOVABLE_TYPES), layouts, generators, st.data())
def test_vol2col_on_small_volumes(case, dtype, layout, rng, data):
    shape, kernel, geometry, batched = case
    vol = data.draw(storages(len(shape), repeats=True)).place(rng.integers(0, 100, shape).astype(dtype))
    out_storage = data.draw(st.just(DENSE) | storages(2 * len(kernel) + 1 + batched))
    verify_vol2col(vol, kernel, geometry, out_storage, layout, batched)


@given(small_cases(), float_types, layouts, st.booleans(), generators, st.data())
def test_col2vol_on_small_volumes(case, dtype, layout, accumulate, rng, data):
    shape, kernel, geometry, batched = case
    col = integers(rng, column_shape(shape, kernel, geometry), dtype)
    col = data.draw(st.just(DENSE) | storages(col.ndim, repeats=True)).place(col)
    initial, out_storage = integers(rng, shape, dtype) if accumulate else None, data.draw(storages(len(shape)))
    expected = Expected(reference.col2vol(col, shape[2:], **geometry)).plus(initial)
    check_everywhere(
        lambda: fold(col, shape, geometry, out_storage, layout, batched, initial),
        lambda results: expected.assert_exact(results["vol"]),
    )


@given(small_cases(), generators)
def test_col2vol_is_the_adjoint_of_vol2col(case, rng):
    shape, kernel, geometry, _ = case
    vol, col = integers(rng, shape, FLOAT64), integers(rng, column_shape(shape, kernel, geometry), FLOAT64)
    unfolded, folded = convgrad.vol2col(vol, kernel, **geometry), convgrad.col2vol(col, shape[2:], **geometry)
    assert np.vdot(unfolded, col) == np.vdot(vol, folded)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8", "c16"])
@pytest.mark.parametrize("name", MEDIUM_CASES)
def test_vol2col_on_medium_volumes(rng, name, dtype, order):
    shape, kernel, geometry = MEDIUM_CASES[name]
    vol = Storage(order).place(rng.integers(1, 2**16, shape).astype(dtype))
    verify_vol2col(vol, kernel, geometry, DENSE, order, thread_counts=[7])


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", MEDIUM_CASES)
def test_col2vol_on_medium_volumes(rng, name, dtype, order):
    shape, kernel, geometry = MEDIUM_CASES[name]
    col = normals(rng, column_shape(shape, kernel, geometry), dtype)
    expected = Expected(reference.col2vol(col, shape[2:], **geometry))
    check_everywhere(
        lambda: fold(col, shape, geometry, Storage(order), order),
        lambda results: expected.assert_within(BOUNDS["direct"][dtype], results["vol"]),
    )


@pytest.mark.parametrize(("order", "offset"), [(FIRST, 0), (FIRST, 1), (LAST, 0)])
@pytest.mark.parametrize("name", STREAMING_CASES)
@pytest.mark.cpu_only
def test_results_larger_than_the_cache(rng, name, order, offset):
    shape, kernel, geometry = STREAMING_CASES[name]
    vol = Storage(order).place(integers(rng, shape))
    verify_vol2col(vol, kernel, geometry, Storage(offset=offset), order, thread_counts=[2])
    col = integers(rng, column_shape(shape, kernel, geometry))
    expected = Expected(reference.col2vol(col, shape[2:], **geometry))
    check_everywhere(
        lambda: fold(col, shape, geometry, Storage(order, offset=offset), order),
        lambda results: expected.assert_exact(results["vol"]),
        thread_counts=[2],
    )


@pytest.mark.cpu_only
def test_a_kernel_of_several_classes_on_every_axis(rng):
    shape, kernel = (1, 1, 4, 67, 68), (3, 66, 66)
    vol = integers(rng, shape)
    windows = np.lib.stride_tricks.sliding_window_view(vol[0, 0], (2, 2, 3))
    assert_equal(convgrad.vol2col(vol, kernel)[0, 0], windows)


def test_col2vol_stays_accurate_over_many_overlaps(rng):
    taps, size = 40_000, 64
    values = normals(rng, taps)
    col = np.broadcast_to(values[:, None], (1, 1, taps, taps + size - 1))
    expected = Expected(np.full((1, 1, size), values.sum(dtype=np.float64)))
    check_everywhere(
        lambda: fold(col, (1, 1, size), {"padding": taps - 1}, DENSE, FIRST),
        lambda results: expected.assert_within(BOUNDS["direct"][FLOAT32], results["vol"]),
    )


@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize("row", [(), (1,)], ids=["along a row", "down a column"])
@pytest.mark.cpu_only
def test_col2vol_does_not_search_a_long_stride_for_each_tap(rng, row, dilation):
    """Such a search would take a quarter of an hour."""
    stride = taps = 1_000_003
    col = integers(rng, (1, taps, *row, 2, *row))
    cells = np.arange(taps)[:, None] * dilation + np.arange(2) * stride
    vol = convgrad.col2vol(col, (cells.max() + 1, *row), stride=(stride, *row), dilation=(dilation, *row))
    assert_equal(vol.ravel(), np.bincount(cells.ravel(), col.ravel()))


@pytest.mark.cpu_only
def test_col2vol_skips_the_taps_that_read_only_padding(rng):
    """Of 2^40 taps, 25 read the volume."""
    taps, before = 2**20, 2**19
    values = integers(rng, 4 * taps)
    col = np.lib.stride_tricks.as_strided(values, (1, taps, taps, 2, 3), np.array([0, 1, 2, 5, 11]) * values.itemsize)
    vol = convgrad.col2vol(col, (4, 3), padding=[(before, before - 3), (before, before - 1)])
    near = col[:, before - 1 : before + 4, before - 2 : before + 3]
    assert_equal(vol, reference.col2vol(near, (4, 3), padding=[(1, 1), (2, 2)]))


def test_worked_example(instruction_set):
    col = convgrad.vol2col(np.arange(12, dtype=np.float32).reshape(1, 2, 2, 3), 2)
    assert col.shape == (1, 2, 2, 2, 1, 1, 2)
    assert_equal(col.ravel(), [0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11])
    assert_equal(convgrad.col2vol(col, (2, 2, 3)).ravel(), [0, 2, 2, 3, 8, 5, 6, 14, 8, 9, 20, 11])


def test_cells_that_no_patch_covers_fold_to_zero():
    assert_equal(convgrad.col2vol(np.ones((1, 2, 2)), (6,), stride=3), [[1, 1, 0, 1, 1, 0]])


def test_float16_overlaps_count_past_2048():
    col = np.broadcast_to(np.float16(1), (1, 4096, 4096))
    vol = convgrad.col2vol(col, (1,), padding=4095)
    assert vol.dtype == FLOAT16
    assert_equal(vol, [[4096]])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("order", LAYOUTS)
def test_new_results_are_c_contiguous(rng, order, layout):
    vol = to_layout(Storage(order).place(integers(rng, (2, 3, 4, 5, 6))), layout)
    col = convgrad.vol2col(vol, 2, layout=layout)
    folded = convgrad.col2vol(np.asfortranarray(col), (4, 5, 6), layout=layout)
    assert (col.shape, folded.shape) == ((2, 3, 2, 2, 2, 3, 4, 5), vol.shape)
    assert col.flags.c_contiguous
    assert folded.flags.c_contiguous


@pytest.mark.parametrize("dtype", MOVABLE_TYPES, ids=str)
def test_vol2col_keeps_the_type_and_the_bits(instruction_set, rng, dtype):
    vol = rng.integers(0, 2 if dtype.kind == "b" else 256, (3, 70 * dtype.itemsize), np.uint8).view(dtype)
    assert convgrad.vol2col(vol, (1,)).dtype == dtype
    assert same_bits(convgrad.vol2col(vol, (1,))[:, 0].view(np.uint8), vol.view(np.uint8))


@pytest.mark.cpu_only
def test_col2vol_promotes_integers_to_float64():
    vol = convgrad.col2vol(np.full((1, 2, 2), 100, np.int8), (3,))
    assert vol.dtype == FLOAT64
    assert_equal(vol, [[100, 200, 100]])


def test_out_is_returned():
    vol, col = np.ones((1, 3)), np.empty((1, 2, 2))
    assert convgrad.vol2col(vol, (2,), out=col) is col
    assert convgrad.col2vol(col, (3,), out=vol) is vol
