"""Watches what an adapter asks of convgrad."""

from types import SimpleNamespace

import convgrad
from support.mirror import OPERATIONS

WATCHED = [name for name in OPERATIONS if name != "resnet_unit_saved"]  # which computes nothing


class Calls(list):
    @property
    def names(self):
        return [call.name for call in self]


def record_calls(monkeypatch):
    calls = Calls()

    def watch(name, function):
        def watched(*operands, **options):
            threads = convgrad.get_num_threads()
            calls.append(SimpleNamespace(name=name, operands=operands, options=options, threads=threads))
            return function(*operands, **options)

        monkeypatch.setattr(convgrad, name, watched)

    for name in WATCHED:
        watch(name, getattr(convgrad, name))
    return calls
