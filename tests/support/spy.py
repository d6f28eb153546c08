"""Watches what an adapter asks of convgrad."""

from types import SimpleNamespace

import torch

import convgrad
from convgrad.torch import _bridge
from support.mirror import OPERATIONS

WATCHED = [name for name in OPERATIONS if name != "resnet_unit_saved"]  # which computes nothing


class Calls(list):
    @property
    def names(self):
        return [call.name for call in self]


def record_calls(monkeypatch):
    """Those of the facade, and in the same form those that the PyTorch adapter sets up for the C table from now on."""
    calls = Calls()

    def watch(name, function):
        def watched(*operands, **options):
            threads = convgrad.get_num_threads()
            calls.append(SimpleNamespace(name=name, operands=operands, options=options, threads=threads))
            return function(*operands, **options)

        monkeypatch.setattr(convgrad, name, watched)

    def watched_call(name, real=_bridge.Call, **options):
        def watched(*tensors):
            count = len(_bridge.OPERATIONS[name][1].split())
            results = {"out": tensors[-1]}
            if name == "conv_grad":
                wanted = {n: t for n, t in zip(("x", "w", "bias"), tensors[count:], strict=True) if t is not None}
                results = {"wrt": tuple(wanted), "out": tuple(wanted.values())}
            real(name, **options)(*tensors)
            threads = torch.get_num_threads()
            calls.append(
                SimpleNamespace(name=name, operands=tensors[:count], options=options | results, threads=threads)
            )

        return watched

    for name in WATCHED:
        watch(name, getattr(convgrad, name))
    monkeypatch.setattr(_bridge, "Call", watched_call)
    return calls
