"""Builds one extension per .pyx file; the vector leaves are linked into `_cpu.runtime.processor`."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("pyx")
CPU = SOURCE / "convgrad" / "_cpu"
KERNELS = CPU / "kernels"
DATA_PACKAGES = ["convgrad.include", "convgrad.cuda_src"]  # folders at the top of the checkout

# -ffp-contract=fast turns a * b + c into an FMA. Never add -ffast-math or -march=native.
COMPILE_FLAGS = ["-O2", "-g0", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]
# Cython passes the arrays of a const struct through temporaries that are not const.
COMPILE_FLAGS += ["-Wno-discarded-qualifiers"]
LINK_FLAGS = []
if os.environ.get("CONVGRAD_SANITIZE") == "1":
    LINK_FLAGS += ["-fsanitize=address,undefined"]
    # Python's own flags include -fwrapv, which would hide signed overflow.
    COMPILE_FLAGS += [*LINK_FLAGS, "-fno-sanitize-recover=all", "-fno-wrapv", "-fno-omit-frame-pointer", "-O1", "-g1"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
}


def extension(path: Path) -> Extension:
    openmp = ["-fopenmp"] if path.is_relative_to(CPU) else []
    sources = [path]
    headers = [Path("include/convgrad.h"), *path.parent.glob("*.h")]
    if path.is_relative_to(CPU):
        headers += KERNELS / "leaves.h", CPU / "runtime" / "platform.h"
    if path == CPU / "runtime" / "processor.pyx":
        sources += sorted(KERNELS.glob("*.c"))
        headers += KERNELS.glob("*.h")
    return Extension(
        ".".join(path.relative_to(SOURCE).with_suffix("").parts),
        [str(source) for source in sources],
        depends=[str(header) for header in headers],
        include_dirs=["include", str(path.parent), str(CPU)],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=COMPILE_FLAGS + openmp,
        extra_link_args=LINK_FLAGS + openmp,
    )


class BuildExtensions(build_ext):  # type: ignore[misc]
    """Runs Cython only when something is compiled, so that an sdist needs none of its output."""

    def build_extensions(self) -> None:
        translated = cythonize(
            self.extensions, build_dir="build/cython", include_path=[str(SOURCE)], compiler_directives=DIRECTIVES
        )
        for module, result in zip(self.extensions, translated, strict=True):
            module.sources = result.sources
        super().build_extensions()


setup(
    ext_modules=[extension(path) for path in sorted(SOURCE.rglob("*.pyx"))],
    packages=[*find_packages(str(SOURCE), exclude=DATA_PACKAGES), *DATA_PACKAGES],
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"parallel": os.cpu_count()}},
)
