"""One module per library. Each is imported only in that library's own process, and provides:

- `start(threads)`, which sets the library up and returns its version;
- one function per operation, `(case, layer, operands) -> Forms`. A missing function, or no forms, means that the
  library has no sensible way to do it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.workloads.operands import Array


@dataclass(frozen=True)
class Form:
    """One way to do an operation. Only `run` is timed."""

    run: Callable[[], Any]
    # From what `run` returned to NumPy arrays in the case's layout, with filters as [C_out, C_in / groups, *kernel].
    # Results on a GPU stay there, as the library's own arrays.
    export: Callable[[Any], Sequence[Array]]
    kept_bytes: int = 0  # results and saved state beyond the exported ones, which are not extra memory


Forms = dict[str, Form]

MOMENTUM = 0.9
EPSILON = 1e-5
