"""The choice of instruction set, and the functions that describe the library."""

from pathlib import Path

import numpy as np
import pytest

import convgrad
from convgrad._cpu.runtime import processor
from convgrad.ops.explain import _plans
from support.layers import FAMILY_LAYERS
from support.processes import python_output, start_python

INSTRUCTION_SETS = processor.instruction_sets()
BEST_FIRST = ("avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "neon", "baseline")
PRINT_INSTRUCTION_SET = """
    import convgrad
    from convgrad._cpu.runtime import processor

    convgrad.conv([[[1.0]]], [[[1.0]]])
    print(processor.instruction_set())
"""


def test_the_best_instruction_set_is_the_default():
    assert "baseline" in INSTRUCTION_SETS
    assert python_output(PRINT_INSTRUCTION_SET) == min(INSTRUCTION_SETS, key=BEST_FIRST.index)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_the_environment_lowers_the_instruction_set(name):
    assert python_output(PRINT_INSTRUCTION_SET, CONVGRAD_ISA=name) == name


@pytest.mark.parametrize("name", ["mmx", *(name for name in BEST_FIRST if name not in INSTRUCTION_SETS)])
def test_an_instruction_set_that_the_processor_lacks_is_an_error(name):
    process = start_python(PRINT_INSTRUCTION_SET, CONVGRAD_ISA=name)
    assert process.returncode == 1
    assert "CONVGRAD_ISA" in process.stderr.splitlines()[-1]
    assert name in process.stderr.splitlines()[-1]


def test_show_config(instruction_set, capsys):
    with convgrad.threads(37):
        convgrad.show_config()
    printed = capsys.readouterr().out
    for fact in (convgrad.__version__, instruction_set, "37", "OpenMP", "GPU"):
        assert fact in printed


def test_get_include_holds_the_header():
    assert (Path(convgrad.get_include()) / "convgrad.h").is_file()


def test_importing_loads_no_framework():
    unwanted = {"torch", "paddle", "jax", "dask", "pycuda", "ml_dtypes"}
    assert python_output(f"import sys, convgrad; print(sorted({unwanted} & set(sys.modules)))") == "[]"


def test_bfloat16_can_be_named_before_ml_dtypes_is_imported():
    assert python_output("import convgrad; print(convgrad.BatchNorm.identity(2, 'bfloat16').scale.dtype)") == "bfloat16"


@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_explain_describes_the_plan_of_each_pass(name):
    layer = FAMILY_LAYERS[name]
    x, w = np.zeros(layer.x, np.float32), np.zeros(layer.w, np.float32)
    with convgrad.threads(3):
        plans, words = _plans(x, w, **layer.options), convgrad.explain(x, w, **layer.options)
    assert [plan["pass"] for plan in plans] == ["y", "dx", "dw"]
    for plan in plans:
        assert plan["algorithm"] in words
        assert plan["tasks"] >= 1
        assert 1 <= plan["threads"] <= 3
        assert 0 <= plan["scratch"] <= (64 + 3 * 4) * 2**20 + 16 * w.nbytes


def test_explain_refuses_what_conv_refuses():
    with pytest.raises(ValueError, match="stride"):
        convgrad.explain(np.zeros((1, 1, 4)), np.zeros((1, 1, 2)), stride=0)
