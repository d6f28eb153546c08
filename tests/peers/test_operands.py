"""Arrays as Paddle and JAX really hand them over."""

import numpy as np
import pytest

import convgrad
from support.arrays import BFLOAT16
from support.processes import python_output

pytestmark = pytest.mark.peers


def test_paddles_bfloat16(paddle):
    import convgrad.dask as cd

    x, w = paddle.ones([2, 1, 3], "bfloat16"), paddle.ones([1, 1, 2], "bfloat16")
    for y in convgrad.conv(x, w), convgrad.conv([x[0], x[1]], w), cd.conv(x, w).compute():
        assert y.dtype == BFLOAT16
        assert np.array_equal(y, np.full((2, 1, 2), 2))


def test_a_jax_array_sharded_over_cpus():
    source = """
        import jax, numpy as np, convgrad
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "batch"), jax.P("batch"))
        x = jax.device_put(jax.numpy.arange(4, dtype="bfloat16").reshape(2, 1, 2), sharding)
        y = convgrad.conv(x, np.ones((1, 1, 2), x.dtype))
        print(len(x.devices()), y.dtype, y.ravel().tolist())
    """
    assert python_output(source, JAX_NUM_CPU_DEVICES="2") == "2 bfloat16 [1.0, 5.0]"
