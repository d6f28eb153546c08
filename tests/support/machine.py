"""Runs a check on every instruction set and thread count."""

from contextlib import contextmanager

import convgrad
from convgrad._cpu.conv import chooser
from convgrad._cpu.runtime import processor
from support.accuracy import same_bits

# A set named after VNNI differs from the next only in its microkernel of integers.
INSTRUCTION_SETS = tuple(name for name in processor.instruction_sets() if not name.endswith("_vnni"))
STAND_IN = "stand-in"  # the baseline, with its dot products of bfloat16 and of integers in software
INTEGER_SETS = (*(name for name in processor.instruction_sets() if name.startswith("avx")), STAND_IN)
INTEGER_VARIANTS = tuple(name for name in chooser.variants() if name.startswith("int16"))
THREAD_COUNTS = (1, 2, 7)
most_runs = None  # of the thread counts that a check asks for


@contextmanager
def using_instruction_set(name):
    previous = processor.instruction_set()
    processor.emulate_dot_microkernels() if name == STAND_IN else processor.use_instruction_set(name)
    try:
        yield
    finally:
        processor.use_instruction_set(previous)


@contextmanager
def forcing(variant):
    """Makes every pass that this variant of an algorithm accepts take it."""
    chooser.force(variant)
    try:
        yield
    finally:
        chooser.force(None)


def check_everywhere(run, check, thread_counts=THREAD_COUNTS):
    """`run()` gives a dict of arrays. On each instruction set they must pass `check` and not depend on the threads."""
    for instruction_set in INSTRUCTION_SETS:
        first = None
        for count in thread_counts[:most_runs]:
            try:
                with using_instruction_set(instruction_set), convgrad.threads(count):
                    results = run()
                if first is None:
                    check(first := results)
                else:
                    changed = [name for name in first if not same_bits(first[name], results[name])]
                    assert not changed, f"the bits differ from those at {thread_counts[0]} threads"
            except Exception as error:
                error.add_note(f"on {instruction_set} with {count} threads")
                raise
