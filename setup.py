"""Builds one extension per .pyx file; the SIMD kernels are linked into `_cpu.runtime.processor`."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("pyx")
CPU = SOURCE / "convgrad" / "_cpu"
PADDLE = SOURCE / "convgrad" / "paddle"
KERNELS = CPU / "kernels"
PROCESSOR = "convgrad._cpu.runtime.processor"
SIMD_SOURCES = Path("build/simd")
DATA_PACKAGES = ["convgrad.include", "convgrad.cuda_src"]  # folders at the top of the checkout
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has none

# -ffp-contract=fast turns a * b + c into an FMA. Never add -ffast-math or -march=native.
COMPILE_FLAGS = ["-O2", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
# Cython passes the arrays of a const struct through temporaries that are not const. GCC and Clang name it apart.
COMPILE_FLAGS += ["-Wno-discarded-qualifiers", "-Wno-incompatible-pointer-types-discards-qualifiers"]
COMPILE_FLAGS += ["-Wno-unknown-warning-option"]
COMPILE_FLAGS += ["-DNDEBUG"]  # only the sanitizer build checks the preconditions
LINK_FLAGS = []
if os.environ.get("CONVGRAD_SANITIZE") == "1":
    LINK_FLAGS += ["-fsanitize=address,undefined"]
    # Python's own flags include -fwrapv, which would hide signed overflow.
    COMPILE_FLAGS += [*LINK_FLAGS, "-fno-sanitize-recover=all", "-fno-wrapv", "-fno-omit-frame-pointer", "-O1", "-g1"]
    COMPILE_FLAGS += ["-UNDEBUG"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "freethreading_compatible": True,
}


def extension(path: Path) -> Extension:
    name = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
    openmp = ["-fopenmp"] if path.is_relative_to(CPU) else []
    unwinding = ["-fexceptions"] if path.parent == PADDLE else []  # Paddle's errors are thrown through these frames
    headers = [Path("include/convgrad.h"), *path.parent.glob("*.h")]
    if path.is_relative_to(CPU):
        headers.append(KERNELS / "simd.h")
    if name == PROCESSOR:
        headers += KERNELS.glob("*.h")
    return Extension(
        name,
        [str(path)],
        depends=[str(header) for header in headers],
        include_dirs=["include", str(path.parent), str(CPU)],
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        py_limited_api=STABLE_ABI,
        extra_compile_args=COMPILE_FLAGS + openmp + unwinding,
        extra_link_args=LINK_FLAGS + openmp,
    )


def write_simd_sources() -> list[str]:
    """One file for each instruction set's header and each sum type, and one that lists their tables."""
    sources, tables = {}, []
    for header in sorted(KERNELS.glob("isa_*.h")):
        name = header.stem.removeprefix("isa_")
        for size in (4, 8):
            tables.append(table := f"{name}_float{8 * size}")
            sources[table] = (
                f'#define NAME "{name}"\n#define TABLE {table}\n#define REAL_BYTES {size}\n'
                f'#include "kernels/{header.name}"\n#include "kernels/table.h"\n'
            )
    sources["index"] = (
        f'#include "kernels/simd.h"\nextern const Simd {", ".join(tables)};\n'
        f"const Simd *compiled_simd_tables[] = {{&{', &'.join(tables)}, 0}};\n"
    )
    SIMD_SOURCES.mkdir(parents=True, exist_ok=True)
    paths = [SIMD_SOURCES / f"{name}.c" for name in sources]
    for path, text in zip(paths, sources.values(), strict=True):
        if not path.exists() or path.read_text() != text:  # a newer file would be compiled again
            path.write_text(text)
    return list(map(str, paths))


class BuildExtensions(build_ext):  # type: ignore[misc]
    """Runs Cython only when something is compiled, so that an sdist needs none of its output."""

    def build_extensions(self) -> None:
        translated = cythonize(
            self.extensions, build_dir="build/cython", include_path=[str(SOURCE)], compiler_directives=DIRECTIVES
        )
        for module, result in zip(self.extensions, translated, strict=True):
            module.sources = result.sources + (write_simd_sources() if module.name == PROCESSOR else [])
        super().build_extensions()


setup(
    ext_modules=[extension(path) for path in sorted(SOURCE.rglob("*.pyx"))],
    packages=[*find_packages(str(SOURCE), exclude=DATA_PACKAGES), *DATA_PACKAGES],
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": STABLE_ABI and "cp311"}, "build_ext": {"parallel": os.cpu_count()}},
)
