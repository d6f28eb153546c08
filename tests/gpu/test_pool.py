"""The pool, and memory from the caller's allocator. The emulated GPU has 64 GiB, which cost nothing until written."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convgrad
from convgrad.cuda import empty_cache, to_device
from support.accuracy import assert_equal
from support.arrays import integers
from support.gpu_cases import filled, ones
from support.graphs import Graph
from support.processes import start_python
from support.producers import DLPackOnly

pytestmark = pytest.mark.usefixtures("context")
GIB = 2**30
LIMIT = 8 * GIB


def unwritten(size):
    from convgrad._gpu.array import DeviceArray
    from convgrad._gpu.runtime.device import open_device

    return DeviceArray._new(open_device(), (size,), np.dtype(np.uint8))


@pytest.mark.parametrize("sizes", [[48], [4] * 12, [1, 2, 3, 5, 7, 9, 10, 11]], ids=repr)
def test_dropped_memory_is_kept_only_up_to_the_limit(used_bytes, sizes):
    arrays = [unwritten(size * GIB) for size in sizes]
    assert used_bytes() == 48 * GIB
    del arrays
    assert used_bytes() <= LIMIT
    empty_cache()
    assert used_bytes() == 0


def test_the_sizes_in_use_push_out_those_that_are_not(used_bytes):
    unwritten(7 * GIB)
    unwritten(3 * GIB)
    assert used_bytes() == 3 * GIB
    again = unwritten(3 * GIB)
    assert used_bytes() == again.nbytes


def test_unused_memory_is_given_back_when_the_device_is_full(used_bytes):
    unwritten(7 * GIB)
    large = unwritten(60 * GIB)
    assert used_bytes() == large.nbytes


def test_dropping_memory_does_not_spoil_a_capture(used_bytes, side):
    large = unwritten(48 * GIB)
    with Graph().captured_on(side):
        del large
    assert used_bytes() == 0


def test_emptying_keeps_live_arrays_and_lets_go_of_finished_operands(side):
    x = filled(-4)
    alive = weakref.ref(x)
    with convgrad.cuda.stream(side):
        y = convgrad.prelu(DLPackOnly(x), 0.5)
    del x
    empty_cache()
    assert alive() is None
    assert np.all(y.get() == -2)


def test_threads_that_drop_arrays_in_circles_keep_the_books(used_bytes):
    def churn(seed):
        for size in np.random.default_rng(seed).integers(1, 5, 200):
            circle = [unwritten(int(size) * GIB // 8)]
            circle.append(circle)
            if size == 1:
                gc.collect(0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    gc.collect()
    assert 0 < used_bytes() <= LIMIT
    empty_cache()
    assert used_bytes() == 0


def test_a_process_ends_quietly_with_a_graph_and_more_than_the_limit(emulator):
    process = start_python("""
        import numpy as np, pycuda.autoprimaryctx, convgrad
        from support.graphs import Graph, new_stream
        x, stream = convgrad.cuda.to_device(np.ones(2)), new_stream()
        large = x._new(x._device, (2**31,), x.dtype)
        with Graph().captured_on(stream) as graph, convgrad.cuda.stream(stream):
            y = convgrad.prelu(x, 1)
    """)
    assert (process.returncode, process.stderr) == (0, "")


class Arena:
    """An allocator that never frees, and so is ordered by every stream."""

    def __init__(self):
        self.memory, self.given = unwritten(2**20), 0

    def __call__(self, size):
        start, self.given = self.given, self.given + -(-size // 256) * 256
        return self.memory[start : start + size]


def test_results_and_scratch_come_from_the_allocator(used_bytes, side, rng):
    x, w, dy = (integers(rng, shape) for shape in ((2, 9, 7), (8, 9, 1), (2, 8, 7)))
    operands, arena = [to_device(array) for array in (x, w, dy)], Arena()
    before = used_bytes()
    with convgrad.cuda.stream(side, allocator=arena):
        dx, dw = convgrad.conv_grad(*operands)
    assert used_bytes() == before
    assert arena.given > dx.nbytes + dw.nbytes + 512
    assert_equal(dx.get(), np.einsum("nko,kc->nco", dy, w[..., 0]))
    assert_equal(dw.get()[..., 0], np.einsum("nko,nco->kc", dy, x))


def test_with_an_allocator_no_operand_is_held(side):
    x = filled(-4)
    view = x[:]
    alive = weakref.ref(view)
    with convgrad.cuda.stream(side, allocator=Arena()):
        y = convgrad.prelu(DLPackOnly(view), 0.5)
    del view
    assert alive() is None
    assert np.all(y.get() == -2)


@pytest.mark.parametrize("part", [np.s_[:31], np.s_[4:]], ids=["small", "misaligned"])
def test_unfit_memory_from_an_allocator_is_refused(part):
    x, slope, memory = ones(8), ones(1), unwritten(64)[part]
    with convgrad.cuda.stream(0, allocator=lambda _: memory), pytest.raises(ValueError, match="allocator gave"):
        convgrad.prelu(x, slope)
