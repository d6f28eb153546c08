"""Files of several gigabytes as input and as `out`."""

import pytest

from support.processes import python_output

pytestmark = [pytest.mark.large, pytest.mark.no_sanitizer]

# Mapped pages count as resident, so the bound is set on the process's private memory instead.
SCRIPT = """
    import re, resource
    import numpy as np
    import convgrad
    from support import reference
    from support.accuracy import assert_equal
    from support.arrays import integers

    rng, shape, dtype = np.random.default_rng(0), {shape}, np.dtype("{dtype}")
    w = integers(rng, (2, 2, 3, 3, 3), dtype)
    stored = np.memmap("x", dtype, "w+", shape=shape[::-1] if {transposed} else shape)
    corners = [np.s_[..., :6, :7, :8], np.s_[..., -6:, -7:, -8:]]
    for corner in corners:
        (stored.T if {transposed} else stored)[corner] = integers(rng, (1, 2, 6, 7, 8), dtype)
    x = np.memmap("x", dtype, "r", shape=stored.shape)
    x, y = x.T if {transposed} else x, np.memmap("y", dtype, "w+", shape=shape)
    dw = np.empty(w.shape, np.float32)
    assert x.nbytes > 2**32

    with open("/proc/self/status") as status:
        private = 1024 * int(re.search(r"VmData:\\s*(\\d+)", status.read())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (private + (72 << 20), resource.RLIM_INFINITY))
    with convgrad.threads(2):
        assert convgrad.conv(x, w, padding=1, algorithm="direct", out=y) is y
        convgrad.conv_grad(x, w, y, padding=1, algorithm="direct", wrt="w", out=dw)
    try:
        x[:, :, :100].copy()
    except MemoryError:
        print("the limit holds")

    expected_dw = 0
    for corner in (np.s_[..., :8, :9, :10], np.s_[..., -8:, -9:, -10:]):
        assert_equal(y[corner], reference.conv(x[corner], w, padding=1))
        expected_dw += reference.conv_dw(x[corner], w.shape, y[corner], padding=1)
    assert_equal(dw, expected_dw)
    assert not y[:, :, shape[2] // 2].any()
"""


@pytest.mark.parametrize(
    ("dtype", "depth", "transposed"), [("float32", 541, False), ("float16", 1081, False), ("float16", 1081, True)]
)
def test_mapped_volumes_stay_within_the_memory_bound(dtype, depth, transposed, tmp_path):
    source = SCRIPT.format(shape=(1, 2, depth, 1000, 1000), dtype=dtype, transposed=transposed)
    try:
        assert python_output(source, tmp_path, timeout=1200) == "the limit holds"
    finally:
        for file in tmp_path.iterdir():
            file.unlink()
