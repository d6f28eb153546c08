"""The kinds of array that are accepted, and the type of the result."""

from collections import deque
from itertools import product

import numpy as np
import pytest

import convgrad
from support import reference
from support.accuracy import assert_equal
from support.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOAT_TYPES, HALF_TYPES, integers, misaligned
from support.producers import ArrayMethodOnly, BFloat16DLPack, DLPackOnly, Lazy, OldDLPackOnly, RocmPinned, Sharded


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def field_of_packed_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


def reversed_in_memory(array):
    return array[..., ::-1].copy()[..., ::-1]


FORMS = {
    "read-only": read_only,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "misaligned": misaligned,
    "misaligned strides": field_of_packed_records,
    "Fortran order": np.asfortranarray,
    "nested lists": np.ndarray.tolist,
    "buffer": memoryview,
    "strided buffer": lambda array: memoryview(reversed_in_memory(array)),
    "__array__": ArrayMethodOnly,
    "DLPack": DLPackOnly,
    "strided DLPack": lambda array: DLPackOnly(reversed_in_memory(array)),
    "read-only DLPack": lambda array: DLPackOnly(read_only(array)),
    "old DLPack": OldDLPackOnly,
    "ROCm's pinned memory": RocmPinned,
    "sharded over CPUs": Sharded,
    "lazy": Lazy,
    "masked nowhere": lambda array: np.ma.array(array, mask=False),
    "list of arrays": lambda array: [np.ma.array(entry, mask=False) for entry in array],
}


def unit_and_gradients(x, w, z, dy, *bn):
    y, saved = convgrad.resnet_unit(x, w, convgrad.BatchNorm(*bn), z=z, mode="frozen", eps=4)
    return y, *convgrad.resnet_unit_grad(saved, dy)


X, W, Y = (2, 3, 5), (4, 3, 2), (2, 4, 4)
# Each call with the shapes of its operands.
CALLS = {
    "conv": (convgrad.conv, [X, W, (4,)]),
    "conv_grad": (convgrad.conv_grad, [X, W, Y]),
    "conv_transpose": (lambda y, w, bias: convgrad.conv_transpose(y, w, bias=bias), [Y, W, (3,)]),
    "vol2col": (lambda vol: convgrad.vol2col(vol, (2,)), [X]),
    "col2vol": (lambda col: convgrad.col2vol(col, (5,)), [(3, 2, 4)]),
    "slice_grad": (lambda dy: convgrad.slice_grad(dy, (4, 3, 5), np.s_[::2]), [X]),
    "slice_array_grad": (lambda dy, x: tuple(convgrad.slice_array_grad(dy, [x, x], 1)), [X, X]),
    "prelu": (convgrad.prelu, [X, (3,)]),
    "prelu_grad": (convgrad.prelu_grad, [X, (3,), X]),
    "resnet_unit": (unit_and_gradients, [X, W, Y, Y, (4,), (4,), (4,), (4,)]),
}


def assert_same_results(name, rng, dtype, form):
    call, shapes = CALLS[name]
    operands = [integers(rng, shape, dtype) for shape in shapes]
    plain, converted = (r if isinstance(r, tuple) else (r,) for r in (call(*operands), call(*map(form, operands))))
    for expected, result in zip(plain, converted, strict=True):
        assert type(result) is np.ndarray
        assert result.dtype == expected.dtype
        # Another memory order is another call, which may round differently.
        np.testing.assert_allclose(result.astype(float), expected.astype(float), 1e-13, 1e-13, equal_nan=False)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CALLS)
def test_forms_of_input(rng, name, form):
    if form == "read-only DLPack" and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("NumPy before 2.1 cannot export a read-only array")
    assert_same_results(name, rng, FLOAT64, FORMS[form])


@pytest.mark.parametrize("name", CALLS)
def test_bfloat16_through_dlpack(rng, name):
    assert_same_results(name, rng, BFLOAT16, BFloat16DLPack)


def test_the_arrays_in_a_list_are_read_like_any_other():
    image = BFloat16DLPack(np.ones((1, 2), BFLOAT16))
    y = convgrad.conv([image, image], np.ones((1, 1, 1), BFLOAT16))
    assert y.dtype == BFLOAT16
    assert_equal(y, np.ones((2, 1, 2)))


def test_a_list_that_holds_itself():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="x is a list"):
        convgrad.prelu(endless, 0.5)


def test_shards_on_gpus_are_not_fetched():
    with pytest.raises(TypeError, match=r"x .* sharded"):
        convgrad.prelu(Sharded(np.ones(2), "gpu"), 0.5)


