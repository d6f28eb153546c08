"""Programs that know nothing of convgrad, under `python -m convgrad` and `%load_ext convgrad`."""

import os
import re
from pathlib import Path

import pytest
import torch

from support.processes import launch, python_output, start_script

PROGRAMS = Path(__file__).with_name("launcher_programs")
IS_ON = "getattr(sys.modules.get('convgrad.{}'), 'is_enabled', bool)()"


def succeeded(process):
    assert process.returncode == 0, process.stderr
    return process


def calls_in(process):
    """By operator or reason, from the summary."""
    rows = re.findall(r"(?m)^  (\S.*): ([\d,]+) (?:call|convolution)", succeeded(process).stderr)
    return {name: int(count) for name, count in rows}


def last_number(process):
    return float(succeeded(process).stdout.split()[-1])


def test_comparing_changes_no_result_and_no_running_statistic(tmp_path):
    program = str(PROGRAMS / "in_torch.py")
    succeeded(start_script(program, "stock.pt", cwd=tmp_path))
    assert succeeded(launch(program, "launched.pt", cwd=tmp_path)).stderr == ""
    compared = launch("--compare", program, "compared.pt", cwd=tmp_path)
    taken = {"convolution": 24, "convolution_backward": 24, "native_batch_norm": 12}
    assert calls_in(compared) == taken | {"it is too small to gain": 12}
    assert len(re.findall(r"(?m)^ +12 +[\d.]+ +[\d.]+ +[\d.]+x ", compared.stderr)) == 6
    assert re.search(r"(?m)^Time (saved|lost): ", compared.stderr)
    assert 0 < float(re.findall(r"Largest relative difference: (\S+),", compared.stderr)[0]) < 1e-5

    stock, launched, compared = (torch.load(tmp_path / f"{name}.pt") for name in ("stock", "launched", "compared"))
    torch.testing.assert_close(compared, launched, rtol=0, atol=0)
    torch.testing.assert_close(launched, stock)
    assert not torch.equal(launched["0.weight"], stock["0.weight"])  # so convgrad ran


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_the_calls_of_a_pool_are_in_the_one_report(method):
    process = launch("--report", PROGRAMS / "in_workers.py", method)
    assert calls_in(process) == {"convolution": 5}
    assert process.stdout == "72.0\n[144.0, 216.0, 288.0, 360.0]\n"
    assert process.stderr.count("convgrad: PyTorch's calls") == 1


@pytest.mark.parametrize("is_outermost", [True, False], ids=["around it", "within it"])
def test_torchrun(tmp_path, is_outermost):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    launcher, program = ("-m", "convgrad", "--report"), (str(PROGRAMS / "in_ranks.py"), str(tmp_path / "store"))
    words = (*launcher, *torchrun) if is_outermost else (*torchrun, *launcher)
    process = succeeded(start_script(*words, *program, GLOO_SOCKET_IFNAME="lo"))
    assert re.findall(r"On convgrad: (\d+) calls", process.stderr) == (["12"] if is_outermost else ["6", "6"])


def test_the_trainer_of_hugging_face(tmp_path):
    program = str(PROGRAMS / "in_trainer.py")
    compared = launch("--compare", program, cwd=tmp_path)
    calls = calls_in(compared)
    assert calls["convolution"] == calls["convolution_backward"] == 3 * 9
    assert last_number(compared) == pytest.approx(last_number(start_script(program, cwd=tmp_path)), rel=1e-4)


def test_jax_keeps_its_settings_and_lists_what_was_compiled():
    program = str(PROGRAMS / "in_jax.py")
    process = launch("--report", program)
    calls = calls_in(process)
    assert calls.pop("its types are not float32, float64, float16 or bfloat16") == 1
    assert sum(calls.values()) == 2
    assert process.stdout.startswith("3 ")
    assert last_number(process) == pytest.approx(last_number(start_script(program)), rel=1e-5)


def test_jax_keeps_every_core_when_openmp_binds_threads(tmp_path):
    script = tmp_path / "main.py"
    script.write_text("import jax, os; print(os.sched_getaffinity(0))")
    assert launch(script, OMP_PROC_BIND="true").stdout == f"{os.sched_getaffinity(0)}\n"


def test_a_program_may_trace_and_compile_its_model_under_a_comparison(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import torch, convgrad.torch; from torch import nn\n"
        "model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.PReLU()).eval(), torch.ones(4, 8, 32, 32)\n"
        "with torch.inference_mode(), torch.autocast('cpu'): model(x)\n"
        "runs = torch.compile(model, backend='convgrad'), torch.jit.trace(convgrad.torch.accelerate(model), x)\n"
        "for run in runs: torch.testing.assert_close(run(x), model(x))"
    )
    assert "Time " in succeeded(launch("--compare", script)).stderr


@pytest.mark.parametrize("option", ["--report", "--compare"])
def test_paddle(option):
    program = str(PROGRAMS / "in_paddle.py")
    process = launch(option, program)
    assert calls_in(process).items() >= {"conv2d": 6, "conv2d_grad": 6, "batch_norm": 3}.items()
    assert last_number(process) == pytest.approx(last_number(start_script(program)), rel=1e-5)


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_a_program_may_import_the_adapter_first_and_switch_it_off(tmp_path, framework):
    script = tmp_path / "main.py"
    script.write_text(
        f"import importlib.util; importlib.util.find_spec('{framework}')\n"
        f"import convgrad.{framework} as adapter\n"
        "print(adapter._switch.algorithm if hasattr(adapter, '_switch') else adapter._enable._switch.algorithm)\n"
        f"adapter.disable(); import {framework}; print(adapter.is_enabled())"
    )
    process = succeeded(launch("--algorithm=direct", script))
    assert process.stdout == "direct\nFalse\n"
    assert "convgrad" not in process.stderr


def test_the_extension_of_ipython(tmp_path):
    in_a_child = f"import sys, torch; print({IS_ON.format('torch')})"
    cells = [
        "import os, subprocess, sys, torch; before = dict(os.environ), list(sys.meta_path)",
        "%load_ext convgrad",
        f"print({IS_ON.format('torch')}, 'jax' in sys.modules)",
        f"print(subprocess.check_output([sys.executable, '-c', {in_a_child!r}], text=True).strip())",
        "%unload_ext convgrad",
        f"print({IS_ON.format('torch')}, before == (dict(os.environ), sys.meta_path))",
        "import convgrad.torch; change = convgrad.torch.enable('direct')",
        "%load_ext convgrad",
        f"import jax; print({IS_ON.format('torch')}, {IS_ON.format('jax')})",
        "%unload_ext convgrad",
        f"print(convgrad.torch._enable._switch.algorithm, {IS_ON.format('jax')})",
    ]
    source = f"""
        from IPython import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell).raise_error()
    """
    output = python_output(source, IPYTHONDIR=str(tmp_path))
    assert output.splitlines() == ["True False", "True", "False True", "True True", "direct False"]
