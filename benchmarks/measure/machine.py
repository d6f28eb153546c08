"""The processor's name and cores, and its limits as measured by probe.c."""

import os
import platform
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


def core_count() -> int:
    """In a contender's process, this is the number of threads that it should use."""
    return len(os.sched_getaffinity(0))


def processor_name() -> str:
    """Virtual machines often give a vague model name, so the family, vector extensions and caches go with it."""
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    info = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_core.splitlines())}
    details = [f"family {info['cpu family']} model {info['model']}"] if "cpu family" in info else []
    details += [flag for flag in ("avx512_bf16", "avx512f", "avx2") if flag in info.get("flags", "").split()][:1]
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index[23]")):
        details.append(f"L{(cache / 'level').read_text().strip()} {(cache / 'size').read_text().strip()}")
    return f"{info.get('model name', platform.machine())} ({', '.join(details)})"


@dataclass(frozen=True)
class Roofline:
    flops_per_second: dict[str, float]  # by type
    bytes_per_second: float  # read plus written, in a copy with streaming stores


def measure_roofline() -> Roofline:
    """On this process's cores, and with AVX2 alone if convgrad is held to that.

    The better of two probes counts, as a disturbed one reads low, which would flatter a kernel's share.
    """
    target = ["-mavx2", "-mfma"] if os.environ.get("CONVGRAD_ISA") == "avx2" else ["-march=native"]
    with tempfile.TemporaryDirectory() as folder:
        probe, source = Path(folder, "probe"), Path(__file__).with_name("probe.c")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, "-O2", "-fopenmp", "-ffp-contract=fast", *target, source, "-o", probe], check=True)
        variables = os.environ | {"OMP_NUM_THREADS": str(core_count()), "OMP_PROC_BIND": "true"}
        first, second = (map(float, subprocess.check_output([probe], env=variables).split()) for _ in range(2))
    float32, bfloat16, bandwidth = map(max, first, second)
    return Roofline({"float32": float32, "float64": float32 / 2, "bfloat16": max(float32, bfloat16)}, bandwidth)