def test_asarray_gives_the_operands_own_type_and_memory():
    for array, form in (np.ones((2, 3), BFLOAT16), BFloat16DLPack), (np.ones(3, ">i2")[::-1], np.ma.array):
        result = convgrad.asarray(form(array))
        assert (type(result), result.dtype, result.strides) == (np.ndarray, array.dtype, array.strides)
        assert np.shares_memory(result, array)
    with pytest.raises(TypeError, match="labels has type <U1"):
        convgrad.asarray(np.array(["a"]), "labels")


MASKED_FORMS = {
    "masked array": lambda masked: masked,
    "list": list,
    "deque": deque,
    "__array__": ArrayMethodOnly,
    "list of __array__": lambda masked: [ArrayMethodOnly(masked[row, ...]) for row in range(len(masked))],
    "lazy": Lazy,
}


def masked_ones(shape):
    array = np.ma.ones(shape)
    array[(-1,) * array.ndim] = np.ma.masked
    return array


@pytest.mark.parametrize("form", MASKED_FORMS)
@pytest.mark.parametrize("name", CALLS)
def test_a_masked_element_in_any_operand_is_refused(name, form):
    call, shapes = CALLS[name]
    for place, shape in enumerate(shapes):
        operands = list(map(np.ones, shapes))
        operands[place] = MASKED_FORMS[form](masked_ones(shape))
        with pytest.raises(ValueError, match="filled"):
            call(*operands)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: convgrad.conv(np.ma.masked_equal([[[1, -9999, 3]]], -9999), [[[1, 1, 1]]]),
        lambda x: convgrad.conv([[[1, np.ma.masked, 3]]], [[[1, 1, 1]]]),
        lambda x: convgrad.prelu(x, np.ma.masked),
        lambda x: convgrad.prelu(x, 0.5, out=masked_ones(x.shape)),
        lambda x: convgrad.resnet_unit(x, x, convgrad.BatchNorm([1], [0], masked_ones(1), np.ones(1)), padding=1),
        lambda x: convgrad.phi.conv2d_grad(x, masked_ones(x.shape), x[..., :1], 1, 0, "VALID", 1, 1, "NCHW"),
        lambda x: convgrad.phi.prelu_grad(x, masked_ones(1), x, "NCHW", "all"),
    ],
)
def test_masks_elsewhere(call):
    with pytest.raises(ValueError, match="filled"):
        call(np.ones((1, 1, 1, 2)))


class Copying(ArrayMethodOnly):
    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


class CopyingDLPack(DLPackOnly):
    def __dlpack__(self, **options):
        return self.array.copy().__dlpack__(**options)


class MappedOnDemand:
    def __init__(self, path, mode):
        self.path, self.mode = path, mode

    def __array__(self, dtype=None, copy=None):
        return np.asarray(np.load(self.path, mmap_mode=self.mode))


@pytest.mark.parametrize("form", [Copying, CopyingDLPack, Lazy])
def test_what_would_not_see_the_write_is_refused(form):
    x, dx, var = np.ones((2, 1, 2)), np.zeros((2, 1, 2)), np.zeros(1)
    for named, call in {
        "out": lambda: convgrad.conv(x, x[:1, :, :1], out=form(dx)),
        'out for "alpha"': lambda: convgrad.prelu_grad(x, [0.5], x, out=(dx, form(var))),
        "bn.mean": lambda: convgrad.resnet_unit(x, x[:1], convgrad.BatchNorm([1], [0], form(np.zeros(1)), var)),
        "col": lambda: convgrad.phi.vol2col(x[None], 1, 1, 0, form(np.zeros((1, 1, 1, 1, 2, 1, 2)))),
    }.items():
        with pytest.raises(TypeError, match=f"{named} .* would not see the write"):
            call()
    assert not dx.any()
    assert not var.any()


@pytest.mark.parametrize("form", [ArrayMethodOnly, DLPackOnly, OldDLPackOnly, RocmPinned, memoryview, np.ma.array])
@pytest.mark.parametrize("length", [0, 3])
def test_what_sees_the_write_serves_as_out(form, length):
    array = np.zeros(length)
    out = form(array)
    assert convgrad.prelu(np.full(length, -4.0), 0.5, out=out) is out
    assert array.tolist() == [-2] * length


def test_a_file_that_is_mapped_on_demand_serves_as_out_unless_privately(tmp_path):
    np.save(path := tmp_path / "y.npy", np.zeros(2))
    with pytest.raises(TypeError, match="would not see the write"):
        convgrad.prelu([1.0, -4.0], 0.5, out=MappedOnDemand(path, "c"))
    convgrad.prelu([1.0, -4.0], 0.5, out=MappedOnDemand(path, "r+"))
    assert np.load(path).tolist() == [1, -2]


