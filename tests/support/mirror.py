"""With --device=cuda, the operation tests' calls run on the GPU, although their arrays are NumPy's.

Each buffer that an argument is a view of goes to the device whole, and comes back whole. So strides, alignment,
overlap and guard zones are all as the test made them.
"""

import functools
import os
import sys
from contextlib import contextmanager
from dataclasses import fields, replace

import numpy as np
import pytest

import convgrad
from convgrad.ops._saved import Saved
from convgrad.ops.normalize import SavedNorm
from support import machine

# Every other public name is taken for an operation, so a new one is mirrored unless it is listed here.
NOT_OPERATIONS = {
    *("BatchNorm", "GroupNorm", "Shortcut", "Window", "asarray", "channel_axis", "cuda", "explain", "ndimage", "phi"),
    *("get_include", "get_num_threads", "set_num_threads", "show_config", "threads"),
}
OPERATIONS = [name for name in convgrad.__all__ if name not in NOT_OPERATIONS]
ALIGNMENT = 64
IS_EMULATED = "CUDA_EMULATOR_NVCC" in os.environ


class HostSaved:
    """The saved state of a unit that ran on the GPU, with its arrays read as NumPy's."""

    def __init__(self, saved):
        self.on_device = saved

    def __reduce__(self):
        return HostSaved, (self.on_device,)

    def __getattr__(self, name):
        return Mirror().back(getattr(self.on_device, name))

    def unpack_mask(self):
        return self.on_device.unpack_mask().get()


def buffer_of(array):
    """The bytes of the ndarray that owns this one's memory."""
    owner = array
    while array is not None:
        if isinstance(array, np.ndarray):
            owner = array
        array = getattr(array, "base", None)
    return owner.transpose(np.argsort(owner.strides)[::-1]).reshape(-1).view(np.uint8)


class Mirror:
    """The arrays of one call."""

    def __init__(self):
        self._buffers, self._originals = {}, {}

    def there(self, value):
        if isinstance(value, np.ndarray | np.floating):
            return self._array(np.asarray(value))
        if isinstance(value, convgrad.BatchNorm | convgrad.GroupNorm | convgrad.Shortcut):
            return replace(value, **{field.name: self.there(getattr(value, field.name)) for field in fields(value)})
        if type(value) in (list, tuple):
            return type(value)(map(self.there, value))
        if type(value) is dict:
            return {name: self.there(entry) for name, entry in value.items()}
        return getattr(value, "on_device", value)

    def _array(self, host):
        from convgrad._gpu.form import form_of

        buffer = buffer_of(host)
        start = buffer.ctypes.data
        if start not in self._buffers or self._buffers[start][0].size < buffer.size:
            lead = start % ALIGNMENT
            device = convgrad.cuda.to_device(np.concatenate([np.zeros(lead, np.uint8), buffer]))[lead:]
            self._buffers[start] = buffer, device
        device = self._buffers[start][1]
        address = device.gpudata + host.ctypes.data - start if host.size else 0
        form = form_of(device._device, host.shape, host.dtype, host.strides, address % 16, host.flags.writeable)
        array = device._over(form, device.base, address)
        self._originals[id(array)] = array, host
        return array

    def write_back(self):
        for buffer, device in self._buffers.values():
            if buffer.flags.writeable:
                buffer[...] = device.get()

    def back(self, value):
        if id(value) in self._originals:
            return self._originals[id(value)][1]
        if isinstance(value, Saved | SavedNorm):
            return HostSaved(value)
        if hasattr(value, "_fields"):
            result = type(value)(*map(self.back, value))
            result.on_device = value
            return result
        if isinstance(value, list | tuple):
            return type(value)(map(self.back, value))
        assert not isinstance(value, np.ndarray), "a GPU call returned a host array"
        return value.get() if hasattr(value, "gpudata") else value


def on_gpu(function):
    @functools.wraps(function)
    def mirrored(*args, **kwargs):
        if sys._getframe(1).f_globals["__name__"].startswith("convgrad"):
            return function(*args, **kwargs)  # one public function calls another
        mirror = Mirror()
        try:
            result = function(*mirror.there(args), **{name: mirror.there(value) for name, value in kwargs.items()})
        finally:
            mirror.write_back()
        return mirror.back(result)

    return mirrored


@contextmanager
def calls_on_the_gpu():
    with pytest.MonkeyPatch.context() as patch:
        for module, names in ((convgrad, OPERATIONS), (convgrad.phi, convgrad.phi.__all__)):
            for name in names:
                patch.setattr(module, name, on_gpu(getattr(module, name)))
        # Threads and instruction sets mean nothing here, but a second run shows a card's bits to be repeatable.
        patch.setattr(machine, "INSTRUCTION_SETS", machine.INSTRUCTION_SETS[:1])
        patch.setattr(machine, "most_runs", 1 if IS_EMULATED else 2)
        yield
