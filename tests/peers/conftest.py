"""The frameworks are imported by fixtures, so that collecting these tests needs neither."""

import pytest


@pytest.fixture(scope="session")
def torch():
    import torch

    return torch


@pytest.fixture(scope="session")
def paddle():
    import paddle

    return paddle
