"""The check of a borrowed GPU machine, and its race, rehearsed."""

import runpy
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.measure.process import Processes
from benchmarks.measure.race import race
from benchmarks.suites import SUITES
from support.processes import start_script

CHECKOUT = Path(__file__).resolve().parents[2]
CHECK = CHECKOUT / "tools/gpu_check.py"


@pytest.fixture
def run_step(tmp_path):
    """Takes Python sources, and gives the faults and the log."""
    run = runpy.run_path(CHECK)["run_step"]

    def running(*sources, seconds=60, **options):
        commands = [source if isinstance(source, list) else [sys.executable, "-uc", source] for source in sources]
        return run(commands, seconds, tmp_path / "log", **options), (tmp_path / "log").read_text().splitlines()

    return running


def test_a_step_goes_on_after_a_failure(run_step):
    faults, log = run_step("raise SystemExit(3)", ["no-such-program"], "print(6 * 7)")
    assert faults[0] == "exit status 3"
    assert "no-such-program" in faults[1]
    assert "42" in log


def test_the_log_is_written_while_a_command_runs(run_step, tmp_path):
    source = f"print(6 * 7)\nwhile '\\n42' not in open({str(tmp_path / 'log')!r}).read(): pass"
    assert run_step(source)[0] == []


def test_a_command_that_hangs_is_interrupted_and_leaves_time_for_the_next(run_step):
    hanging = "import time\ntry: time.sleep(600)\nfinally: print(2 * 3)"
    faults, log = run_step(hanging, "print(6 * 7)", seconds=6, shares_time=True)
    assert faults == ["stopped after 3 s"]
    assert {"6", "42"} <= set(log)


def test_an_unknown_step_is_refused():
    process = start_script(CHECK, "--steps=smoke,rase")
    assert process.returncode == 2
    assert "no step 'rase'" in process.stderr


def test_a_machine_with_no_gpu_is_told_why(tmp_path):
    process = start_script(CHECK, "--no-install", f"--logs={tmp_path}", CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 1
    assert "GPU: not available" in (tmp_path / "setup.log").read_text()


def test_a_missing_python_is_named_before_anything_is_built():
    process = subprocess.run([CHECKOUT / "tools/gpu_wheels.sh", "python3.99"], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, "")
    assert "has python3.99" in process.stderr


def test_a_failed_step_keeps_its_details_and_the_next_runs(emulator, tmp_path):
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu/test_fault.py").write_text("def test_fault():\n    assert 6 * 7 == 41\n")
    process = start_script(
        CHECK,
        "--no-install",
        f"--logs={tmp_path}",
        "--steps=tests,tests",
        "tests/gpu/test_structs.py",
        str(tmp_path / "gpu/test_fault.py"),
        PYTEST_XDIST_AUTO_NUM_WORKERS="1",
    )
    assert process.returncode == 1
    assert process.stdout.count("s, exit status 1\n") == 2
    before_the_summary = (tmp_path / "tests.log").read_text().split("= FAILURES =")[0]
    assert "assert 6 * 7 == 41" in before_the_summary


@pytest.fixture
def gpu_race(emulator, context):
    pytest.importorskip("torch")
    from benchmarks.suites import gpu_race

    return gpu_race


def one_problem_of_each_group():
    from benchmarks.gpu.work import GROUPS, shrunk

    return [replace(problems[-1], layer=shrunk(problems[-1].layer)) for problems in GROUPS.values()]


def our_timing(gpu_race, problem):
    with closing(Processes(SUITES["gpu"], threads=1)) as processes:
        return race(gpu_race.case_of("", problem), processes, rounds=1).entries[-1].timing


def test_the_race_compiles_nothing_once_it_has_begun(gpu_race, monkeypatch):
    from convgrad._gpu.runtime import compiler

    problems, ready, cubins_of = one_problem_of_each_group(), set(), compiler.cubins_of
    monkeypatch.setattr(compiler, "cubins_of", lambda variants, gpu: ready.update(variants) or cubins_of(variants, gpu))
    monkeypatch.setattr(gpu_race.open_device(), "_modules", {})
    count = gpu_race.compile_for(problems)
    for problem in problems:
        timing = our_timing(gpu_race, problem)
        assert (timing.name, timing.failure, len(timing.rounds)) == ("convgrad", "", 1)
    assert len(ready) == count > len(problems)


def test_the_race_uploads_none_of_the_operands_that_are_on_the_gpu(gpu_race, monkeypatch):
    from pycuda import driver

    from support.torch_on_emulator import tensors_on_the_emulator

    monkeypatch.delattr(driver, "memcpy_htod")
    with tensors_on_the_emulator():
        timing = our_timing(gpu_race, one_problem_of_each_group()[-1])
    assert (timing.name, timing.failure, len(timing.rounds)) == ("convgrad", "", 1)


@pytest.mark.parametrize("fault", [1.0, float("nan")])
def test_the_race_notices_one_wrong_element(gpu_race, monkeypatch, fault):
    def spoiled(result):
        tensor = as_tensor(result)
        tensor.view(-1)[-1] += fault
        return tensor

    as_tensor = gpu_race.as_tensor
    monkeypatch.setattr(gpu_race, "as_tensor", spoiled)
    monkeypatch.setattr(gpu_race, "COMPARED_AT_ONCE", 1000)
    timing = our_timing(gpu_race, one_problem_of_each_group()[0])
    assert timing.failure.startswith("wrong by torch: result 0")
    assert not timing.rounds
