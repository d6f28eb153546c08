"""The adapters as a user meets them: apart from the core, in the manual and in an example."""

import ast
import re
from importlib.metadata import requires
from pathlib import Path

import pytest

import convgrad
from support.docs import pages, run_page
from support.examples import output_of_example
from support.processes import python_output, start_python

PACKAGE = Path(convgrad.__file__).parent


@pytest.mark.parametrize("adapter", ["torch", "jax", "dask", "paddle"])
def test_an_adapter_uses_only_the_public_interface(adapter):
    used = set()
    for path in (PACKAGE / adapter).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "convgrad":
                used.add(f"convgrad.{node.attr}")
            elif isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                used |= {prefix + alias.name for alias in node.names}
    of_the_core = {name.split(".")[1] for name in used if name.startswith("convgrad.")} - {adapter}
    assert of_the_core
    below_the_core = {"_activations", "_adapter", "_algorithms", "_borders"}
    assert of_the_core - below_the_core <= {"__version__", *convgrad.__all__}


def test_importing_convgrad_imports_no_framework():
    assert (
        python_output("import sys, convgrad; print({'torch', 'jax', 'dask', 'paddle'} & set(sys.modules))") == "set()"
    )


@pytest.mark.parametrize(
    ("framework", "version", "is_refused"),
    [
        ("torch", "2.8.0+cu128", True),
        ("torch", "1.13.1", True),
        ("torch", "2.9.0a0+git1234567", False),
        ("torch", "2.10.0", False),
        ("jax", "0.7.2", True),
        ("jax", "0.8.0", False),
        ("dask", "2025.11.0", True),
        ("dask", "2026.1.0", False),
    ],
)
def test_an_old_framework_is_refused_before_anything_of_it_is_used(framework, version, is_refused, tmp_path):
    (tmp_path / f"{framework}.py").write_text(f"__version__ = {version!r}")
    error = start_python(f"import convgrad.{framework}", tmp_path).stderr.splitlines()[-1]
    (floor,) = re.findall(rf"(?m)^{framework}\S*>=([\d.]+)", "\n".join(requires("convgrad")))
    refusal = f"ImportError: convgrad.{framework} needs {framework} {floor} or later; this is {framework} {version}"
    assert (error == refusal) == is_refused


@pytest.mark.parametrize("page", pages(of_adapters=True), ids=lambda page: page.name)
def test_the_examples_in_the_manual_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("name", ["one_line", "denoise", "paddle_digits"])
def test_the_examples_of_one_line(name, tmp_path):
    assert re.findall(r"(\w+): \d+ ms per step", output_of_example(name, tmp_path)) == ["before", "after"]
