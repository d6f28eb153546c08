"""The command line."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import manual
from benchmarks.measure.machine import core_count
from benchmarks.measure.suite import Options
from benchmarks.report.tables import SLOW
from benchmarks.suites import SUITES

EXAMPLES = """
examples:
  python -m benchmarks layers --cases 'conv_grad: resnet_.* last' --contenders convgrad torch
  python -m benchmarks layers --against ../before --contenders convgrad
  python -m benchmarks all held_out --save build/all.json
  python -m benchmarks layers --load build/all.json --markdown
  python -m benchmarks manual --markdown --chart docs/speed.png
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measures convgrad, mostly against other libraries. Needs Linux and GCC.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: layers, or with --load all that are saved")
    parser.add_argument("--list", action="store_true", help="list the suites")

    choose = parser.add_argument_group("choosing").add_argument
    choose("--cases", default="", metavar="REGEX", help="those in whose 'table: case' this is found")
    choose("--contenders", nargs="+", default=[], metavar="NAME", help="as the tables head them; default: all")
    choose("--against", type=Path, metavar="FOLDER", help="also race the convgrad that is built in FOLDER/pyx")
    seeds = Options.seeds.start, Options.seeds.stop
    choose("--seeds", type=int, nargs=2, default=seeds, metavar=("FIRST", "END"), help="tune on those under 10000")

    measure = parser.add_argument_group("measuring").add_argument
    measure("--threads", type=int, default=Options.threads, help="default: %(default)s")
    measure("--rounds", type=int, help="how often each contender is timed; default: the suite's")
    measure("--save", type=Path, metavar="JSON", help="default: a new file in build/benchmarks")
    measure("--load", nargs="+", type=Path, metavar="JSON", help="report saved runs, merged, and measure nothing")

    report = parser.add_argument_group("reporting").add_argument
    show = f"every case, those with a speed-up under {SLOW}, or only the summary"
    report("--show", choices=("all", "slow", "summary"), default="all", help=show)
    report("--markdown", action="store_true", help="print tables for the manual, without targets")
    report("--chart", type=Path, metavar="PNG", help="draw the speed-ups of whole training steps")
    return parser


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    """Its `suites` has the options of each suite by name, with "all" and "manual" written out."""
    parser = _parser()
    given = parser.parse_intermixed_args(words)
    if unknown := [name for name in given.suites if name not in (*SUITES, "all", "manual")]:
        parser.error(f"there is no suite {unknown[0]!r}; expected some of {', '.join(SUITES)}, all, manual")
    named = given.suites or (SUITES if given.load else ["layers"])
    given.suites = [name for name, suite in SUITES.items() if name in named or ("all" in named and suite.in_all)]
    try:
        re.compile(given.cases)
    except re.error as error:
        parser.error(f"--cases is no regular expression: {error}")
    if given.load and (given.contenders or given.against or given.rounds):
        parser.error("--load measures nothing, so it takes no --contenders, --against or --rounds")
    if not (given.load or given.list or 1 <= given.threads <= core_count()):
        parser.error(f"--threads must be from 1 to {core_count()}, the cores available")
    if given.rounds is not None and given.rounds < 1:
        parser.error("--rounds must be at least 1")
    if given.against:
        # Python would otherwise go on to this build, which would then race itself.
        if not (given.against / "pyx/convgrad/__init__.py").is_file():
            parser.error(f"--against needs a folder with a built pyx/convgrad, which {given.against} is not")
        if shared := [name for name in given.suites if SUITES[name].in_this_process]:
            parser.error(f"the suite {shared[0]} runs in one process, so it cannot load another build")
    against = given.against and given.against.resolve()
    given.options = Options(given.threads, given.rounds, given.cases, given.contenders, against, range(*given.seeds))
    given.suites = dict.fromkeys(given.suites, given.options)
    if "manual" in named:
        if len(named) > 1 or given.options != Options(given.threads, contenders=[]):
            parser.error("manual chooses its own suites, cases, contenders, rounds and seeds")
        given.suites = manual.options_by_suite(given.threads)
    return given
