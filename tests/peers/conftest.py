"""The frameworks are imported by fixtures, so that collecting these tests needs neither."""

import json

import pytest

from support.paddle_cases import BUILT_IN_CASES


@pytest.fixture(scope="session")
def torch():
    import torch

    return torch


@pytest.fixture(scope="session")
def paddle():
    import paddle

    return paddle


def pytest_generate_tests(metafunc):
    """A `conv_case`, `slice_case` or `prelu_case` argument runs over that section of the table and of --shapes."""
    path = metafunc.config.getoption("shapes")
    from_file = json.loads(path.read_text()) if path else {}
    if unknown := from_file.keys() - BUILT_IN_CASES.keys():
        raise pytest.UsageError(f"{path} has the sections {sorted(unknown)}; expected only {sorted(BUILT_IN_CASES)}")
    for section, cases in BUILT_IN_CASES.items():
        if f"{section}_case" in metafunc.fixturenames:
            cases = cases + from_file.get(section, [])
            metafunc.parametrize(f"{section}_case", cases, ids=[case["source"] for case in cases])
