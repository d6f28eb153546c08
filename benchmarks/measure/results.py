"""What a run measured, and its JSON form. Every report is made from this alone."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PEERS = ("torch", "paddle", "jax", "numpy")  # torch.compile has a target of its own, and is never "the fastest peer"
CONVGRAD = "convgrad"
COMPILED = "torch.compile"
DIRECT = "direct"
ONE_THREAD = "1 thread"
TENFOLD = "tenfold"


@dataclass
class Timing:
    seconds: float | None = None  # None if it failed
    turns: int = 0
    form: str = ""
    failure: str = ""  # "failed", "wrong" or "over N s"
    detail: str = ""
    extra_bytes: int | None = None


@dataclass
class Pieces:
    name: str
    algorithm: str
    planned: list[int]  # per pass of the call
    executed: int
    largest: float  # the largest piece of any pass, over that pass's mean


@dataclass
class Limits:
    flops_per_second: float
    bytes_per_second: float  # read plus written, in a copy with streaming stores


@dataclass
class Row:
    suite: str
    operation: str
    layer: str
    kind: str
    layout: str
    dtype: str
    flops: int
    moved_bytes: int
    memory_bound: int
    timings: dict[str, Timing] = field(default_factory=dict)
    pieces: list[Pieces] = field(default_factory=list)
    limits: Limits | None = None
    reference: list[list[float]] = field(default_factory=list)  # sketches of the right results; none if unchecked
    borrowed: bool = False  # the peers' times come from another run

    @property
    def key(self) -> tuple[str, ...]:
        return self.suite, self.operation, self.layer, self.layout, self.dtype

    def seconds(self, contender: str = CONVGRAD) -> float | None:
        return self.timings[contender].seconds if contender in self.timings else None

    @property
    def fastest_peer(self) -> str | None:
        times = [(seconds, peer) for peer in PEERS if (seconds := self.seconds(peer))]
        return min(times)[1] if times else None

    def ratio(self, rival: str | None = None) -> float | None:
        """The rival's time over convgrad's. The default rival is the fastest peer."""
        rival = rival or self.fastest_peer
        ours, theirs = self.seconds(), self.seconds(rival) if rival else None
        return theirs / ours if ours and theirs else None

    @property
    def is_memory_bound(self) -> bool:
        limits = self.limits
        return limits is not None and self.moved_bytes / limits.bytes_per_second > self.flops / limits.flops_per_second

    @property
    def share_of_limit(self) -> float | None:
        """convgrad's share of the FMA peak or of the copy bandwidth, whichever binds."""
        if not (self.limits and (seconds := self.seconds())):
            return None
        return max(self.flops / self.limits.flops_per_second, self.moved_bytes / self.limits.bytes_per_second) / seconds


@dataclass
class Run:
    processor: str
    threads: int
    date: str
    versions: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @property
    def contenders(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in sorted(self.versions.items()) if name != COMPILED)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self)))


def _row(fields: dict[str, Any]) -> Row:
    row = Row(**fields)
    row.timings = {name: Timing(**timing) for name, timing in fields["timings"].items()}
    row.pieces = [Pieces(**pieces) for pieces in fields["pieces"]]
    row.limits = Limits(**fields["limits"]) if fields["limits"] else None
    return row


def load(paths: list[Path]) -> Run:
    """Merges saved runs. Where they share a row, the later file wins."""
    saved = [json.loads(path.read_text()) for path in paths]
    if len({(run["processor"], run["threads"]) for run in saved}) > 1:
        raise ValueError("the saved runs differ in processor or thread count")
    rows = {row.key: row for run in saved for row in map(_row, run["rows"])}
    versions = {name: version for run in saved for name, version in run["versions"].items()}
    return Run(saved[-1]["processor"], saved[-1]["threads"], saved[-1]["date"], versions, list(rows.values()))
