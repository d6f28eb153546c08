import gc

import pytest

import convgrad
from convgrad._gpu.runtime.availability import obstacle


@pytest.fixture
def gpu():
    if not convgrad.cuda.is_available():
        pytest.skip(f"needs a GPU or tests/cuda_emulator/run: {obstacle()}")
    from convgrad._gpu.runtime.calls import plans

    plans.clear()  # tests change what plans are made from
    yield
    plans.clear()


@pytest.fixture
def mirrored(gpu):
    """Calls on NumPy arrays run on the GPU."""
    from support.mirror import calls_on_the_gpu

    with calls_on_the_gpu():
        yield


@pytest.fixture
def launched(gpu, monkeypatch):
    """The launches planned so far, each as its variant with the kernel's name."""
    from convgrad._gpu.runtime.device import Device

    seen, load = [], Device.load

    def recording(device, kernels):
        seen.extend({"name": kernel.name, **dict(kernel.variant.defines)} for kernel in kernels)
        return load(device, kernels)

    monkeypatch.setattr(Device, "load", recording)
    return seen


@pytest.fixture(params=["warpgroups", "warps"])
def tensor_instructions(gpu, request, monkeypatch):
    """Hopper also has the matrix products of other GPUs, so both kinds are tested on it."""
    from convgrad._gpu.runtime.device import open_device

    if request.param == "warps":
        monkeypatch.setattr(open_device(), "has_warpgroups", False)
    elif not open_device().has_warpgroups:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def emulator(gpu):
    from support.mirror import IS_EMULATED

    if not IS_EMULATED:
        pytest.skip("needs tests/cuda_emulator/run")


@pytest.fixture
def context(gpu):
    """The primary context is current, as PyCUDA's own functions need."""
    from pycuda import driver

    driver.Device(0).retain_primary_context().push()
    yield
    driver.Context.pop()


@pytest.fixture
def side(context):
    """A stream that the default one does not wait for."""
    from support.graphs import new_stream

    return new_stream()


@pytest.fixture
def used_bytes(emulator, context):
    """Gives how much more of the GPU is in use than when the test began. On a card, other processes would count."""
    from pycuda import driver

    gc.collect()
    convgrad.cuda.empty_cache()
    free = driver.mem_get_info()[0]
    return lambda: free - driver.mem_get_info()[0]
