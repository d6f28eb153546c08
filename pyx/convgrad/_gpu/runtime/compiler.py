"""Compiles variants of the source files, through a disk cache that processes can share."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple, TypeAlias

from platformdirs import user_cache_path
from pycuda import compiler

from convgrad._gpu.runtime.options import COMMON_OPTIONS

Defines: TypeAlias = tuple[tuple[str, int | str], ...]

SOURCES = Path(str(files("convgrad.cuda_src")))
HOPPER = "sm_90"


class Variant(NamedTuple):
    file: str
    defines: Defines


@functools.cache
def _fingerprint(sources: Path, file: str) -> bytes:
    """Of everything but the options that decides what nvcc produces."""
    texts = [path.read_bytes() for path in (sources / file, *sorted(sources.glob("*.cuh")))]
    return hashlib.sha256(b"".join([compiler.get_nvcc_version("nvcc").encode(), *texts])).digest()


def options_for(defines: Defines) -> list[str]:
    return [*COMMON_OPTIONS, *(f"-D{name}={value}" for name, value in defines)]


def target_of(architecture: str) -> str:
    """Hopper's own instructions need a target of their own."""
    return f"{HOPPER}a" if architecture == HOPPER else architecture


def cubins_of(variants: Sequence[Variant], architecture: str) -> list[bytes]:
    """On every core."""
    if not variants:
        return []
    work = [(*variant, architecture) for variant in variants]
    try:
        pool = ThreadPool(min(len(work), len(os.sched_getaffinity(0))))
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread once the main one has ended
        return [_cubin_of(*each) for each in work]
    with pool:
        return pool.starmap(_cubin_of, work, chunksize=1)


def _cubin_of(file: str, defines: Defines, architecture: str) -> bytes:
    options = options_for(defines)
    key = hashlib.sha256(_fingerprint(SOURCES, file) + " ".join([architecture, *options]).encode()).hexdigest()
    cached: Path = user_cache_path("convgrad") / f"{Path(file).stem}-{key[:32]}.cubin"
    with suppress(OSError):
        return cached.read_bytes()
    cubin: bytes = compiler.compile(
        f'#include "{file}"\n',
        options=options,
        no_extern_c=True,
        arch=target_of(architecture),
        cache_dir=False,
        include_dirs=[str(SOURCES)],
    )
    # A cache that cannot be written only costs time.
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cached.parent, suffix=".partial", delete=False) as partial:
            partial.write(cubin)
        os.replace(partial.name, cached)
    return cubin
