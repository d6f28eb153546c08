"""Under `python -m convgrad`, a program is as it is without. No framework is needed here."""

import os
from textwrap import dedent

import pytest

from support.processes import launch, python_output, start_script

LOOKS_AROUND = """
import sys
print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sys.flags, sys.warnoptions)
print(sorted({"convgrad", "numpy", "torch", "jax", "paddle"} & set(sys.modules)), sorted(vars(sys.modules["__main__"])))
"""
ENDINGS = {
    "an error": "def fail():\n    1 / 0\nfail()",
    "a syntax error": "def",
    "a status": "raise SystemExit(7)",
    "a message": "raise SystemExit('no data')",
    "Ctrl-C": "raise KeyboardInterrupt",
    "a signal": "import os; os.kill(os.getpid(), 15)",
}


def outcome(process):
    return process.returncode, process.stdout, process.stderr


@pytest.fixture
def write(tmp_path):
    def written(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(dedent(source))
        return tmp_path / name

    return written


@pytest.mark.parametrize("arguments", [[], ["--report", "-m", "x"], ["--", "-h", "", "--algorithm"]], ids=repr)
@pytest.mark.parametrize("program", [["app/main.py"], ["app"], ["-m", "app.main"], ["-mapp"]], ids=repr)
def test_the_program_sees_what_python_would_show_it(write, tmp_path, program, arguments):
    write("app/main.py", LOOKS_AROUND), write("app/__main__.py", LOOKS_AROUND)
    plain = start_script(*program, *arguments, cwd=tmp_path)
    assert plain.returncode == 0
    assert outcome(launch("--algorithm", "direct", *program, *arguments, cwd=tmp_path)) == outcome(plain)


@pytest.mark.parametrize("launcher", [["-B", "-m", "convgrad"], ["-Bm", "convgrad"], ["-Bmconvgrad"]], ids=repr)
def test_the_interpreter_keeps_its_options(write, launcher):
    script, options = str(write("main.py", LOOKS_AROUND)), ["-O", "-W", "error"]
    assert outcome(start_script(*options, *launcher, script)) == outcome(start_script(*options, "-B", script))


@pytest.mark.parametrize("name", ENDINGS)
def test_it_ends_as_it_would_without(write, name):
    script = str(write("main.py", ENDINGS[name]))
    plain = start_script(script)
    assert plain.returncode != 0
    assert outcome(launch(script)) == outcome(plain)


@pytest.mark.parametrize("option", ["--report", "--compare"])
def test_a_report_follows_the_programs_last_words_and_leaves_no_file(write, tmp_path, option):
    source = "import atexit, sys; atexit.register(print, 'bye', file=sys.stderr); print('hello'); sys.exit(3)"
    (tmp_path / "temporary").mkdir()
    status, output, errors = outcome(launch(option, write("main.py", source), TMPDIR=str(tmp_path / "temporary")))
    assert (status, output) == (3, "hello\n")
    assert errors.startswith("bye\n\nconvgrad: the program made no call")
    assert not list((tmp_path / "temporary").iterdir())


def test_only_the_first_process_reports(write):
    source = """
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "pass"])
        if os.fork():
            os.wait()
    """
    assert launch("--report", write("main.py", source)).stderr.count("convgrad: ") == 1


def test_another_sitecustomize_still_runs(write, tmp_path):
    write("site/sitecustomize.py", "print('customized')")
    script = write("main.py", "import sitecustomize; print(sitecustomize.__file__)")
    path = python_output("import os; print(os.environ['PYTHONPATH'])") + os.pathsep + str(tmp_path / "site")
    lines = launch(script, PYTHONPATH=path).stdout.splitlines()
    assert lines[-2:] == ["customized", str(tmp_path / "site/sitecustomize.py")]


def test_the_programs_own_setting_of_threads_takes_effect(write):
    source = "import os; os.environ['OMP_NUM_THREADS'] = '5'; import convgrad; print(convgrad.get_num_threads())"
    assert launch(write("main.py", source)).stdout == "5\n"


def test_the_program_gets_every_core_though_openmp_has_pinned_the_launcher(write):
    script = write("main.py", "import os; print(os.sched_getaffinity(0))")
    assert launch(script, OMP_PROC_BIND="true").stdout == f"{os.sched_getaffinity(0)}\n"


def test_a_framework_that_is_too_old_is_named_and_left_alone(write):
    write("torch/__init__.py", "__version__ = '1.13.1'")
    source = "import torch; print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)"
    status, output, errors = outcome(launch(write("main.py", source)))
    assert (status, output) == (0, "SourceFileLoader SourceFileLoader\n")
    assert errors.splitlines() == [
        "convgrad: PyTorch keeps its own kernels: convgrad.torch needs torch 2.9 or later; this is torch 1.13.1"
    ]


def test_a_missing_framework_is_an_import_error_beside_a_finder_of_the_old_kind(write):
    source = """
        import sys, types
        sys.meta_path.append(types.SimpleNamespace(find_module=lambda *_: None))
        sys.path.clear()
        import jax
    """
    assert launch(write("main.py", source)).stderr.splitlines()[-1] == "ModuleNotFoundError: No module named 'jax'"


def test_a_program_without_standard_output_gets_its_report(write):
    process = launch("--report", write("main.py", "import sys; sys.stdout = None"))
    assert process.stderr.startswith("\nconvgrad: the program made no call")


def test_a_module_of_the_program_is_not_taken_for_a_framework(write):
    write("paddle.py", "print('pong')")
    assert outcome(launch(write("main.py", "import paddle"))) == (0, "pong\n", "")


def test_config():
    assert launch("--config").stdout.strip() == python_output("import convgrad; convgrad.show_config()")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a script"),
        ("--report -m", "name a script"),
        ("python main.py", "there is no file 'python'"),
        ("--algorithm quick main.py", "invalid choice: 'quick'"),
        ("--report --compare main.py", "not allowed with"),
        ("--reprot main.py", "unrecognized arguments: --reprot"),
        ("--config main.py", "--config runs no program"),
    ],
)
def test_a_bad_command_runs_nothing(write, tmp_path, words, message):
    write("main.py", "print('ran')")
    status, output, errors = outcome(launch(*words.split(), cwd=tmp_path))
    assert (status, output) == (2, "")
    assert message in errors


def test_an_interpreter_that_ignores_the_environment_is_refused(write):
    process = start_script("-E", "-m", "convgrad", str(write("main.py", "print('ran')")))
    assert (process.returncode, process.stdout) == (2, "")
    assert "would keep convgrad out of the program" in process.stderr
