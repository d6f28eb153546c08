"""The processor's name, and its limits as measured by probe.c."""

import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measure.process import pin
from benchmarks.measure.results import Limits


def processor_name() -> str:
    """Virtual machines often give a vague model name, so the family, vector extensions and caches go with it."""
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    info = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_core.splitlines())}
    details = [f"family {info['cpu family']} model {info['model']}"] if "cpu family" in info else []
    details += [flag for flag in ("avx512_bf16", "avx512f", "avx2") if flag in info.get("flags", "").split()][:1]
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index[23]")):
        details.append(f"L{(cache / 'level').read_text().strip()} {(cache / 'size').read_text().strip()}")
    return f"{info.get('model name', platform.machine())} ({', '.join(details)})"


def measure_limits(threads: int, avx2: bool) -> dict[str, Limits]:
    """The limits for each type."""
    target = ["-mavx2", "-mfma"] if avx2 else ["-march=native"]
    with tempfile.TemporaryDirectory() as folder:
        probe, source = Path(folder, "probe"), Path(__file__).with_name("probe.c")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, "-O2", "-fopenmp", "-ffp-contract=fast", *target, source, "-o", probe], check=True)
        variables = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "true"}
        output = subprocess.check_output([probe], env=variables, preexec_fn=lambda: pin(threads))
    float32, bfloat16, bandwidth = map(float, output.split())
    peaks = {"float32": float32, "float64": float32 / 2, "bfloat16": max(float32, bfloat16)}
    return {dtype: Limits(peak, bandwidth) for dtype, peak in peaks.items()}
