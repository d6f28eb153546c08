"""The caller's floating-point mode is left as it was, and holds in every thread of a call."""

import numpy as np
import pytest

import convgrad
from support.arrays import FLOAT_TYPES, integers, normals
from support.float_modes import MODES, control_bits, float_mode, needs_float_modes
from support.layers import FAMILY_LAYERS
from support.machine import check_everywhere
from support.processes import python_output

pytestmark = needs_float_modes


def call_everything(x, w, dy, options):
    results = {"y": convgrad.conv(x, w, **options), "prelu": convgrad.prelu(x, 0.3)}
    results["dx"], results["dw"] = convgrad.conv_grad(x, w, dy, **options)
    results["dalpha"] = convgrad.prelu_grad(x, 0.3, x, wrt="alpha")
    results["vol"] = convgrad.col2vol(convgrad.vol2col(x, w.shape[2:]), x.shape[2:])
    results["unit"], saved = convgrad.resnet_unit(x, w, convgrad.BatchNorm.identity(len(w)), **options)
    return results | {"unit dx": convgrad.resnet_unit_grad(saved, dy, wrt="x")}


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_calls_leave_the_mode_alone(instruction_set, rng, mode, dtype):
    layer = FAMILY_LAYERS["3x3"]
    operands = [integers(rng, shape, dtype) for shape in (layer.x, layer.w, layer.y)]
    with float_mode(mode), convgrad.threads(2):
        before = control_bits()
        call_everything(*operands, layer.options)
        assert control_bits() == before


def test_worker_threads_follow_the_caller_into_flush_to_zero_and_back(rng):
    layer = FAMILY_LAYERS["stride 2"]
    x, w, dy = (normals(rng, shape) for shape in ((4, *layer.x[1:]), layer.w, (4, *layer.y[1:])))
    subnormal = x * np.float32(1e-40)

    def run_in(mode):
        with float_mode(mode):
            return call_everything(subnormal, w, dy, layer.options)

    def check_flushed(results):
        assert not results["y"].any()

    def check_kept(results):
        assert results["y"].reshape(4, -1).any(axis=1).all()

    check_everywhere(lambda: run_in("flush to zero"), check_flushed)
    check_everywhere(lambda: run_in("default"), check_kept, thread_counts=[1, 7])


def test_importing_leaves_subnormals_alone():
    assert python_output("import sys, convgrad; print(sys.float_info.min / 4 > 0)") == "True"
