"""Errors, plans, threads and the compile cache."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convgrad
from convgrad.cuda import to_device
from support.accuracy import assert_equal
from support.arrays import integers
from support.gpu_cases import ones
from support.processes import python_output, start_python

pytestmark = pytest.mark.usefixtures("gpu")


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


def test_complex_numbers_are_refused():
    with pytest.raises(TypeError, match="the GPU has no complex numbers"):
        convgrad.conv(ones(1, 1, 1, dtype="c8"), ones(1, 1, 1))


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


def test_a_plan_is_made_once_and_serves_other_arrays(launched, rng):
    for turn in range(3):
        x, w, dy = (integers(rng, shape) for shape in ((2, 9, 7), (8, 9, 1), (2, 8, 7)))
        dx, dw = convgrad.conv_grad(*map(to_device, (x, w, dy)))
        assert_equal(dx.get(), np.einsum("nko,kc->nco", dy, w[..., 0]))
        assert_equal(dw.get()[..., 0], np.einsum("nko,nco->kc", dy, x))
        assert bool(launched) == (turn == 0)
        launched.clear()


def test_a_plan_does_not_serve_another_alignment_or_one_array_in_two_places(rng):
    host = integers(rng, 64)
    values, slope = to_device(host), to_device(np.float32([2]))
    first = values[:8]
    for x, dy, start in (first, first, 0), (first, values[16:24], 16), (first, values[17:25], 17):
        dx = convgrad.prelu_grad(x, slope, dy, wrt="x")
        assert_equal(dx.get(), np.where(host[:8] > 0, 1, 2) * host[start : start + 8])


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


def test_the_variants_of_a_call_are_compiled_side_by_side(monkeypatch):
    from convgrad._gpu.runtime import compiler
    from convgrad._gpu.runtime.device import open_device

    both, cubin_of = threading.Barrier(2, timeout=60), compiler._cubin_of

    def once_both_have_begun(*variant):
        both.wait()
        return cubin_of(*variant)

    monkeypatch.setattr(open_device(), "_modules", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(compiler, "_cubin_of", once_both_have_begun)
    assert_equal(convgrad.prelu_grad(to_device(np.float32([-2, -3])), 0.5, ones(2), wrt="alpha").get(), -5)


def test_a_thread_that_outlives_the_main_one_can_compile():
    source = """
        import threading, numpy as np, convgrad
        x = convgrad.cuda.to_device(np.ones(2))
        convgrad.prelu(x, 1)

        def late():
            threading.main_thread().join()
            print(convgrad.slice_grad(x, (3,), np.s_[1:]).get())

        threading.Thread(target=late).start()
    """
    assert python_output(source) == "[0. 1. 1.]"
