"""The kinds of array that are accepted, and the type of the result."""

import ctypes
from itertools import product

import numpy as np
import pytest

import convgrad
from support import reference
from support.accuracy import assert_equal
from support.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOAT_TYPES, HALF_TYPES, integers
from support.producers import DLPackOnly, OldDLPackOnly


class BFloat16DLPack(DLPackOnly):
    """NumPy cannot export bfloat16, so this exports uint16 and changes the tensor's type code."""

    BFLOAT_CODE = 4
    CODE_OFFSET = 20

    def __dlpack__(self, **options):
        capsule = self.array.view(np.uint16).__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + self.CODE_OFFSET).value = self.BFLOAT_CODE
        return capsule


class ArrayMethodOnly:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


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
