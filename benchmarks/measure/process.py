"""The outside of a contender's process: its environment, and keeping it stopped between requests."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

PROJECT_ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 300.0

# These make OpenBLAS, and so NumPy, use the kernels and blocking of a lesser processor.
DROPPED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
NO_PAGE_FAULTS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
FORCED_AVX2 = {
    "CONVGRAD_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
LIBRARY_VARIABLES = {
    "jax": {"MALLOC_ARENA_MAX": "1"},  # XLA allocates on other threads, whose arenas ignore the settings above
    "torch.compile": {"TORCHINDUCTOR_COMPILE_THREADS": "1"},  # no pool of compiler processes to leave running
}


class ContenderError(Exception):
    """The contender raised an error, died or took too long."""


class TooSlowError(ContenderError):
    pass


@dataclass(frozen=True)
class Setup:
    library: str
    threads: int
    avx2: bool = False
    role: str = "race"  # tells apart processes that are set up alike

    def environment(self) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if name not in DROPPED_VARIABLES}
        variables |= dict.fromkeys(THREAD_VARIABLES, str(self.threads)) | NO_PAGE_FAULTS
        variables["PYTHONPATH"] = os.pathsep.join([str(PROJECT_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        return variables | LIBRARY_VARIABLES.get(self.library, {}) | (FORCED_AVX2 if self.avx2 else {})


def keep_freed_memory() -> None:
    """Starts this program again, if need be, with the settings that malloc reads only at the start."""
    if not NO_PAGE_FAULTS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | NO_PAGE_FAULTS)


def pin(threads: int) -> None:
    """Keeps the calling process to the cores that every contender with this many threads gets."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


class Contender:
    """A long-lived process that runs only while it is being asked something. It starts, and restarts, on demand."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.version = ""
        self._process: subprocess.Popen[bytes] | None = None

    def _launch(self) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        program = "from benchmarks.measure.worker import main; main()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, self.setup.library, str(theirs.fileno())],
            env=self.setup.environment(),
            pass_fds=[theirs.fileno()],
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # out of reach of job control, which would wake or hang up a stopped process
            preexec_fn=lambda: pin(self.setup.threads),
        )
        theirs.close()
        try:
            self.version = self.ask("start", self.setup.threads)
        except ContenderError:
            self.close()
            raise

    def ask(self, method: str, *arguments: object, patience: float = PATIENCE_SECONDS) -> Any:
        """Calls a method of the worker's `Bench`."""
        if self._process is None:
            self._launch()
        assert self._process is not None
        try:
            self._process.send_signal(signal.SIGCONT)
            self._connection.send((method, arguments))
            if not self._connection.poll(patience):
                self.close()
                raise TooSlowError(f"over {patience:.2g} s")
            answer, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ContenderError(self._cause_of_death()) from None
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if error:
            raise ContenderError(error)
        return answer

    def _cause_of_death(self) -> str:
        assert self._process is not None
        status = self._process.wait()
        self._log.seek(0)
        last_words = " ".join(self._log.read().decode(errors="replace").split())[-200:]
        self.close()
        return f"died ({signal.strsignal(-status) if status < 0 else f'status {status}'}) {last_words}".strip()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._log.close()
            self._process = None
