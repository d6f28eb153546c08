"""The command line, and the choice of cases that it makes."""

import argparse
import os
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.measure.results import COMPILED, PEERS
from benchmarks.suites.layers import SUITES
from benchmarks.workloads.problems import ITEM_SIZES, OPERATIONS

EXAMPLES = """
examples:
  python -m benchmarks                                    the main race
  python -m benchmarks all --chart docs/speed.png         every suite but held_out
  python -m benchmarks --op conv_grad --case 'resnet_*' --layout last --peers torch
  python -m benchmarks --load build/benchmarks/main.json --markdown
  python -m benchmarks --tune build/benchmarks/main.json --op conv_grad --kind 3x3 --split-wrt
"""


def _add_narrowing(parser: argparse.ArgumentParser) -> None:
    narrow = parser.add_argument_group("narrowing").add_argument
    narrow("--op", nargs="+", choices=OPERATIONS, metavar="OP", help=", ".join(OPERATIONS))
    narrow("--case", nargs="+", metavar="LAYER", help="layer names, or patterns such as 'unet3d_*'")
    narrow("--kind", nargs="+", choices=("3x3", "depthwise", "other"), help="of convolution")
    narrow("--type", nargs="+", choices=list(ITEM_SIZES), help="with no suite named, picks the type's suite")
    narrow("--layout", choices=("first", "last"), help="where the channels are")
    narrow("--peers", nargs="+", choices=(*PEERS, COMPILED), default=(*PEERS, COMPILED))


def _parser() -> argparse.ArgumentParser:
    suites = "".join(f"  {suite.name:10}{suite.about}\n" for suite in SUITES.values())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Races convgrad against PyTorch, Paddle, JAX and NumPy. Needs Linux and GCC.",
        epilog=f"suites:\n{suites}  {'all':10}all of these but held_out\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: main")
    _add_narrowing(parser)

    mode = parser.add_argument_group("modes").add_mutually_exclusive_group().add_argument
    mode("--load", nargs="+", type=Path, metavar="JSON", help="report saved runs, merged, and measure nothing")
    mode("--tune", nargs="+", type=Path, metavar="JSON", help="time convgrad alone, against the peers of saved runs")
    mode("--peers-only", action="store_true", help="leave convgrad out, to save a run for --tune")

    measure = parser.add_argument_group("measuring").add_argument
    measure("--threads", type=int, default=2, help="default: 2")
    measure("--turns", type=int, help="default: 7, the least for a race; 4 with --tune")
    measure("--split-wrt", action="store_true", help="also time each gradient of conv_grad alone")
    measure("--memory", action=argparse.BooleanOptionalAction, help="measure extra memory (default: unless --tune)")

    output = parser.add_argument_group("output").add_argument
    output("--json", type=Path, metavar="PATH", help="default: under build/benchmarks/")
    output("--chart", type=Path, metavar="PNG", help="default: beside the JSON, and none with --tune")
    output("--markdown", action="store_true", help="print the tables of docs/performance.md")
    output("--summary", action="store_true", help="print the summary alone")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*SUITES, "all"}:
        parser.error(f"no suite called {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}, all")
    if not arguments.load and not 1 <= arguments.threads <= (cores := len(os.sched_getaffinity(0))):
        parser.error(f"--threads must be from 1 to {cores}, the cores available")
    least_turns = 1 if arguments.tune else 7
    if arguments.turns is None:
        arguments.turns = 4 if arguments.tune else least_turns
    if arguments.turns < least_turns:
        parser.error(f"--turns must be at least {least_turns}")
    if arguments.memory is None:
        arguments.memory = not arguments.tune
    return arguments


def chosen_suites(arguments: argparse.Namespace) -> list[str]:
    """The held-out layers are only ever run, or shown from a saved run, by name."""
    named = set(arguments.suites)
    if "all" in named or (arguments.load and not named):
        named |= SUITES.keys() - {"held_out"}
    named = named or {"main" if dtype == "float32" else dtype for dtype in arguments.type or ["float32"]}
    return [name for name in SUITES if name in named]


def is_narrowed(arguments: argparse.Namespace) -> bool:
    fewer_peers = len(set(arguments.peers)) <= len(PEERS)
    return bool(arguments.op or arguments.case or arguments.kind or arguments.layout or fewer_peers)


def is_chosen(arguments: argparse.Namespace, operation: str, layer: str, kind: str, layout: str, dtype: str) -> bool:
    names = (layer, layer.partition("/")[0])
    return (
        operation in (arguments.op or [operation])
        and any(fnmatch(name, pattern) for name in names for pattern in arguments.case or ["*"])
        and kind in (arguments.kind or [kind])
        and layout.endswith(arguments.layout or "")
        and dtype in (arguments.type or [dtype])
    )
