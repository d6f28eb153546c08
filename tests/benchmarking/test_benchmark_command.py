"""`python -m benchmarks`, on a suite of one tiny layer whose peer is NumPy."""

import ast
import json
from functools import partial
from pathlib import Path

import pytest

import benchmarks.suites
from benchmarks.__main__ import main
from benchmarks.arguments import parse_arguments
from benchmarks.contenders import prepare
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.suite import Case, Check, Contender, Suite, our
from benchmarks.suites import SUITES
from benchmarks.workloads.layers import Slice
from benchmarks.workloads.problems import Problem

PROBLEM = Problem("slice_grad", Slice("middle", (4, 6), ((1, 3), (2, 5))))
# All that the suite needs of a convgrad, with a fault that tells it from the real one.
WRONG_BUILD = """
import numpy
__version__ = "0"
BatchNorm = None
def set_num_threads(threads): pass
def slice_grad(dy, shape, index): return numpy.zeros(shape, dy.dtype)
"""


class TinySuite(Suite):
    def load(self):
        numpy = Contender("numpy", partial(prepare, "numpy", PROBLEM), "peer")
        contenders, check = [numpy, our(partial(prepare, "convgrad", PROBLEM))], Check([numpy], relative_norm, 0)
        return lambda options: [Case("slices", name, contenders, check) for name in ("one", "two")]


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Gives what went wrong, and the report."""
    monkeypatch.setitem(SUITES, "tiny_slices", TinySuite("for the tests", "", turn_seconds=0))
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["tiny_slices", "--threads=1", *words]), capsys.readouterr().out)


def test_a_saved_run_is_reported_as_it_was_when_measured(command, tmp_path):
    fault, report = command("--cases=slices: two", "--rounds=2", "--save=run.json")
    assert fault is None
    assert "convgrad vs fastest peer" in report
    (result,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert (result["case"], [len(timing["rounds"]) for timing in result["timings"]][-1]) == ("two", 2)
    assert command("--load", "run.json") == (None, report)


def test_another_build_is_the_one_that_runs_and_its_wrong_result_fails_the_command(command, tmp_path):
    package = tmp_path / "other/pyx/convgrad"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(WRONG_BUILD)
    fault, report = command("--against=other", "--contenders", "convgrad", "--cases=one")
    assert fault == "1 of 1 cases failed."
    assert "one: other build's convgrad: wrong by numpy" in report
    assert "one: convgrad:" not in report
    assert f"other build 0 in {package}" in report


def test_the_manual_is_a_selection_of_suites_with_options_of_their_own():
    suites = parse_arguments(["manual", "--threads=1"]).suites
    assert set(suites) < set(SUITES)
    assert {options.threads for options in suites.values()} == {1}
    assert suites["torch_training"].contenders != suites["layers"].contenders


def test_a_choice_that_matches_nothing_is_an_error(command):
    assert command("--cases=three")[0] == "No case was measured."
    assert command("--contenders", "numpi")[0].startswith("No case had a contender 'numpi'.")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("layer", "no suite 'layer'"),
        ("manual", "chooses its own"),
        ("--against=.", "a built pyx/convgrad"),
        ("--cases=(", "no regular expression"),
    ],
)
def test_bad_arguments_are_refused(command, capsys, word, message):
    with pytest.raises(SystemExit):
        command(word)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", SUITES)
def test_each_suite_names_a_function_that_exists(name):
    """From the source, as importing it may need a framework."""
    module, function = SUITES[name].source.split(":")
    statements = ast.parse(Path(benchmarks.suites.__file__).with_name(f"{module}.py").read_text()).body
    defined = [each.name for each in statements if isinstance(each, ast.FunctionDef)]
    defined += [ast.unparse(each.targets[0]) for each in statements if isinstance(each, ast.Assign)]
    assert function in defined
