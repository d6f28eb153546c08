"""Decides once for each kind of call whether convgrad takes it, and how."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from convgrad._adapter.fallback import Unsupported
from convgrad.torch._bridge import signature_of
from convgrad.torch._private import allows_fewer_digits, is_mkldnn_enabled, is_nnpack_enabled
from convgrad.torch._report import open_reports, recorded

Run = Callable[..., Any]

# What a planner may raise for a call that PyTorch should have, to run it or to raise its own error.
PLANNING_ERRORS = (Unsupported, RuntimeError, ValueError, TypeError)

_MOST_PLANS = 1024


class PlanCache:
    """`planner` takes a call's arguments, and returns a function of any with the same shapes, strides and options.

    That function too may decline a call, before it writes anything. Unless it `lists_itself` in the report, it is
    listed as `operator`. `run_fallback` is what runs and lists a call that stays with PyTorch.
    """

    def __init__(
        self, operator: str, planner: Callable[..., Run], *, lists_itself: bool = False, run_fallback: Run = recorded
    ) -> None:
        self._operator, self._planner = operator, planner
        self._lists_itself, self._run_fallback = lists_itself, run_fallback
        self._plans: dict[bytes, Run | str] = {}  # a string is the reason for having none

    def run(self, fallback: Run, arguments: Sequence[Any]) -> Any:
        # The first three settings take part in PyTorch's choice of strides, and the last in ours of the algorithm.
        settings = is_mkldnn_enabled(), is_nnpack_enabled(), torch.get_num_threads(), allows_fewer_digits()
        key = signature_of(arguments, *settings)
        if key is None:
            plan: Run | str = "an argument is neither a dense tensor nor a number"
        else:
            plan = self._plans.get(key) or self._add_plan(key, arguments)
        if not isinstance(plan, str):
            try:
                if open_reports and not self._lists_itself:
                    return recorded(self._operator, None, plan, arguments)
                return plan(*arguments)
            except (Unsupported, ValueError, TypeError) as refusal:
                plan = str(refusal)
        return self._run_fallback(self._operator, plan, fallback, arguments)

    def clear(self) -> None:
        self._plans.clear()

    def _add_plan(self, key: bytes, arguments: Sequence[Any]) -> Run | str:
        plan: Run | str
        try:
            plan = self._planner(*arguments)
        except PLANNING_ERRORS as refusal:
            plan = str(refusal)
        if len(self._plans) >= _MOST_PLANS:
            self.clear()
        self._plans[key] = plan
        return plan
