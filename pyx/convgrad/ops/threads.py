"""How many threads a call uses."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from convgrad._cpu.runtime import cores
from convgrad.ops._options import read_int

_MOST_THREADS = 4096


def set_num_threads(n: int) -> None:
    """Set the number of threads that calls use by default, for the whole process.

    Calls that run at the same time share the cores out, and each uses at most this many.
    Results have the same bits at every thread count.
    """
    cores.set_process_threads(_read_count(n))


def get_num_threads() -> int:
    """Return the number of threads that a call from this thread would use if no other were running."""
    return cores.thread_count()


def threads(n: int) -> AbstractContextManager[None]:
    """Use `n` threads for this thread's calls inside a ``with`` block, whatever other threads do."""
    return _override(_read_count(n))


@contextmanager
def _override(count: int) -> Iterator[None]:
    previous = cores.set_caller_threads(count)
    try:
        yield
    finally:
        cores.set_caller_threads(previous)


def _read_count(n: int) -> int:
    count = read_int("n", n)
    if not 1 <= count <= _MOST_THREADS:
        raise ValueError(f"n is {count}; expected 1 to {_MOST_THREADS} threads")
    return count
