import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The name, options and operands of each call of convgrad's public functions so far, and its thread count."""
    from support.spy import record_calls

    return record_calls(monkeypatch)


@pytest.fixture
def any_size(monkeypatch):
    """No call is too small for convgrad."""
    from convgrad.torch import _enable
    from convgrad.torch._planning import thresholds

    def forget_plans():
        for operators in _enable._PLANS.values():
            for plans in operators.values():
                plans.clear()

    for name in [name for name in vars(thresholds) if name.startswith("_LEAST_") and name != "_LEAST_MATRIX"]:
        monkeypatch.setattr(thresholds, name, 0)
    monkeypatch.setattr(thresholds, "_LEAST_CHANNELS_LAST", 2)
    monkeypatch.setattr(thresholds, "has_amx", lambda _: False)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
