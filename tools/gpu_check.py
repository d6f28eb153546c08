"""Checks convgrad on a GPU, with no network. It needs NumPy, PyTorch, and the wheels of tools/gpu_wheels.sh.

Each step ends in under four minutes, writes its log as it goes, and is run whether or not the one before has failed.
Further arguments go to pytest in the step `tests`.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import TypeAlias

Command: TypeAlias = Sequence[str]

CHECKOUT = Path(__file__).resolve().parents[1]
WHEELS, SITE = CHECKOUT / "build/gpu-wheels", CHECKOUT / "build/gpu-check"
STEPS = "smoke", "race", "tests", "sanitizers"
STEP_SECONDS = 200
GRACE_SECONDS = 10  # for an interrupted command to say how far it got
IS_EMULATED = "CUDA_EMULATOR_NVCC" in os.environ

PYTEST = sys.executable, "-m", "pytest", "--verbose", "--early-failures"
ON_EVERY_CORE = *PYTEST, "--numprocesses=logical", "--maxprocesses=16", "--dist=worksteal"
SMALL_CASES = "tests/gpu/test_kernels.py", "-k", "small_cases"


def commands_of(step: str, pytest_arguments: Sequence[str]) -> list[Command]:
    if step == "smoke":
        return [[*ON_EVERY_CORE, *SMALL_CASES]]
    if step == "race":
        return [[sys.executable, "-m", "benchmarks", "gpu", *["--rounds=1"] * IS_EMULATED]]
    if step == "tests":
        # Without a PyTorch that works on the card, the adapter's tests would only be skipped.
        torch = f"import convgrad.torch, torch; torch.zeros(1, device={'cpu' if IS_EMULATED else 'cuda'!r})"
        return [[sys.executable, "-c", torch], [*ON_EVERY_CORE, "--device=cuda", "--examples=25", *pytest_arguments]]
    # The errors that PyCUDA and convgrad ask the driver for on purpose are no faults.
    options = "--error-exitcode=1", "--report-api-errors=no", "--target-processes=application-only"
    tools = [["compute-sanitizer", f"--tool={tool}", *options] for tool in ("memcheck", "racecheck")]
    # The first run compiles the variants on every core. The emulator needs no tool, as it makes such checks itself.
    return [
        [*ON_EVERY_CORE, *SMALL_CASES],
        *([*tool, *PYTEST, *SMALL_CASES] for tool in ([[]] if IS_EMULATED else tools)),
    ]


def say(log: FileIO, text: bytes) -> None:
    log.write(text)
    sys.stdout.buffer.write(text)
    sys.stdout.buffer.flush()


def run_command(command: Command, seconds: float, log: FileIO) -> str | None:
    """Returns what went wrong, if anything."""
    try:
        process = subprocess.Popen(
            command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0, process_group=0
        )
    except OSError as error:
        return str(error)

    def copy_output() -> None:
        while process.stdout and (text := process.stdout.read(2**16)):
            say(log, text)

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    try:
        status = process.wait(seconds)
        return f"exit status {status}" if status else None
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return f"stopped after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any worker that still holds the GPU
        copier.join(GRACE_SECONDS)


def run_step(commands: Sequence[Command], seconds: float, log_path: Path, shares_time: bool = False) -> list[str]:
    """Returns what went wrong. With `shares_time`, no command can take the time of those after it."""
    # A job in the background ignores interrupts, and its commands would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    deadline, faults = time.monotonic() + seconds, []
    with FileIO(log_path, "w") as log:
        for done, command in enumerate(commands):
            say(log, f"\n== {' '.join(command)}\n".encode())
            allowed = max(deadline - time.monotonic(), 0) / (len(commands) - done if shares_time else 1)
            if fault := run_command(command, allowed, log):
                say(log, f"\n== FAILED: {fault}\n".encode())
                faults.append(fault)
    return faults


def install(wheels: Iterable[Path]) -> None:
    options = "--quiet", "--disable-pip-version-check", "--no-index", "--no-deps", "--no-compile", "--upgrade"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", SITE, *wheels], check=True)
    # Kernels and launchers come from the checkout, so that tuning them needs no new wheel.
    shutil.copytree(CHECKOUT / "cuda_src", SITE / "convgrad/cuda_src", dirs_exist_ok=True)
    for launcher in CHECKOUT.glob("pyx/convgrad/_gpu/**/*.py"):
        shutil.copy(launcher, SITE / launcher.relative_to(CHECKOUT / "pyx"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", default=",".join(STEPS), help="which to run, in this order; by default %(default)s")
    parser.add_argument("--logs", type=Path, default=CHECKOUT / "build/gpu-logs", help="the folder for the logs")
    parser.add_argument("--seconds", type=float, default=STEP_SECONDS, help="after which a step is stopped")
    parser.add_argument(
        "--no-install", action="store_true", help="use this Python's convgrad and PyCUDA, not the wheels"
    )
    arguments, pytest_arguments = parser.parse_known_args()
    steps = arguments.steps.split(",")
    if unknown := [step for step in steps if step not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; expected some of {','.join(STEPS)}")
    if not arguments.no_install:
        wheels = sorted(WHEELS.glob("*.whl"))
        if not wheels:
            parser.error(f"{WHEELS} has no wheels; make them with tools/gpu_wheels.sh, or pass --no-install")
        install(wheels)
    os.environ.update(PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1")
    arguments.logs.mkdir(parents=True, exist_ok=True)

    probe = sys.executable, "-c", "import convgrad; convgrad.show_config(); convgrad.cuda.to_device([0])"
    if run_step([probe], arguments.seconds, arguments.logs / "setup.log"):
        sys.exit("No step was run, as convgrad cannot use the GPU.")
    summary, has_failed = [], False
    for step in steps:
        start, commands = time.monotonic(), commands_of(step, pytest_arguments)
        faults = run_step(commands, arguments.seconds, arguments.logs / f"{step}.log", step == "sanitizers")
        summary.append(f"{step}: {time.monotonic() - start:.0f} s, {'; '.join(faults) or 'passed'}\n")
        has_failed |= bool(faults)
    print("\n" + "".join(summary), end="")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
