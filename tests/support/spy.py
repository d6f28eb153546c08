"""Watches what an adapter asks of convgrad."""

from types import SimpleNamespace

import convgrad

WATCHED = (
    *("conv", "conv_transpose", "conv_grad", "vol2col", "col2vol"),
    *("prelu", "prelu_grad", "resnet_unit", "resnet_unit_grad"),
)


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
