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
