"""Watches what an adapter asks of convgrad."""

from types import SimpleNamespace

import torch

import convgrad
from convgrad.torch import _bridge
from convgrad.torch._ops import operator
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

    def watched_kernel(name, *record_types, real=_bridge.Kernel, **records):
        kernel, options = real(name, *record_types, **records), {}
        for record in map(records.get, ("conv", "columns", "norm")):
            options |= {} if record is None else record._asdict()

        def watched(inputs, results):
            kernel(inputs, results)
            given = {field: tensor for field, tensor in results._asdict().items() if tensor is not None}
            if name.endswith("_grad"):
                filled = {"wrt": tuple(field.removeprefix("d") for field in given), "out": tuple(given.values())}
            else:
                filled = {"out": given.pop(results._fields[0]), "state": given}
            threads = torch.get_num_threads()
            calls.append(SimpleNamespace(name=name, operands=inputs, options=options | filled, threads=threads))

        return watched

    for name in WATCHED:
        watch(name, getattr(convgrad, name))
    monkeypatch.setattr(_bridge, "Kernel", watched_kernel)
    monkeypatch.setattr(operator, "_plans", {})  # older plans are not watched, and these must not outlive the test
    return calls
