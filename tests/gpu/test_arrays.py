"""Device arrays: convgrad's own, and other libraries'."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import convgrad
from convgrad.cuda import to_device
from support.accuracy import assert_equal, same_bits
from support.arrays import BFLOAT16, FLOAT_TYPES, LAST, MOVABLE_TYPES, Storage, integers
from support.producers import DLPackOnly, OldDLPackOnly

pytestmark = pytest.mark.usefixtures("gpu")


class ByInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def by_pycuda(array):
    from pycuda.gpuarray import GPUArray

    with array._device:
        return GPUArray(array.shape, array.dtype, gpudata=array.gpudata, strides=array.strides, base=array)


@pytest.mark.parametrize("storage", [Storage(), Storage(LAST), Storage(LAST, steps=(-1, 2), margin=1)], ids=repr)
@pytest.mark.parametrize("dtype", MOVABLE_TYPES, ids=str)
def test_the_round_trip_keeps_type_values_and_order(rng, dtype, storage):
    from pycuda.gpuarray import GPUArray

    host = storage.place(rng.integers(0, 100, (2, 3, 4, 5)).astype(dtype))
    device = to_device(host)
    assert isinstance(device, GPUArray)
    assert same_bits(device.get(), host)
    assert device.strides == device.get().strides == host.copy(order="K").strides


@pytest.mark.parametrize("index", [1, np.s_[::-1, 1::2], np.s_[..., None, -1], (1, 2, 3), np.s_[:, 2:2]], ids=repr)
def test_views_and_copies(rng, index):
    host = integers(rng, (3, 4, 5))
    view, expected = to_device(host)[index], host[index]
    assert_equal(view.get(), expected)
    assert_equal(view.T.get(), expected.T)
    assert_equal(view.T.reshape(-1).get(), expected.T.reshape(-1))
    for duplicate in view.copy(), copy.deepcopy(view), pickle.loads(pickle.dumps(view)):
        assert type(duplicate) is type(view)
        assert_equal(duplicate.get(), expected)


def test_pycuda_arithmetic_on_results(context):
    w = to_device(np.float32([1, 2, 3]))
    w -= 0.5 * convgrad.prelu(to_device(np.float32([-4, 0, 4])), 0.5)
    assert_equal(convgrad.prelu(w + w, 1).get(), [4, 4, 2])


def test_numpy_does_not_copy_silently():
    with pytest.raises(TypeError, match="get"):
        np.asarray(to_device(np.ones(3)))


@pytest.mark.parametrize("foreign", [DLPackOnly, OldDLPackOnly, ByInterface, by_pycuda])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_foreign_arrays_are_read_and_written_in_place(rng, dtype, foreign):
    host = integers(rng, (4, 6), dtype)
    x, y = to_device(host), to_device(np.zeros_like(host))
    out = foreign(y[:, ::2])
    if dtype == BFLOAT16 and foreign is ByInterface:
        with pytest.raises(TypeError, match="x has type"):
            convgrad.prelu(foreign(x), 2)
        return
    assert convgrad.prelu(foreign(x.T[::2].T), 2, out=out) is out
    assert_equal(y.get()[:, ::2], np.where(host > 0, host, 2 * host)[:, ::2])
    assert not y.get()[:, 1::2].any()


@pytest.mark.parametrize(("dtype", "lead"), [(">f4", 0), ("<f4", 1), (">f8", 3), (">c8", 0)])
def test_byte_swapped_and_misaligned_input_is_converted_and_such_an_out_refused(dtype, lead):
    host = np.arange(6).astype(dtype) * (1 - 2j if "c" in dtype else 1)
    raw = to_device(np.concatenate([np.zeros(lead, np.uint8), host.astype(dtype).view(np.uint8)]))
    odd = ByInterface(raw[lead:], shape=(6,), strides=None, typestr=dtype)
    result = convgrad.slice_grad(odd, (6,), ...)
    assert_equal(result.get(), host)
    with pytest.raises(ValueError, match=r"out is (byte-swapped|misaligned)"):
        convgrad.slice_grad(result, (6,), ..., out=odd)


def test_a_read_only_out_is_refused():
    x = to_device(np.ones(3))
    with pytest.raises(ValueError, match="out is read-only"):
        convgrad.prelu(x, 0.5, out=ByInterface(x, data=(x.gpudata, True)))


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_keeps_its_array_until_it_goes(max_version):
    array = to_device(np.ones(3))
    capsule, alive = array.__dlpack__(max_version=max_version), weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None
    del capsule
    assert alive() is None


def test_torch_in_both_directions():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    for dtype in torch.float32, torch.bfloat16:
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randint(-3, 4, (64, 16, 40, 40), device="cuda").to(dtype, memory_format=torch.channels_last)
            w = torch.ones(8, 16, 1, 1, device="cuda", dtype=dtype)
            y = torch.from_dlpack(convgrad.conv(x[:, :, ::2], w))
            assert y.dtype == dtype
            assert torch.equal(y, x[:, :, ::2].sum(1, keepdim=True).expand_as(y))


def test_a_negative_stride_that_was_divided_without_its_sign():
    """CuPy's DLPack gives such strides."""
    x = to_device(np.arange(12, dtype="f4").reshape(3, 4))[::-1]
    assert_equal(convgrad.prelu(ByInterface(x, strides=(2**64 - 16, 4)), 0.5).get(), x.get())


def test_cupy_in_both_directions():
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(-6, 6, dtype="f4").reshape(3, 4)[::-1, 1:]
    y = convgrad.prelu(x, 0.5)
    for taken in cupy.from_dlpack(y), cupy.asarray(y):
        assert cupy.array_equal(taken, cupy.where(x > 0, x, x / 2))
