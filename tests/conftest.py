import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

pytest.register_assert_rewrite("support")

EXAMPLES = 100
EITHER_DEVICE = "operations"  # the folder whose tests run on either, but for those marked cpu_only


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run ten times as many Hypothesis examples")
    parser.addoption("--examples", type=int, default=EXAMPLES, help="how many examples each Hypothesis test draws")
    parser.addoption("--brief", action="store_true", help="use the best instruction set, and two thread counts at most")
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the operation tests run")
    parser.addoption("--early-failures", action="store_true", help="show each failure at once, in case of a kill")
    parser.addoption("--shapes", type=Path, metavar="FILE", help="JSON file of further cases to compare with Paddle")


class EarlyFailures:
    def __init__(self, config):
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed and (terminal := self.config.pluginmanager.get_plugin("terminalreporter")):
            terminal.write_line(report.longreprtext)


def pytest_configure(config):
    if config.getoption("early_failures"):
        config.pluginmanager.register(EarlyFailures(config))
    settings.register_profile(
        "seeded",
        max_examples=config.getoption("examples") * (10 if config.getoption("thorough") else 1),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
    )
    settings.load_profile("seeded")
    if config.getoption("device") == "cuda" or config.getoption("brief"):
        from support import machine

        machine.INSTRUCTION_SETS = machine.INSTRUCTION_SETS[:1]
        if config.getoption("brief"):
            machine.most_runs = 2


def pytest_ignore_collect(collection_path, config):
    """A GPU machine need not have what the other tests import."""
    is_for_the_gpu = collection_path.parent.name in (EITHER_DEVICE, "gpu")
    return (config.getoption("device") == "cuda" and collection_path.is_file() and not is_for_the_gpu) or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cuda":
        items[:] = [item for item in items if not item.get_closest_marker("cpu_only")]


@pytest.fixture(scope="module", autouse=True)
def chosen_device(request):
    if request.config.getoption("device") == "cuda" and request.path.parent.name == EITHER_DEVICE:
        from support.mirror import calls_on_the_gpu

        with calls_on_the_gpu():
            yield
    else:
        yield


def pytest_terminal_summary(terminalreporter):
    """What did not run: one line for each reason, where -rs would give one for each test."""
    from convgrad._cpu.runtime import processor

    if lacking := [name for name in processor.compiled_sets() if name not in processor.instruction_sets()]:
        terminalreporter.line(f"Not tested, as this processor lacks them: the kernels for {', '.join(lacking)}")
    for reason, count in Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])).items():
        terminalreporter.line(f"{count} {reason}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("no_sanitizer") and "asan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("cannot work under AddressSanitizer")


@pytest.fixture(scope="session", autouse=True)
def single_threaded_blas():
    """The reference's idle BLAS threads would spin against the kernels' own."""
    with threadpool_limits(1, user_api="blas"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def instruction_set(request):
    from support.machine import using_instruction_set

    with using_instruction_set(request.param):
        yield request.param


@pytest.fixture
def integer_kernels(request):
    from support.machine import using_instruction_set

    with using_instruction_set(request.param):
        yield


def pytest_generate_tests(metafunc):
    """A test that uses the `instruction_set` fixture runs once on each set that this processor has."""
    from support.paddle_cases import parametrize_cases

    parametrize_cases(metafunc)
    if "instruction_set" in metafunc.fixturenames:
        from support.machine import INSTRUCTION_SETS

        metafunc.parametrize("instruction_set", INSTRUCTION_SETS, indirect=True)
    if "integer_kernels" in metafunc.fixturenames:
        from support.machine import INTEGER_SETS

        metafunc.parametrize("integer_kernels", INTEGER_SETS, indirect=True)
