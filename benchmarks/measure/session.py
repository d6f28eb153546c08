"""Runs suites: picks the entries of each case, races them, and records a row."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from itertools import groupby

from benchmarks.measure.machine import measure_limits
from benchmarks.measure.process import Contender, ContenderError, Setup
from benchmarks.measure.race import Entry, failures_recorded, make_first_calls, take_turns
from benchmarks.measure.results import COMPILED, CONVGRAD, DIRECT, ONE_THREAD, TENFOLD, Limits, Row, Run, Timing
from benchmarks.measure.sketch import Sketch
from benchmarks.suites.layers import PLANNED_THREADS, Suite, tenfold
from benchmarks.workloads.problems import Case

REFEREE = "torch"


@dataclass(frozen=True)
class Options:
    turns: int
    peers: tuple[str, ...]
    with_convgrad: bool
    with_memory: bool
    split_by_wrt: bool
    saved: Run | None  # in tuning mode, where the peers' times and the right results come from


class Session:
    """One suite's processes. Use it in `contextlib.closing`."""

    def __init__(self, run: Run, suite: Suite, options: Options) -> None:
        self._run, self._suite, self._options = run, suite, options
        self._saved = {row.key: row for row in options.saved.rows} if options.saved else {}
        self._contenders: dict[Setup, Contender] = {}

    def close(self) -> None:
        for contender in self._contenders.values():
            if contender.version:
                self._run.versions[contender.setup.library] = contender.version
            contender.close()

    def measure(self, cases: list[Case]) -> Iterator[Row]:
        """Adds a row per case to the run, and yields it."""
        # A virtual machine's bandwidth drifts over minutes, so each operation is judged by the probes around it.
        for _, group in groupby(cases, key=lambda case: case.operation):
            rows = {case: self._empty_row(case) for case in group}
            self._probe(rows.values())
            for case, row in rows.items():
                if self._suite.name == "pieces":
                    self._count_pieces(case, row)
                else:
                    self._race(case, row)
                self._run.rows.append(row)
                yield row
            self._probe(rows.values())

    def _probe(self, rows: Iterable[Row]) -> None:
        """Only ever raises a row's limits: a disturbed probe reads low, which would flatter the share."""
        unsaved = [row for row in rows if row.key not in self._saved]
        limits = measure_limits(self._run.threads, self._suite.avx2) if unsaved else {}
        for row in unsaved:
            new, old = limits[row.dtype], row.limits or limits[row.dtype]
            row.limits = Limits(*map(max, astuple(new), astuple(old)))

    def _contender(self, library: str, role: str = "race", threads: int | None = None) -> Contender:
        setup = Setup(library, threads or self._run.threads, self._suite.avx2, role)
        return self._contenders.setdefault(setup, Contender(setup))

    def _empty_row(self, case: Case) -> Row:
        costs = case.flops, case.moved_bytes, case.memory_bound(self._run.threads)
        return Row(self._suite.name, case.operation, case.layer.name, case.kind, case.layout, case.dtype, *costs)

    def _entries(self, case: Case) -> list[Entry]:
        peers = [] if self._options.saved else [peer for peer in self._suite.peers if peer in self._options.peers]
        peers = [peer for peer in peers if peer != COMPILED or case.operation.startswith("resnet_unit")]
        entries = [Entry(peer, self._contender(peer), case) for peer in peers]
        if not self._options.with_convgrad:
            return entries
        entries.append(Entry(CONVGRAD, self._contender(CONVGRAD), case))
        if self._suite.name == "main" and case.kind == "3x3" and case.operation.startswith("conv"):
            entries.append(Entry(DIRECT, self._contender(CONVGRAD, DIRECT), replace(case, algorithm=DIRECT)))
        if self._suite.name == "threads":
            entries.append(Entry(ONE_THREAD, self._contender(CONVGRAD, ONE_THREAD, threads=1), case))
        if self._suite.name == "scaling":
            entries.append(Entry(TENFOLD, self._contender(CONVGRAD, TENFOLD), tenfold(case)))
        if self._options.split_by_wrt and case.operation == "conv_grad":
            entries += [Entry(f"d{n}", self._contender(CONVGRAD, n), replace(case, wrt=(n,))) for n in case.wrt]
        return entries

    def _reference(self, case: Case, entries: list[Entry]) -> list[Sketch]:
        """PyTorch's results, in float32 where the type is narrower. Nothing if it fails, or in tuning mode."""
        if self._options.saved:
            return []
        case = replace(case, dtype="float32") if case.dtype == "bfloat16" else case
        for entry in entries:
            if entry.name == REFEREE and entry.case == case:
                return entry.sketches
        referee = Entry(REFEREE, self._contender(REFEREE, "referee"), case)
        make_first_calls([referee])
        return referee.sketches

    def _race(self, case: Case, row: Row) -> None:
        entries = make_first_calls(self._entries(case))
        if saved := self._saved.get(row.key):
            row.timings = {peer: saved.timings[peer] for peer in self._options.peers if peer in saved.timings}
            row.borrowed, row.limits = bool(row.timings), saved.limits
        row.reference = saved.reference if saved else self._reference(case, entries)
        for entry in entries:
            if entry.name == TENFOLD:
                entry.check(self._reference(entry.case, entries))
            elif entry.case.wrt == case.wrt:
                entry.check(row.reference)
            else:
                entry.check([part for n, part in zip(case.wrt, row.reference, strict=False) if n in entry.case.wrt])
        take_turns(entries, self._options.turns)
        for entry in entries:
            if self._options.with_memory and entry.name in (CONVGRAD, TENFOLD) and entry.timing.seconds:
                with failures_recorded(entry):
                    entry.timing.extra_bytes = self._contender(CONVGRAD, "memory").ask("extra_memory", entry.case)
            row.timings[entry.name] = entry.timing

    def _count_pieces(self, case: Case, row: Row) -> None:
        try:
            row.pieces = self._contender(CONVGRAD).ask("pieces", case, PLANNED_THREADS)
        except ContenderError as error:
            row.timings[CONVGRAD] = Timing(failure="failed", detail=str(error))
