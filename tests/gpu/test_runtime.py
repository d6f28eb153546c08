"""Errors, stream order, lifetimes, threads and the compile cache."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convgrad
from convgrad.cuda import to_device
from support.accuracy import assert_equal
from support.arrays import integers
from support.processes import python_output, start_python

pytestmark = pytest.mark.usefixtures("gpu")
NON_BLOCKING = 1


def ones(*shape, dtype=np.float32):
    return to_device(np.ones(shape, dtype))


class OnStream:
    def __init__(self, array, stream):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | {"stream": stream}


@pytest.mark.parametrize(
    "call",
    [
        lambda host, device: convgrad.conv(host, device),
        lambda host, device: convgrad.conv(device, host),
        lambda host, device: convgrad.conv(device, device, np.ones(1, "f4")),
        lambda host, device: convgrad.conv(device, device, out=host),
        lambda host, device: convgrad.conv(host, host, out=device),
        lambda host, device: convgrad.conv_grad(host, device, device),
        lambda host, device: convgrad.prelu(device, [0.5]),
        lambda host, device: convgrad.slice_array_grad(device, [device, host], 0),
        lambda host, device: convgrad.resnet_unit(device, device, convgrad.BatchNorm.identity(1), mode="infer"),
    ],
)
def test_host_and_device_arrays_do_not_mix(call):
    with pytest.raises(TypeError, match=r"(host|device) memory"):
        call(np.ones((1, 1, 1), np.float32), ones(1, 1, 1))


@pytest.mark.parametrize(("x", "w"), [("f4", "f8"), ("f2", "f4"), ("i4", "i4")])
def test_types_are_not_promoted(x, w):
    with pytest.raises(TypeError, match=r"x has type .* on the GPU"):
        convgrad.conv(ones(1, 1, 1, dtype=x), ones(1, 1, 1, dtype=w))


def test_the_shared_checks_refuse_before_anything_is_written():
    x = to_device(np.full((1, 2, 8), 77, np.float32))
    with pytest.raises(ValueError, match="out shares memory with x"):
        convgrad.conv(x[..., :5], ones(2, 2, 1), out=x[..., 3:])
    with pytest.raises(ValueError, match="out has shape"):
        convgrad.conv(ones(1, 2, 8), ones(2, 2, 2), out=x)
    assert np.all(x.get() == 77)


def test_a_full_device_is_a_memory_error():
    with pytest.raises(MemoryError, match="GPU"):
        convgrad.slice_grad(ones(1), (2**40,), np.s_[:1])
    assert_equal(convgrad.prelu(ones(2), 0.5).get(), [1, 1])


def test_no_kernel_runs_if_a_later_one_has_no_room(monkeypatch):
    def no_room(*_):
        raise MemoryError

    monkeypatch.setattr("convgrad._gpu.conv.filter_pass", no_room)
    dx = to_device(np.full((1, 1, 3), 77, np.float32))
    with pytest.raises(MemoryError):
        convgrad.conv_grad(ones(1, 1, 3), ones(1, 1, 1), ones(1, 1, 3), out=(dx, None))
    assert np.all(dx.get() == 77)


def test_unused_memory_is_given_back_when_the_device_is_full(emulator):
    from convgrad._gpu.runtime.device import open_device
    from convgrad._gpu.runtime.memory import Pool

    pool = Pool(limit=2**62)
    with open_device():
        sizes = [pool.allocate(size * 2**30)._size for size in (40, 41)]
        pool._limit = 0
        pool.allocate(1)
    assert sizes == [40 * 2**30, 41 * 2**30]


@pytest.mark.parametrize("names_its_stream", [True, False])
def test_a_call_waits_for_the_producer(context, names_its_stream):
    from pycuda import driver

    stream, x, values = driver.Stream(NON_BLOCKING), ones(1000), to_device(np.full(1000, -4, np.float32))
    slope = to_device(np.float32([0.5]))
    driver.memcpy_dtod_async(x.gpudata, values.gpudata, x.nbytes, stream)
    y = convgrad.prelu(OnStream(x, stream.handle if names_its_stream else None), slope)
    assert np.all(y.get() == -2)


def test_a_consumer_on_another_stream_waits_for_the_result(context):
    from pycuda import driver

    stream, seen = driver.Stream(NON_BLOCKING), ones(1000)
    y = convgrad.prelu(to_device(np.full(1000, -4, np.float32)), 0.5)
    y.__dlpack__(stream=stream.handle)
    driver.memcpy_dtod_async(seen.gpudata, y.gpudata, y.nbytes, stream)
    stream.synchronize()
    assert np.all(seen.get() == -2)


def test_a_foreign_array_that_is_written_is_finished_on_return(context):
    from pycuda import driver

    stream, seen, bn = driver.Stream(NON_BLOCKING), ones(1), convgrad.BatchNorm.identity(1, device="cuda")
    mean, bn.mean = bn.mean, OnStream(bn.mean, stream.handle)
    convgrad.resnet_unit(to_device(np.float32([[[10, 30]]])), ones(1, 1, 1), bn)
    driver.memcpy_dtod_async(seen.gpudata, mean.gpudata, mean.nbytes, stream)
    stream.synchronize()
    assert seen.get() == pytest.approx([2])


def test_a_call_does_not_wait_for_its_own_work_and_holds_its_operands(emulator, context):
    from pycuda import driver

    x, slope = OnStream(ones(5), 1), to_device(np.float32([0.5]))
    alive, y = weakref.ref(x), convgrad.prelu(x, slope)
    del x
    gc.collect()
    assert not driver.Stream().is_done()
    assert alive() is not None
    assert np.all(y.get() == 1)
    assert alive() is None


def test_calls_from_many_threads(rng):
    host = integers(rng, (2, 3, 9))
    x = to_device(host)

    def scaled(factor):
        w = to_device(factor * np.eye(3, dtype=np.float32)[..., None])
        return convgrad.conv_grad(x, w, convgrad.conv(x, w), wrt="x")

    with ThreadPoolExecutor(8) as pool:
        for factor, result in enumerate(pool.map(scaled, range(32))):
            assert_equal(result.get(), factor**2 * host)


def test_a_process_that_used_the_gpu_from_a_thread_exits_quietly():
    process = start_python("""
        import threading, numpy as np, convgrad
        kept = []
        thread = threading.Thread(target=lambda: kept.append(convgrad.prelu(convgrad.cuda.to_device(np.ones(2)), 1)))
        thread.start()
        thread.join()
        print(kept[0].get().sum())
    """)
    assert (process.returncode, process.stdout.strip(), process.stderr) == (0, "2.0", "")


def test_an_array_of_another_context_is_refused():
    source = """
        import numpy as np, pycuda.autoinit, pycuda.gpuarray, convgrad
        try:
            convgrad.prelu(pycuda.gpuarray.to_gpu(np.ones(2)), 1)
        except TypeError as error:
            print(error)
    """
    assert "pycuda.autoprimaryctx" in python_output(source)


ONE_CALL = """
    import numpy as np, convgrad
    {}
    print(convgrad.slice_grad(convgrad.cuda.to_device(np.float32([5])), (2,), np.s_[1:]).get())
"""


def test_processes_share_a_cache_of_only_what_they_needed(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        outputs = pool.map(lambda _: python_output(ONE_CALL.format(""), XDG_CACHE_HOME=str(tmp_path)), range(3))
    assert set(outputs) == {"[0. 5.]"}
    assert [path.suffix for path in (tmp_path / "convgrad").iterdir()] == [".cubin"]
    without_compiling = ONE_CALL.format("import pycuda.compiler; del pycuda.compiler.compile")
    assert python_output(without_compiling, XDG_CACHE_HOME=str(tmp_path)) == "[0. 5.]"


def test_a_cache_that_cannot_be_written_is_no_error():
    assert python_output(ONE_CALL.format(""), XDG_CACHE_HOME="/dev/null") == "[0. 5.]"
