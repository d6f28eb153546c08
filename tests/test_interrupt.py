"""Ctrl-C ends a call. Broadcast operands make each call last many minutes, so one that never polls times out."""

import pytest

from support.processes import python_output

ENDLESS_CALLS = {
    "conv": "convgrad.conv(ones(2**14, 64, 80, 80), ones(64, 64, 65, 65))",
    "conv_transpose": "convgrad.conv_transpose(ones(2**12, 2**12, 32, 32), ones(2**12, 16, 9, 9))",
    "filter gradient": "convgrad.conv_grad(ones(2**26, 64, 32, 32), (64, 64, 3, 3), ones(2**26, 64, 30, 30), wrt='w')",
    "depthwise": "convgrad.conv_grad(ones(2**30, 32, 64), (32, 1, 3), ones(2**30, 32, 62), groups=32, wrt='w')",
    "bias gradient": "convgrad.conv_grad((2**30, 1, 2**14), (3, 1, 1), ones(2**30, 3, 2**14), wrt='bias')",
    "col2vol": "convgrad.col2vol(ones(1, *[128] * 3, *[256] * 3), [383] * 3)",
    "prelu_grad": "convgrad.prelu_grad(ones(2**30, 3, 2**14), ones(3), ones(2**30, 3, 2**14), wrt='alpha')",
    "resnet_unit": "convgrad.resnet_unit(ones(2**14, 64, 80, 80), ones(64, 64, 65, 65), bn)",
}

SCRIPT = """
    import os, signal, threading
    import numpy as np
    import convgrad

    def ones(*shape):
        return np.broadcast_to(np.float32(1), shape)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    convgrad.set_num_threads({threads})
    bn = convgrad.BatchNorm.identity(64)
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        {call}
    except KeyboardInterrupt:
        print("interrupted")
    assert not bn.mean.any() and np.all(bn.var == 1), "running statistics were written"
    assert np.all(convgrad.conv(ones(4, 16, 32, 32), ones(16, 16, 2, 2)) == 64), "the next call is wrong"
"""


@pytest.mark.parametrize(("name", "threads"), [*((name, 2) for name in ENDLESS_CALLS), ("conv", 1)])
def test_ctrl_c_ends_a_long_call(name, threads):
    assert python_output(SCRIPT.format(call=ENDLESS_CALLS[name], threads=threads)) == "interrupted"
