"""Ctrl-C ends a call. Broadcast operands make each call last many minutes, so one that never polls times out."""

import numpy as np
import pytest

from support import c_table
from support.processes import python_output

ENDLESS_CALLS = {
    "conv": "convgrad.conv(ones(2**14, 64, 80, 80), ones(64, 64, 65, 65))",
    "conv_transpose": "convgrad.conv_transpose(ones(2**12, 2**12, 32, 32), ones(2**12, 16, 9, 9))",
    "filter gradient": "convgrad.conv_grad(ones(2**26, 64, 32, 32), (64, 64, 3, 3), ones(2**26, 64, 30, 30), wrt='w')",
    "depthwise": "convgrad.conv_grad(ones(2**30, 32, 64), (32, 1, 3), ones(2**30, 32, 62), groups=32, wrt='w')",
    "bias gradient": "convgrad.conv_grad((2**30, 1, 2**14), (3, 1, 1), ones(2**30, 3, 2**14), wrt='bias')",
    "col2vol": "convgrad.col2vol(ones(1, *[128] * 3, *[256] * 3), [383] * 3)",
    "prelu_grad": "convgrad.prelu_grad(ones(2**30, 3, 2**14), ones(3), ones(2**30, 3, 2**14), wrt='alpha')",
    # In these, each piece of the work is as long.
    "col2vol into a tile": "convgrad.col2vol(ones(1, *[2**15] * 2, *[2**14] * 2), [513] * 2, padding=3 * 2**13 - 257)",
    "prelu_grad, wide": "convgrad.prelu_grad(ones(2**40, 2**19), ones(2**19), ones(2**40, 2**19), wrt='alpha')",
    "normalize": "convgrad.normalize(ones(2**14, 64, 2**10), bn, act='gelu')",
    "group norm": "convgrad.normalize(ones(8, 64, 2**21), convgrad.GroupNorm(None, None, 1), act='gelu')",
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


def test_the_caller_polls_while_only_other_threads_have_work():
    """No tap reaches the first row, so there are two pieces: an empty one and one that takes seconds."""
    taps = 2**13
    col = np.broadcast_to(np.float32(1), (1, 1, taps, taps, taps, taps))
    vol = np.zeros((1, 1, 2, 1), np.float32)
    window = c_table.Window((2, 1), (2, 1), before=(2 * taps - 3, taps - 1), after=(2 * taps - 2, taps - 1))
    arguments = c_table.tensor(col), c_table.ints(2, 1), c_table.tensor(vol)
    options = c_table.sized(c_table.ColumnsOptions, window=window, axes=2)
    for _ in range(8):  # the threads race for the pieces
        context = c_table.sized(c_table.Context, threads=8, poll=c_table.Poll(lambda _: 1))
        assert c_table.API.col2vol(context, *arguments, options) == c_table.CANCELLED
