"""The inside of a contender's process: it answers calls to the methods of `Bench`."""

import ctypes
import importlib
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from time import perf_counter

from benchmarks.contenders import Form, Forms
from benchmarks.measure.memory import peak_extra_bytes
from benchmarks.measure.results import Pieces
from benchmarks.measure.sketch import Sketch, sketch
from benchmarks.workloads.operands import Operands, make_operands
from benchmarks.workloads.problems import Case

TURN_SECONDS = 0.02
LONG_CALL_SECONDS = 0.04  # beyond this, the cold caches and sleeping threads that a turn starts with hardly show
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class FirstCall:
    seconds: float
    sketches: list[Sketch]


def _best_of_turn(form: Form) -> float:
    run, times = form.run, []
    began = perf_counter()
    while True:
        start = perf_counter()
        run()
        end = perf_counter()
        times.append(end - start)
        if end - began > (TURN_SECONDS if len(times) > 1 else LONG_CALL_SECONDS):
            return min(times)


class Bench:
    def __init__(self, library: str) -> None:
        self._library = library
        self._form: Form | None = None

    def start(self, threads: int) -> str:
        self._module = importlib.import_module(f"benchmarks.contenders.with_{self._library.replace('.', '_')}")
        return str(self._module.start(threads))

    def _forms(self, case: Case, operands: Operands) -> Forms:
        forms: Forms = getattr(self._module, case.operation)(case, case.layer, operands)
        return forms

    def prepare(self, case: Case) -> str | None:
        """Builds the case, and names the library's fastest form of it, if it has any."""
        self._form = None
        forms = self._forms(case, make_operands(case)) if hasattr(self._module, case.operation) else {}
        if not forms:
            return None
        name = next(iter(forms))
        if len(forms) > 1:
            name = min((_best_of_turn(form), name) for _ in range(3) for name, form in forms.items())[1]
        self._form = forms[name]
        return name

    def first_call(self) -> FirstCall:
        assert self._form is not None
        start = perf_counter()
        results = self._form.run()
        seconds = perf_counter() - start
        return FirstCall(seconds, [sketch(array) for array in self._form.export(results)])

    def turn(self) -> float:
        assert self._form is not None
        return _best_of_turn(self._form)

    def extra_memory(self, case: Case) -> int:
        return peak_extra_bytes(case, self._forms)

    def pieces(self, case: Case, threads: int) -> list[Pieces]:
        from benchmarks.suites.planner import count_pieces  # imports convgrad, which no peer's process should

        return count_pieces(case, threads)


def serve(library: str, connection: Connection) -> None:
    bench = Bench(library)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(bench, method)(*arguments), None))
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


def main() -> None:
    # A stopped process would never notice that its parent has gone.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    serve(sys.argv[1], Connection(int(sys.argv[2])))
