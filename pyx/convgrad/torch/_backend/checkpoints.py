"""Runs the compiler's stand-in for ``torch.utils.checkpoint`` as eager PyTorch runs the real one."""

import functools
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from convgrad.torch._backend.effects import written_by
from convgrad.torch._backend.steps import memory_of
from convgrad.torch._interception import find_interception
from convgrad.torch._private import checkpoint_context_of, checkpoint_nodes

# While a checkpoint's body runs again: what intercepted its first run, or "" for nothing. Both have to save the same
# tensors, and so to fuse alike, whatever modes the backward pass runs under.
first_interception: ContextVar[str | None] = ContextVar("first_interception", default=None)


def replace_checkpoints(module: GraphModule) -> None:
    """Before any body is fused."""
    for node in checkpoint_nodes(module):
        body = module.get_submodule(node.args[0].target)
        written = {memory for step in body.graph.nodes for memory in written_by(step)}
        inputs: list[Node] = body.graph.find_nodes(op="placeholder")
        places = {place for place, each in enumerate(inputs) if memory_of(each) in written}
        node.target = functools.update_wrapper(functools.partial(_checkpoint, places), _checkpoint)


def _checkpoint(written: Collection[int], body: GraphModule, *arguments: Any, **options: Any) -> Any:
    """The stand-in expects to be traced. Run eagerly, it would draw new random numbers going backward."""
    options |= {"use_reentrant": False, "context_fn": checkpoint_context_of(body) or noop_context_fn}
    interception: list[str] = []

    def run(*_watched: Tensor) -> Any:
        if not interception:
            interception.append(first_interception.get() or find_interception() or "")
        token = first_interception.set(interception[0])
        try:
            return body(*arguments)
        finally:
            first_interception.reset(token)

    # A checkpoint checks that its arguments stay unchanged. The compiler has made arguments of a model's state too.
    watched = [
        value
        for place, value in enumerate(arguments)
        if isinstance(value, Tensor) and place not in written and not isinstance(value, nn.Parameter)
    ]
    return checkpoint(run, *watched, **options)
