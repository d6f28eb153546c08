"""slice_grad and slice_array_grad."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import convgrad
from support import reference
from support.accuracy import assert_equal, same_bits
from support.arrays import DENSE, FLOAT16, FLOAT32, FLOAT64, FLOAT_TYPES, MOVABLE_TYPES, Guarded, Storage, integers
from support.machine import THREAD_COUNTS, check_everywhere
from support.strategies import float_types, generators, storages

MEDIUM_CASES = {
    "crop": ((2, 3, 19, 21, 45), np.s_[..., 2:-3, 4:-1, 3:-5]),
    "channel split": ((3, 17, 19, 70), np.s_[..., 33:]),
    "everything": ((7, 90, 101), ...),
    "nothing": ((7, 90, 101), np.s_[:, 50:20]),
    "one image": ((7, 90, 101), 3),
    "one column": ((9001, 7), np.s_[:, -2]),
    "every other cell": ((5, 60, 211), np.s_[:, ::2, 1::2]),
    "backwards": ((5, 60, 211), np.s_[::-2, 50:3:-1, ::-3]),
    "one long row": ((200_003,), np.s_[1001:-777]),
    "one long row in steps": ((200_003,), np.s_[-5:1001:-7]),
    "short rows": ((20_011, 3), np.s_[5:, 1:]),
}
STREAMING_CASES = {
    "crop": ((3, 91, 93, 96), np.s_[:, 4:-4, 3:, 5:-2]),
    "one long row": ((2_500_001,), np.s_[100_003:-17]),
}


def selected_shape(shape, index):
    return np.shape(np.broadcast_to(0, shape)[index])


def verify(dy, shape, index, out_storage, initial=None, thread_counts=THREAD_COUNTS):
    expected = reference.slice_grad(dy, shape, index)
    if initial is not None:
        expected = expected + initial

    def run():
        out = Guarded(shape, dy.dtype, out_storage, initial)
        assert convgrad.slice_grad(dy, shape, index, out=out.array, accumulate=initial is not None) is out.array
        return {"dx": out.take()}

    check_everywhere(run, lambda results: assert_equal(results["dx"], expected), thread_counts)


@st.composite
def small_cases(draw):
    shape = draw(array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=5) | array_shapes(max_dims=3, max_side=40))
    return shape, draw(basic_indices(shape, allow_newaxis=True))


@given(small_cases(), float_types | st.sampled_from(MOVABLE_TYPES), st.booleans(), generators, st.data())
def test_any_basic_index(case, dtype, accumulate, rng, data):
    shape, index = case
    dy = np.asarray(rng.integers(1, 100, selected_shape(shape, index))).astype(dtype)
    dy = data.draw(storages(dy.ndim, repeats=True)).place(dy)
    initial = integers(rng, shape, dtype) if accumulate and dtype in FLOAT_TYPES else None
    verify(dy, shape, index, data.draw(storages(len(shape))), initial)


@given(small_cases(), generators)
def test_it_is_the_adjoint_of_indexing(case, rng):
    shape, index = case
    x, dy = integers(rng, shape, FLOAT64), integers(rng, selected_shape(shape, index), FLOAT64)
    assert np.vdot(x[index], dy) == np.vdot(x, convgrad.slice_grad(dy, shape, index))


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8", "c16"])
@pytest.mark.parametrize("name", MEDIUM_CASES)
def test_medium_slices(rng, name, dtype):
    shape, index = MEDIUM_CASES[name]
    verify(rng.integers(1, 2**16, selected_shape(shape, index)).astype(dtype), shape, index, DENSE, None, [7])


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", MEDIUM_CASES)
def test_accumulating_medium_slices(rng, name, dtype):
    shape, index = MEDIUM_CASES[name]
    verify(integers(rng, selected_shape(shape, index), dtype), shape, index, DENSE, integers(rng, shape, dtype), [7])


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("name", STREAMING_CASES)
@pytest.mark.cpu_only
def test_results_larger_than_the_cache(rng, name, offset):
    shape, index = STREAMING_CASES[name]
    verify(rng.random(selected_shape(shape, index), FLOAT32), shape, index, Storage(offset=offset), None, [2])


@pytest.mark.parametrize(
    ("dy", "shape", "index", "dx"),
    [
        ([5], (2,), np.s_[::-2], [0, 5]),
        ([1, 2, 3], (3,), np.s_[-100:100], [1, 2, 3]),
        ([1, 2, 3], (3,), np.s_[2**70 : -(2**70) : -1], [3, 2, 1]),
        ([7], (3,), np.s_[1 :: 2**62], [0, 7, 0]),
        ([7], (3,), np.s_[1 :: -(2**70)], [0, 7, 0]),
        (7, (3,), np.int8(-1), [0, 0, 7]),
        (7, (), (), 7),
        ([[7]], (), (None, ..., None), 7),
    ],
    ids=repr,
)
@pytest.mark.cpu_only
def test_worked_examples(dy, shape, index, dx):
    assert_equal(convgrad.slice_grad(dy, shape, index), dx)


def test_the_highest_rank_that_numpy_allows():
    shape, index = (2, 1, 1, 1, 1, 1, 1, 1) * 8, (slice(None, None, -1), 0) * 32
    dy = np.arange(1.0, 257.0).reshape(selected_shape(shape, index))
    assert_equal(convgrad.slice_grad(dy, shape, index), reference.slice_grad(dy, shape, index))


@pytest.mark.parametrize("dtype", MOVABLE_TYPES, ids=str)
def test_it_keeps_the_type_and_the_bits(instruction_set, rng, dtype):
    dy = rng.integers(0, 2 if dtype.kind == "b" else 256, 70 * dtype.itemsize, np.uint8).view(dtype)
    dx = convgrad.slice_grad(dy, (73,), np.s_[3:])
    assert dx.dtype == dtype
    assert same_bits(dx[3:].view(np.uint8), dy.view(np.uint8))


@pytest.fixture
def xs():
    return [np.ones(shape, np.float32) for shape in [(2, 3), (4,), (), (2, 3), (1, 0)]]


@pytest.mark.parametrize("index", [0, 2, -2, np.int64(1)], ids=repr)
def test_an_int_index_selects_one_array(xs, index):
    dy = np.full_like(xs[index], 5)
    gradients = convgrad.slice_array_grad(dy, xs, index)
    assert isinstance(gradients, list)
    for slot, (gradient, x) in enumerate(zip(gradients, xs, strict=True)):
        assert_equal(gradient, np.full_like(x, 5 if slot == index % len(xs) else 0))
        assert not np.shares_memory(gradient, dy)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[1:3], np.s_[::-2], np.s_[-100:100:3], np.s_[3:1]], ids=repr)
def test_a_slice_selects_a_list(xs, index):
    slots = range(len(xs))[index]
    dy = [np.full_like(xs[slot], slot + 2) for slot in slots]
    gradients = convgrad.slice_array_grad(dy, xs, index)
    for slot, (gradient, x) in enumerate(zip(gradients, xs, strict=True)):
        assert gradient.dtype == FLOAT32
        assert_equal(gradient, np.full_like(x, slot + 2 if slot in slots else 0))
        assert not any(np.shares_memory(gradient, other) for other in [*dy, *xs, *gradients[:slot]])


def test_array_gradients_keep_a_16_bit_type():
    xs = [np.ones(2, np.float16)] * 2
    assert [gradient.dtype for gradient in convgrad.slice_array_grad(xs[0], xs, 1)] == [FLOAT16] * 2


@pytest.mark.cpu_only
def test_a_part_with_as_many_axes_as_a_loop_nest_holds(rng):
    dy = rng.integers(1, 100, (2,) * 18, np.int8).T
    dx = convgrad.slice_grad(dy, (3, *dy.shape[1:]), np.s_[1:], out=np.empty((3, *dy.shape[1:]), np.int8))
    np.testing.assert_array_equal(dx, reference.slice_grad(dy, dx.shape, np.s_[1:]))
