"""Gives a plan the arguments and the results of an operator in ``aten``."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from convgrad.torch._ops.operator import Plan
from convgrad.torch._ops.schema import Names
from convgrad.torch._planning.cache import Run
from convgrad.torch._records import RecordReader


def as_aten_kernel(plan: Plan[Any, Any], *, takes: Sequence[str | None], returns: Names) -> Run:
    """`takes` has the plan's name for each of the first arguments, and `returns` its name for each result."""
    read_inputs, run, pick_results = RecordReader(plan.input_type, takes), plan.run, attrgetter(*returns)
    return lambda *arguments: pick_results(run(read_inputs(arguments)))


def wanted_by(output_mask: Sequence[bool], names: Names) -> Names:
    """An ``output_mask`` says for each of these inputs whether its gradient is wanted."""
    return [name for name, is_wanted in zip(names, output_mask, strict=True) if is_wanted]
