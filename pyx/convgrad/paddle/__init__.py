"""Paddle's CPU convolutions, batch norm, PReLU and fused unit, run by convgrad. It needs the ``paddle`` extra."""

import functools
from contextlib import AbstractContextManager, suppress

from convgrad._adapter.report import Recorder, Report
from convgrad._adapter.switch import Switch
from convgrad._adapter.versions import expect_known_version
from convgrad.paddle import _dispatch, _tally
from convgrad.paddle._private import register_kernels

__all__ = ["disable", "enable", "is_enabled", "report"]


def enable(algorithm: str = "auto") -> AbstractContextManager[None]:
    """Run Paddle's CPU kernels on convgrad, in the whole process, from now on.

    In a ``with`` statement it lasts until the block ends. It holds in eager mode and in static graphs, and no model or
    saved file changes. What convgrad cannot do stays with Paddle, and so do the errors: see `report`.

    `algorithm` is as for `convgrad.conv`, in both passes.

    Raises
    ------
    RuntimeError
        If this version of Paddle is not known to work, or its library lacks a symbol. Nothing has changed then.
    """
    _prepare()
    return _switch.enable(algorithm)


def disable() -> None:
    """Undo `enable`."""
    _switch.disable()


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return _switch.is_enabled


def report() -> Report:
    """List the calls that run on convgrad within a ``with`` block, and those that it leaves to Paddle.

    It covers every thread. The result prints as a table. Its ``entries`` are named tuples of ``operator``, ``shapes``,
    ``reason`` (None for calls that ran on convgrad), ``calls`` and ``seconds``.
    """
    return Report(_recorder)


class _KernelRecorder(Recorder):
    def open(self, report: Report) -> None:
        super().open(report)
        _tally.count_reports(1)

    def close(self, report: Report) -> None:
        _tally.count_reports(-1)
        super().close(report)

    def collect(self) -> None:
        for entry in _tally.take_entries():
            self.add(entry)


_register_once = functools.cache(register_kernels)


def _prepare() -> None:
    expect_known_version("paddle", RuntimeError)
    _register_once()


_recorder, _switch = _KernelRecorder("Paddle"), Switch(_dispatch.set_algorithm)
# Now, since a static graph keeps the kernels that it first ran with, and Paddle's table is not safe to change under
# running threads. Until `enable` they hand every call to Paddle's own.
with suppress(RuntimeError):  # which `enable` raises again
    _prepare()
