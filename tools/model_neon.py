"""Reads the hot loops of NEON assembly files for spills, and models their share of a core's FMA rate with llvm-mca.

It fails if any loop of a microkernel or the stencil keeps a vector on the stack, or if one of those that do most of the
work is too slow on REFERENCE_CORE. The model has every load hit the first cache.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

FMA_PIPES = {"neoverse-n1": 2, "neoverse-n2": 2, "neoverse-v1": 4, "neoverse-v2": 4}
REFERENCE_CORE = "neoverse-v1"
LEAST_SHARE = 0.85
# Each kernel's functions, as a pattern.
LEAVES = {"broadcast_gemm": r"broadcast_gemm_\dx\d", "lanewise_gemm": r"lanewise_gemm_\dx\d", "stencil": r"\w+_line"}
TURNS = 200


def hot_loops(assembly: str, functions: str) -> Iterator[str]:
    """What lies between a label and the next branch, wherever one of the functions multiplies there."""
    bodies = "".join(body for _, body in re.findall(rf"(?ms)^({functions}):$(.*?)^\t\.size\t\1,", assembly))
    for block in re.split(r"(?m)^\.L\w+:$", bodies):
        if (loop := re.match(r"(?s).*?\s\.L\d+\n", block)) and "fmla" in loop[0]:
            yield re.sub(r"(?m)^(\t?\.|//|#).*\n", "", loop[0])


def spills(loop: str) -> int:
    return len(re.findall(r"(?m)^\s*(?:ld|st)\w+\s+[qds]\d+,.*\[(?:sp|x29)\b", loop))


def share_of_fma_rate(llvm_mca: str, loop: str, core: str) -> float:
    command = [llvm_mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}", "-all-views=0", "-summary-view"]
    report = subprocess.run(command, input=loop, stdout=subprocess.PIPE, text=True, check=True).stdout
    (cycles,) = re.findall(r"Total Cycles:\s*(\d+)", report)
    return TURNS * loop.count("fmla") / FMA_PIPES[core] / int(cycles)


def check(llvm_mca: str, path: Path, function: str) -> bool:
    """Prints a line for the function's loops with the most products, which a large layer spends its time in."""
    loops = list(hot_loops(path.read_text(), LEAVES[function]))
    most = max(loop.count("fmla") for loop in loops)
    largest = [loop for loop in loops if loop.count("fmla") == most]
    shares = {core: min(share_of_fma_rate(llvm_mca, loop, core) for loop in largest) for core in FMA_PIPES}
    spilled = sum(map(spills, loops))
    figures = ", ".join(f"{core} {share:.0%}" for core, share in shares.items())
    print(f"{path.stem} {function}: {spilled} spills in {len(loops)} loops; with {most} FMAs, {figures}")
    return not spilled and shares[REFERENCE_CORE] >= LEAST_SHARE


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--llvm-mca", default="llvm-mca")
parser.add_argument("assembly", type=Path, nargs="+")
arguments = parser.parse_args()
passed = [check(arguments.llvm_mca, path, function) for path in arguments.assembly for function in LEAVES]
sys.exit(0 if all(passed) else f"a loop spills, or gets under {LEAST_SHARE:.0%} of the rate of {REFERENCE_CORE}")
