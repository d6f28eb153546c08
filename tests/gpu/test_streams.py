"""Order between streams. The emulator puts work off, so a missing wait gives wrong values."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import convgrad
from convgrad.cuda import to_device
from support.gpu_cases import filled, ones
from support.graphs import new_stream
from support.producers import DLPackOnly

pytestmark = pytest.mark.usefixtures("context")


def copy_on(stream, source, target):
    from pycuda import driver

    driver.memcpy_dtod_async(target.gpudata, source.gpudata, source.nbytes, stream)


class OnStream:
    def __init__(self, array, stream):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | {"stream": stream}


@pytest.mark.parametrize("names_its_stream", [True, False])
def test_a_call_waits_for_the_producer(context, names_its_stream):
    from pycuda import driver

    stream, x, values = new_stream(), ones(1000), to_device(np.full(1000, -4, np.float32))
    slope = to_device(np.float32([0.5]))
    driver.memcpy_dtod_async(x.gpudata, values.gpudata, x.nbytes, stream)
    y = convgrad.prelu(OnStream(x, stream.handle if names_its_stream else None), slope)
    assert np.all(y.get() == -2)


def test_a_consumer_on_another_stream_waits_for_the_result(context):
    from pycuda import driver

    stream, seen = new_stream(), ones(1000)
    y = convgrad.prelu(to_device(np.full(1000, -4, np.float32)), 0.5)
    y.__dlpack__(stream=stream.handle)
    driver.memcpy_dtod_async(seen.gpudata, y.gpudata, y.nbytes, stream)
    stream.synchronize()
    assert np.all(seen.get() == -2)


def test_a_foreign_array_that_is_written_is_finished_on_return(context):
    from pycuda import driver

    stream, seen, bn = new_stream(), ones(1), convgrad.BatchNorm.identity(1, device="cuda")
    mean, bn.mean = bn.mean, OnStream(bn.mean, stream.handle)
    convgrad.resnet_unit(to_device(np.float32([[[10, 30]]])), ones(1, 1, 1), bn)
    driver.memcpy_dtod_async(seen.gpudata, mean.gpudata, mean.nbytes, stream)
    stream.synchronize()
    assert seen.get() == pytest.approx([2])


def test_a_call_does_not_wait_for_its_own_work_and_holds_its_operands(emulator, context):
    from pycuda import driver

    x, slope = OnStream(ones(5), 1), 0.5
    alive, y = weakref.ref(x), convgrad.prelu(x, slope)
    del x
    gc.collect()
    assert not driver.Stream().is_done()
    assert alive() is not None
    assert np.all(y.get() == 1)
    assert alive() is None


def test_a_producer_that_names_its_stream_may_overwrite_its_operand_at_once(side):
    x, hundreds = filled(-4), filled(100)
    y = convgrad.prelu(OnStream(x, side.handle), 0.5)
    copy_on(side, hundreds, x)
    side.synchronize()
    assert np.all(y.get() == -2)


@pytest.mark.parametrize("lend", [lambda y, s: y.__dlpack__(stream=s.handle), lambda y, _: y.__cuda_array_interface__])
def test_memory_is_not_handed_out_while_a_consumer_reads_it(side, lend):
    x, seen, addresses = filled(1), [filled(0) for _ in range(40)], set()
    for turn, target in enumerate(seen):
        y = convgrad.prelu(filled(-1), -turn)
        y.get()
        lend(y, side)
        copy_on(side, y, target)
        addresses.add(y.gpudata)
        del y
        convgrad.prelu(x, 1).get()
    side.synchronize()
    assert [target.get()[0] for target in seen] == list(range(40))
    assert len(addresses) < 40


def test_calls_launch_on_the_chosen_stream_and_wait_for_nothing(emulator, side):
    x, y = filled(-4), filled(0)
    with convgrad.cuda.stream(side):
        convgrad.prelu(DLPackOnly(x), 0.5, out=DLPackOnly(y))
    assert not side.is_done()
    assert np.all(y.get() == 0)
    side.synchronize()
    assert np.all(y.get() == -2)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda handle: handle,
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ],
    ids=["handle", "CuPy", "PyTorch", "protocol"],
)
def test_spellings_of_a_stream(side, spelling):
    with convgrad.cuda.stream(spelling(side.handle)):
        inside = convgrad.prelu(filled(-4), 0.5)
        with convgrad.cuda.stream(spelling(0)):
            nested = convgrad.prelu(inside, 0.5)
    after = convgrad.prelu(inside, 0.5)
    assert [y.__cuda_array_interface__["stream"] for y in (inside, nested, after)] == [side.handle, 1, 1]
    assert np.all(nested.get() == -1)
    del inside, nested, after  # before their stream


def test_a_write_waits_for_readers_on_other_streams(side):
    x = filled(-4)
    with convgrad.cuda.stream(side):
        y = convgrad.prelu(x, 0.5)
    convgrad.prelu(filled(100), 1, out=x).get()
    assert np.all(y.get() == -2)


def test_a_dropped_operand_is_not_reused_under_its_reader(side):
    with convgrad.cuda.stream(side):
        y = convgrad.prelu(filled(-4), 0.5)
    others = [filled(100) for _ in range(20)]
    assert np.all(y.get() == -2)
    assert np.all(others[0].get() == 100)


def assign(array, values):
    array[...] = values


@pytest.mark.parametrize("overwrite", [lambda array, values: array.set(values), assign], ids=["set", "index"])
@pytest.mark.parametrize("from_device", [False, True])
def test_a_copy_into_an_array_waits_for_its_readers_and_for_its_source(side, overwrite, from_device):
    x, other = filled(-4), new_stream()
    with convgrad.cuda.stream(side):
        y = convgrad.prelu(x, 0.5)
    with convgrad.cuda.stream(other):
        hundreds = convgrad.prelu(filled(-100), -1)
    overwrite(x, hundreds if from_device else np.full(1000, 100, np.float32))
    assert np.all(x.get() == 100)
    assert np.all(y.get() == -2)


def test_asynchronous_copies_are_ordered_on_their_own_stream(side):
    x, sent, received = filled(0), np.full(1000, -4, np.float32), np.zeros(1000, np.float32)
    x.set_async(sent, side)
    convgrad.prelu(x, 0.5).get_async(side, received)
    side.synchronize()
    assert np.all(received == -2)