@pytest.mark.parametrize("dtype", ["f4", ">f4", "i1"])
def test_an_empty_batch_expands_nothing_that_is_broadcast(dtype):
    many = 2**46  # more than any address space holds
    x, y = np.ones((0, 1, 1), np.float32), np.ones((0, many, 1), np.float32)
    vector = np.broadcast_to(np.ones(1, dtype), many)
    w, bn = vector[:, None, None], convgrad.BatchNorm(*[vector] * 4)
    assert convgrad.conv(x, w, vector).shape == y.shape
    assert convgrad.conv_transpose(x, w.swapaxes(0, 1), bias=vector).shape == y.shape
    assert convgrad.conv_grad(x, w, y, wrt="x").shape == x.shape
    assert convgrad.prelu(y, vector).shape == convgrad.prelu_grad(y, vector, y, wrt="x").shape == y.shape
    assert convgrad.resnet_unit(x, w, bn, mode="infer")[0].shape == y.shape


@pytest.mark.parametrize("name", CALLS)
def test_broadcast_input_that_is_converted(rng, name):
    call, shapes = CALLS[name]
    rows = [rng.integers(1, 5, shape[-1]).astype(">f8") for shape in shapes]
    operands = [np.broadcast_to(row, shape) for row, shape in zip(rows, shapes, strict=True)]
    results = call(*operands), call(*[np.array(operand, FLOAT64, order="C") for operand in operands])
    for result, expected in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        np.testing.assert_allclose(result, expected, 1e-13, 1e-13, equal_nan=False)


@pytest.mark.parametrize("name", CALLS)
def test_memory_mapped_input(rng, tmp_path, name):
    def mapped(array):
        path = tmp_path / f"{id(array)}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    assert_same_results(name, rng, FLOAT32, mapped)


def test_memory_mapped_out(rng, tmp_path):
    x, w = integers(rng, X), integers(rng, W)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, Y)
    assert convgrad.conv(x, w, out=out, algorithm="direct") is out
    out.flush()
    assert_equal(np.load(tmp_path / "y.npy"), reference.conv(x, w))


def test_one_array_may_be_several_inputs(rng):
    x = integers(rng, (3, 3, 1))
    dx, dw = convgrad.conv_grad(x, x, x, algorithm="direct")
    assert_equal(dx, reference.conv_dx(x.shape, x, x))
    assert_equal(dw, reference.conv_dw(x, x.shape, x))


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (FLOAT32, FLOAT64, FLOAT64),
        (FLOAT16, FLOAT32, FLOAT32),
        (FLOAT16, FLOAT64, FLOAT64),
        (BFLOAT16, FLOAT32, FLOAT32),
        (np.int8, FLOAT16, FLOAT16),
        (np.int16, FLOAT16, FLOAT32),
        (np.int16, FLOAT32, FLOAT32),
        (np.int32, FLOAT32, FLOAT64),
        (np.int8, np.int8, FLOAT64),
        (np.uint8, np.int64, FLOAT64),
        (">f4", ">f2", FLOAT32),
    ],
    ids=lambda dtype: str(np.dtype(dtype)),
)
def test_promotion(rng, first, second, result):
    for a, b in [(first, second), (second, first)]:
        x, w, dy = (rng.integers(0, 4, shape).astype(dtype) for shape, dtype in [(X, a), (W, b), (Y, a)])
        y = convgrad.conv(x, w, algorithm="direct")
        assert_equal(y, reference.conv(x, w))
        others = [
            *convgrad.conv_grad(x, w, dy),
            *convgrad.conv_grad(x, w.astype(a), dy.astype(b)),
            convgrad.conv_transpose(dy, w),
            convgrad.prelu_grad(x, 0.5, x.astype(b), wrt="x"),
            convgrad.resnet_unit(x, w, convgrad.BatchNorm.identity(4))[0],
            convgrad.resnet_unit(x, w.astype(a), convgrad.BatchNorm.identity(4), z=dy.astype(b))[0],
        ]
        assert {array.dtype for array in [y, *others]} == {result}


@pytest.mark.parametrize(("dtype", "parameter_type"), list(product(FLOAT_TYPES, [*FLOAT_TYPES, np.int64])), ids=str)
def test_bias_and_alpha_take_no_part_in_promotion(rng, dtype, parameter_type):
    x, w, bias = integers(rng, X, dtype), integers(rng, W, dtype), integers(rng, 4, parameter_type)
    y, activated = convgrad.conv(x, w, bias, algorithm="direct"), convgrad.prelu(x, bias[:3])
    assert y.dtype == activated.dtype == convgrad.conv_transpose(y, w, bias=bias[:3]).dtype == dtype
    assert_equal(y, reference.conv(x, w, bias))
    assert_equal(activated, reference.prelu(x, bias[:3, None]))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_a_float32_bias_is_not_rounded_before_it_is_added(dtype):
    x, w = np.full((1, 1, 1), -4096, dtype), np.ones((1, 1, 1), dtype)
    assert_equal(convgrad.conv(x, w, np.float32([4097])), [[[1]]])
