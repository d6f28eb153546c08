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

    seen, function = [], Device.function

    def recording(device, file, name, defines, *sizes):
        seen.append({"name": name, **dict(defines)})
        return function(device, file, name, defines, *sizes)

    monkeypatch.setattr(Device, "function", recording)
    return seen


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
