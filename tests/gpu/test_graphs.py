"""Calls in CUDA graphs. No test waits for a replay itself: the emulator puts it off, so convgrad has to."""

from contextlib import contextmanager

import numpy as np
import pytest

import convgrad
from convgrad.cuda import to_device
from support.accuracy import same_bits
from support.arrays import normals
from support.gpu_cases import filled, ones
from support.graphs import Graph, new_stream
from support.producers import DLPackOnly


@pytest.fixture
def capturing(side):
    """Captures a block's calls on `side`, and gives the graph."""
    from pycuda import driver

    convgrad.prelu(filled(1), 0.5)  # compiles it

    @contextmanager
    def block():
        driver.Context.synchronize()
        with Graph().captured_on(side) as graph, convgrad.cuda.stream(side):
            yield graph

    return block


def on_another_stream(y):
    with convgrad.cuda.stream(new_stream()):
        return convgrad.prelu(y, 1).get()


def by_interface(y):
    interface = y.__cuda_array_interface__
    return convgrad.prelu(type("Named", (), {"__cuda_array_interface__": interface})(), 1).get()


READERS = {
    "get": lambda y: y.get(),
    "get into": lambda y: y.get(np.empty(y.shape, y.dtype)),
    "view": lambda y: y[::2].get(),
    "call": lambda y: convgrad.prelu(y, 1).get(),
    "call on a stream": on_another_stream,
    "DLPack": lambda y: convgrad.prelu(DLPackOnly(y), 1).get(),
    "interface": by_interface,
}
WRITERS = {
    "set": lambda x, value: x.set(np.full(x.shape, value, x.dtype)),
    "call": lambda x, value: convgrad.prelu(filled(value), 1, out=x),
}


@pytest.mark.parametrize("elsewhere", [False, True], ids=["on its own stream", "on another"])
@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("read", READERS)
def test_each_replay_is_seen(capturing, side, read, write, elsewhere):
    x, stream, seen = filled(0), new_stream() if elsewhere else side, []
    with capturing() as graph:
        y = convgrad.prelu(x, 0.5)
    for value in -4, -8, -16:
        WRITERS[write](x, value)
        graph.launch(stream)
        seen.append(set(READERS[read](y)))
    assert seen == [{-2}, {-4}, {-8}]


@pytest.mark.parametrize("write", WRITERS)
def test_a_write_waits_for_a_replay_that_reads(capturing, side, write):
    x = filled(-4)
    with capturing() as graph:
        y = convgrad.prelu(x, 0.5)
    for value in -8, -16:
        graph.launch(side)
        WRITERS[write](x, value)
        assert np.all(x.get() == value)
        assert np.all(y.get() == value / 4)


def test_a_replay_does_not_overtake_a_call_that_reads_its_result(capturing, side):
    counter = filled(-16)
    with capturing() as graph:
        convgrad.prelu(counter, 0.5, out=counter)
    copies = []
    for _ in range(3):
        graph.launch(side)
        copies.append(counter.copy())
    assert [copy.get()[0] for copy in copies] == [-8, -4, -2]


def test_a_foreign_array_that_a_graph_writes_is_seen(capturing, side):
    x, y = filled(0), to_device(DLPackOnly(filled(0)))
    with capturing() as graph:
        convgrad.prelu(x, 0.5, out=y)
    for value in -4, -8:
        WRITERS["set"](x, value)
        graph.launch(side)
        assert np.all(y.get() == value / 2)


def test_reading_what_a_graph_only_reads_waits_for_nothing(emulator, capturing, side):
    x = filled(-4)
    with capturing() as graph:
        convgrad.prelu(x, 0.5)
    graph.launch(side)
    convgrad.prelu(x, 0.25)
    assert not side.is_done()


def test_a_graph_replays_a_training_step(capturing, side, rng):
    x, w = to_device(normals(rng, (2, 3, 6, 5))), to_device(normals(rng, (9, 3, 3, 3)))
    bn = convgrad.BatchNorm.identity(9, device="cuda")

    def step():
        y, saved = convgrad.resnet_unit(DLPackOnly(x), w, bn, act="silu")
        return convgrad.resnet_unit_grad(saved, convgrad.prelu(y, 0.5), wrt="w")

    step()
    with capturing() as graph:
        captured = step()
    for _ in range(3):
        x.set(normals(rng, x.shape))
        expected = step().get()
        with convgrad.cuda.stream(side):
            bystanders = [convgrad.slice_grad(ones(1), (2, 9, 4, 3), np.s_[0, 0, 0, :1]) for _ in range(4)]
        graph.launch(side)
        assert same_bits(captured.get(), expected)
        assert [each.get().sum() for each in bystanders] == [1] * 4


def test_a_graph_keeps_its_arrays_and_scratch_until_it_is_destroyed(used_bytes, capturing, side):
    x = filled(-4)
    convgrad.prelu_grad(x, 0.5, x, wrt="alpha")
    convgrad.cuda.empty_cache()
    before = used_bytes()
    for _ in range(3):
        with capturing() as graph:
            y = convgrad.prelu(x, 0.5)
            convgrad.prelu_grad(y, 0.5, DLPackOnly(x), wrt="alpha")
            del y
        convgrad.cuda.empty_cache()
        assert used_bytes() >= before + x.nbytes
        graph.launch(side)
        graph.destroy()
        convgrad.cuda.empty_cache()
        assert used_bytes() == before


def test_a_destroyed_graph_keeps_its_arrays_until_its_launch_is_done(capturing, side):
    result = filled(0)
    x = filled(-4)
    with capturing() as graph:
        convgrad.prelu(DLPackOnly(x), 0.5, out=result)
    graph.launch(side)
    graph.destroy()
    del x
    others = [filled(100) for _ in range(40)]
    assert np.all(result.get() == -2)
    assert np.all(others[-1].get() == 100)


def test_the_memory_of_destroyed_graphs_is_used_again(emulator, capturing):
    x, addresses = filled(-4), set()
    for _ in range(20):
        with capturing() as graph:
            addresses.add(convgrad.prelu(x, 0.5).gpudata)
        graph.destroy()
    assert len(addresses) == 1


def test_a_refused_call_leaves_the_graph_no_memory_of_others(capturing, side):
    x, wrong = filled(-4), ones(3)
    with capturing() as graph, pytest.raises(ValueError, match="out has shape"):
        convgrad.prelu(x, 0.5, out=wrong)
    seven = to_device(np.float64([7]))
    with convgrad.cuda.stream(side):
        sevens = [seven.copy() for _ in range(20)]
    graph.launch(side)
    side.synchronize()
    assert {each.get()[0] for each in sevens} == {7}
