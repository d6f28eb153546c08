"""What nvcc makes of a kernel for an H100: its registers, and how many bytes it asks for before it needs the first."""

import functools
import os
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from convgrad._gpu.runtime import compiler

REGISTER_BYTES = 4
PASSES = 4  # through a loop, which fill the longest pipeline of copies
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}  # of a load, in bytes
_INSTRUCTION = re.compile(r"(?:/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)\s*([^;]*);)|^(\.L_\w+):", re.M)


class Instruction(NamedTuple):
    """Or a label, with no opcode."""

    opcode: str
    operands: str
    label: str

    @property
    def kind(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def width(self) -> int:
        return next((_WIDTHS[part] for part in self.opcode.split(".") if part in _WIDTHS), REGISTER_BYTES)

    @property
    def registers(self) -> list[int]:
        """The one that it writes comes first."""
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]


@dataclass(frozen=True)
class Assembly:
    registers: int
    spilled_bytes: int
    bytes_in_flight: int  # of one thread


def assembly_of(kernel: str, variant: compiler.Variant) -> Assembly:
    report, listing = _compiled(variant)
    pattern = rf"properties for {kernel}\n.*?(\d+) bytes spill stores.*\n.*?Used (\d+) registers"
    ((spills, registers),) = re.findall(pattern, report)
    code = listing.split(f"\n.text.{kernel}:")[1].split("\n.text.")[0]
    return Assembly(int(registers), int(spills), bytes_in_flight(code))


@functools.cache
def _compiled(variant: compiler.Variant) -> tuple[str, str]:
    """The report of ptxas, and the disassembly."""
    nvdisasm = next(file for file in metadata.files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm").locate()
    with TemporaryDirectory() as folder:
        cubin = str(Path(folder, "kernel.cubin"))
        target = compiler.target_of(compiler.HOPPER)
        command = [os.environ["CUDA_EMULATOR_NVCC"], "-cubin", f"-arch={target}", "-Xptxas=-v", "-o", cubin]
        command += [*compiler.options_for(variant.defines), str(compiler.SOURCES / variant.file)]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return report, subprocess.check_output([str(nvdisasm), "--print-code", cubin], text=True)


def bytes_in_flight(code: str) -> int:
    """The most bytes of global memory that a thread waits for at once, in the most deeply nested loops that load any.

    Every instruction of a loop is taken to run, so this is an upper bound where a predicate turns a load off.
    """
    instructions = [Instruction(*found) for found in _INSTRUCTION.findall(code)]
    loops = [loop for loop in _loops(instructions) if any(instructions[at].kind in ("LDG", "LDGSTS") for at in loop)]
    depths = [sum(_contains(outer, loop) for outer in loops) for loop in loops]
    deepest = [loop for loop, depth in zip(loops, depths, strict=True) if depth == max(depths)]
    bodies = [instructions[loop.start : loop.stop] * PASSES for loop in deepest]
    return max((max(_peak_of_loads(body), _peak_of_copies(body)) for body in bodies), default=0)


def _loops(instructions: list[Instruction]) -> list[range]:
    """Each runs from a label to the last branch back to it."""
    places = {instruction.label: at for at, instruction in enumerate(instructions) if instruction.label}
    ends = {}
    for at, instruction in enumerate(instructions):
        if instruction.kind == "BRA" and (start := places[re.findall(r"\.L_\w+", instruction.operands)[0]]) < at:
            ends[start] = at + 1
    return [range(start, end) for start, end in ends.items()]


def _contains(outer: range, inner: range) -> bool:
    return outer != inner and outer.start <= inner.start and inner.stop <= outer.stop


def _peak_of_loads(body: list[Instruction]) -> int:
    """A load is in flight until an instruction reads its register, or that of a later load."""
    pending: list[Instruction] = []
    peak = 0
    for instruction in body:
        used = set(instruction.registers if instruction.kind.startswith("ST") else instruction.registers[1:])
        arrived = [at for at, load in enumerate(pending) if used.intersection(_targets(load))]
        pending = pending[max(arrived, default=-1) + 1 :]
        if instruction.kind == "LDG":
            # A load into the same registers is the other arm of a branch.
            pending = [load for load in pending if _targets(load) != _targets(instruction)] + [instruction]
            peak = max(peak, sum(load.width for load in pending))
    return peak


def _targets(load: Instruction) -> range:
    return range(load.registers[0], load.registers[0] + max(load.width // REGISTER_BYTES, 1))


def _peak_of_copies(body: list[Instruction]) -> int:
    """Copies to shared memory are committed in groups, and a wait names how many of the last may stay in flight."""
    if not any(instruction.kind == "DEPBAR" for instruction in body):
        return 0  # it only fills the pipeline
    groups, uncommitted, peak = list[int](), 0, 0
    for instruction in body:
        if instruction.kind == "LDGSTS":
            uncommitted += instruction.width
            peak = max(peak, sum(groups) + uncommitted)
        elif instruction.kind == "LDGDEPBAR":
            groups, uncommitted = [*groups, uncommitted], 0
        elif instruction.kind == "DEPBAR":
            staying = int(instruction.operands.split(",")[1], 16)
            groups = groups[max(len(groups) - staying, 0) :]
    return peak
