"""Reads the launcher's options, and becomes the program.

A new interpreter runs it, so that it has its own ``sys.argv``, ``__main__``, tracebacks and exit status, and so that
nothing is imported before its first line. Settings that NumPy or OpenMP read as they load still take effect.
"""

import argparse
import os
import re
import sys
import tempfile

from convgrad._affinity import CORES_BEFORE_OPENMP
from convgrad._algorithms import ALGORITHMS
from convgrad._launcher.settings import Settings
from convgrad.ops.config import show_config

_USAGE = """python -m convgrad [--report | --compare] [--algorithm NAME] (SCRIPT | -m MODULE) [ARGUMENTS...]
       python -m convgrad --config"""


def _parser() -> argparse.ArgumentParser:
    about = "Runs a Python program with the CPU convolutions of PyTorch, JAX and Paddle on convgrad."
    parser = argparse.ArgumentParser("python -m convgrad", _USAGE, about, allow_abbrev=False)
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--report", action="store_true", help="at the end, say what ran on convgrad, and its share of the run")
    add_mode("--compare", action="store_true", help="also time PyTorch's own kernels, and compare their results")
    add_mode("--config", action="store_true", help="describe this installation and machine, and run nothing")
    parser.add_argument(
        "--algorithm",
        choices=list(ALGORITHMS),
        default="auto",
        metavar="NAME",
        help="auto (the default), direct or fast",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """The launcher's words, and the program with its own. argparse would take a ``--`` away from the program."""
    for place, word in enumerate(words):
        if word == "--":
            return words[:place], words[place + 1 :]
        if word.startswith("-m") and word != "-m":
            return [*words[:place], "-m"], [word.removeprefix("-m"), *words[place + 1 :]]
        if (word == "-" or not word.startswith("-")) and words[place - 1 : place] != ["--algorithm"]:
            return words[:place], words[place:]
    return words, []


def _interpreter_options() -> list[str]:
    """Those before ``-m convgrad``, which may also be written ``-mconvgrad``, or ``-um convgrad``."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if options[-1:] == ["convgrad"]:
        options[-2:] = ["".join(options[-2:])]
    if not (options and (last := re.fullmatch(r"(-\w*)mconvgrad", options.pop()))):
        sys.exit("convgrad: the launcher must be started as `python -m convgrad`; in IPython, use `%load_ext convgrad`")
    return options if last[1] == "-" else [*options, last[1]]


def main() -> None:
    parser, (own_words, program) = _parser(), _split(sys.argv[1:])
    given = parser.parse_args(own_words)
    if given.config:
        if program:
            parser.error("--config runs no program")
        show_config()
        return
    if not program:
        parser.error("name a script, or a module after -m")
    if not (given.is_module or program[0] == "-" or os.path.exists(program[0])):
        parser.error(f"there is no file {program[0]!r}; give the path of a Python script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's options -E, -I and -S would keep convgrad out of the program")
    command = [sys.executable, *_interpreter_options(), "-m" if given.is_module else "--", *program]
    settings = Settings(given.algorithm)
    if given.report or given.compare:
        settings = Settings(given.algorithm, given.compare, tempfile.mkdtemp(prefix="convgrad-"), os.getpid())
    os.sched_setaffinity(0, CORES_BEFORE_OPENMP)
    os.execve(sys.executable, command, os.environ | settings.as_variables())
