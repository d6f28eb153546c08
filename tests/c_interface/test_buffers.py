"""Tensors from Py_buffers."""

import array
import ctypes as c
from contextlib import contextmanager

import numpy as np
import pytest

from support import c_table
from support.c_table import API, OK, TYPE_ERROR, VALUE_ERROR, sized, tensor

SIMPLE, ND, STRIDES, FORMAT = 0, 0x8, 0x18, 0x4
get_buffer = c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p, c.c_int)(("PyObject_GetBuffer", c.pythonapi))
release_buffer = c.PYFUNCTYPE(None, c.c_void_p)(("PyBuffer_Release", c.pythonapi))


@contextmanager
def acquired(exporter, flags):
    view = (c.c_void_p * 10)()
    get_buffer(exporter, view, flags)
    try:
        yield view
    finally:
        release_buffer(view)


def describe(exporter, flags=STRIDES | FORMAT, writable=False):
    context, result = sized(c_table.Context), c_table.Buffer()
    with acquired(exporter, flags) as view:
        return API.describe_buffer(context, view, writable, result), context.message.decode(), result


def facts(described):
    rank, dtype = described.ndim, described.dtype
    strides = described.strides[:rank] if described.strides else None
    return described.data, described.device.device_type, bytes(dtype), described.shape[:rank], strides or None


@pytest.mark.parametrize("dtype", "?bBhHiIlLqQefdFD")
@pytest.mark.parametrize("index", [np.s_[...], np.s_[::-2, 1:, ::3], np.s_[1, 2, 3, ...]], ids=str)
def test_numpy_arrays(dtype, index):
    view = np.zeros((4, 5, 6), dtype)[index]
    status, _, result = describe(view, writable=True)
    assert status == OK
    assert facts(result.tensor) == facts(tensor(view))


def test_other_exporters():
    for exporter in (array.array("f", [1, 2, 3]), (c.c_double * 3 * 2)(), bytearray(5)):
        status, _, result = describe(exporter)
        assert status == OK
        assert facts(result.tensor)[:4] == facts(tensor(np.asarray(exporter)))[:4]


def test_buffers_without_strides_or_shape():
    _, _, dense = describe(np.zeros((2, 3)), ND | FORMAT)
    assert facts(dense.tensor)[3:] == ([2, 3], None)
    _, _, flat = describe(b"abcde", SIMPLE)
    assert facts(flat.tensor)[3:] == ([5], None)
    for exporter, shape in (array.array("f", [1, 2, 3]), [3]), (np.zeros(()), []):
        status, _, result = describe(exporter, FORMAT)
        assert (status, facts(result.tensor)[3]) == (OK, shape)


def test_views_that_other_exporters_make():
    """Cython's memoryviews keep their rank without PyBUF_ND, and an array of pointers has suboffsets."""
    ndim, suboffsets, offsets = 36, 8, (c.c_ssize_t * 2)(0, -1)  # a byte and a word of Py_buffer
    context = sized(c_table.Context)
    with acquired(np.zeros((2, 3)), FORMAT) as view:
        c.c_int.from_buffer(view, ndim).value = 2
        assert API.describe_buffer(context, view, 0, c_table.Buffer()) == VALUE_ERROR
        assert b"PyBUF_ND" in context.message
    with acquired(np.zeros((2, 3)), STRIDES | FORMAT) as view:
        view[suboffsets] = c.addressof(offsets)
        assert API.describe_buffer(context, view, 0, c_table.Buffer()) == VALUE_ERROR
        assert b"suboffsets" in context.message


@pytest.mark.parametrize(
    ("exporter", "options", "status", "words"),
    [
        (np.zeros(3, ">f4"), {}, VALUE_ERROR, "byte-swapped"),
        (np.zeros(3, "f4,i1")["f0"], {}, VALUE_ERROR, "stride of 5 bytes"),
        (np.zeros(3, "f4,f4"), {}, TYPE_ERROR, "format"),
        (np.zeros(3, "S4"), {}, TYPE_ERROR, "format"),
        (np.zeros(3), {"flags": STRIDES}, TYPE_ERROR, "PyBUF_FORMAT"),
        (np.zeros((2, 3)), {"flags": FORMAT}, VALUE_ERROR, "PyBUF_ND"),
        (np.zeros(3, np.uint8), {"flags": SIMPLE}, VALUE_ERROR, "PyBUF_ND"),
        (np.zeros(0), {"flags": FORMAT}, VALUE_ERROR, "PyBUF_ND"),
        (b"abc", {"writable": True}, VALUE_ERROR, "read-only"),
    ],
)
def test_refusals(exporter, options, status, words):
    found, message, _ = describe(exporter, **options)
    assert found == status
    assert words in message


def test_null_pointers():
    assert API.describe_buffer(None, None, 0, c_table.Buffer()) == VALUE_ERROR
    with acquired(b"abc", SIMPLE) as view:
        assert API.describe_buffer(None, view, 0, None) == VALUE_ERROR
