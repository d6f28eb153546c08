"""The outside of the contenders' processes: their environment, and keeping each stopped between requests."""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from benchmarks.measure.suite import Setup, Suite
from benchmarks.measure.worker import Answer, Worker, describe

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# These make OpenBLAS, and so NumPy, use the kernels and blocking of a lesser processor.
HANDICAP_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class ProcessError(Exception):
    """The process raised an error, died or took too long."""


def environment_of(suite: Suite, setup: Setup, threads: int) -> dict[str, str]:
    """Threads and the allocator are the suite's to set, so the caller's settings of them are not passed on."""
    dropped = (*THREAD_VARIABLES, *HANDICAP_VARIABLES, "MALLOC_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    if suite.sets_threads:
        variables |= dict.fromkeys(THREAD_VARIABLES, str(threads))
    other_build = [str(setup.build / "pyx")] if setup.build else []
    variables["PYTHONPATH"] = os.pathsep.join(other_build + sys.path)
    return {**variables, **suite.environment, **setup.environment}


class Process:
    """A process with a `Worker`, which runs only while it is being asked something.

    At other times it is stopped, so that its idle threads cannot spin on the cores of the next contender.
    """

    def __init__(self, suite: Suite, setup: Setup, threads: int) -> None:
        threads = setup.threads or threads
        cores = sorted(os.sched_getaffinity(0))[:threads]  # the same for every contender
        self._timeout_seconds = suite.timeout_seconds
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        program = f"from benchmarks.measure.worker import serve; serve({theirs.fileno()})"
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {setup.first_import}; {program}" if setup.first_import else program],
            env=environment_of(suite, setup, threads),
            pass_fds=[theirs.fileno()],
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # out of reach of job control, which would wake or hang up a stopped process
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        theirs.close()

    @property
    def is_open(self) -> bool:
        return not self._connection.closed

    def ask(self, method: Callable[..., Any], *arguments: object, timeout_seconds: float | None = None) -> Any:
        """Calls a method of the `Worker`. A process that does not answer is closed."""
        timeout_seconds = min(timeout_seconds or self._timeout_seconds, self._timeout_seconds)
        try:
            self._child.send_signal(signal.SIGCONT)
            self._connection.send((method, arguments))
            if not self._connection.poll(timeout_seconds):
                raise ProcessError(f"took over {timeout_seconds:.3g} s")
            answer, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ProcessError(self._cause_of_death()) from None
        except BaseException:
            self.close()
            raise
        self._child.send_signal(signal.SIGSTOP)
        if self._child.returncode is None:
            os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if error:
            raise ProcessError(error)
        return answer

    def _cause_of_death(self) -> str:
        status = self._child.wait()
        self._log.seek(0)
        last_words = " ".join(self._log.read().decode(errors="replace").split())[-200:]
        self.close()
        return f"died ({signal.strsignal(-status) if status < 0 else f'status {status}'}) {last_words}".strip()

    def close(self) -> None:
        if not self.is_open:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)  # with what it has started, such as compilers
        self._child.wait()
        self._connection.close()
        self._log.close()


class ThisProcess:
    """Stands in for a `Process` in a suite whose contenders have to share this one."""

    is_open = True

    def __init__(self) -> None:
        self._worker = Worker()

    def ask(self, method: Callable[..., Any], *arguments: object, timeout_seconds: float | None = None) -> Any:
        try:
            return method(self._worker, *arguments)
        except Exception as error:
            traceback.print_exc()  # time on a GPU machine is too short to run it again for the details
            raise ProcessError(describe(error)) from error

    def close(self) -> None:
        self._worker.release()


class Processes:
    """The processes of one suite, by label. Use it in `contextlib.closing`."""

    def __init__(self, suite: Suite, threads: int) -> None:
        self.suite, self.threads = suite, threads
        self.versions: dict[str, str] = {}
        self._started: dict[str, tuple[Setup, Process | ThisProcess]] = {}

    def get(self, label: str, setup: Setup) -> Process | ThisProcess:
        """Starts the process, unless one with this label and set-up is running."""
        if label in self._started:
            old_setup, process = self._started[label]
            if process.is_open and old_setup == setup:
                return process
            process.close()
        process = ThisProcess() if self.suite.in_this_process else Process(self.suite, setup, self.threads)
        self._started[label] = setup, process
        return process

    def call_apart(self, label: str, function: Callable[[], Answer], setup: Setup | None = None) -> Answer:
        """Calls the function in a further process, with the cores and the environment of the contenders'."""
        answer: Answer = self.get(label, setup or Setup()).ask(Worker.apply, function)
        return answer

    def end_case(self) -> None:
        """Frees what the case's calls hold, and notes which libraries they loaded."""
        for setup, process in self._started.values():
            if process.is_open:
                with suppress(ProcessError):  # one that dies now is started again for the next case
                    process.ask(Worker.release)
                    versions = process.ask(Worker.versions)
                    if setup.build and "convgrad" in versions:
                        versions["other build"] = versions.pop("convgrad")
                    self.versions |= versions
        if self.suite.fresh_processes:
            self.close()

    def close(self) -> None:
        while self._started:
            _, (_, process) = self._started.popitem()
            process.close()
