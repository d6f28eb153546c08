"""Runs pytest on a build made with CONVGRAD_SANITIZE=1: python tools/sanitize.py BUILD [PYTEST ARGUMENTS]."""

import importlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

RESTARTED = "--restarted"


def runtime_libraries() -> list[str]:
    """AddressSanitizer, and the C++ runtime that it must find at start-up for NumPy's exceptions to work."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    address, cpp = (
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    )
    if not Path(address).is_absolute():
        sys.exit(f"{compiler[0]} has no libasan.so: set CC to a GCC that has it")
    return [address, cpp]


def restart_under_sanitizers(build: Path, arguments: list[str]) -> None:
    """Python itself is not instrumented, so the runtime has to be loaded before it starts."""
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtime_libraries()),
        "PYTHONPATH": str(build),
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide overruns of small blocks
        # Python leaks at exit by design, and a request that is too large must still give MemoryError.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    os.execve(sys.executable, [sys.executable, __file__, RESTARTED, str(build), *arguments], environment)


def import_instrumented(build: Path) -> None:
    """Imports convgrad before pytest can find another copy, and checks every extension that it loads."""
    importlib.import_module("convgrad")
    files = [Path(module.__file__ or "") for name, module in sys.modules.items() if name.startswith("convgrad.")]
    extensions = [file for file in files if file.suffix == ".so"]
    if not extensions:
        sys.exit("convgrad loaded no extension")
    for extension in extensions:
        code = extension.read_bytes()
        if not (extension.is_relative_to(build) and b"__asan_init" in code and b"__ubsan_handle" in code):
            sys.exit(f"{extension} is not an instrumented extension of {build}")
    if not any(b"__assert_fail" in extension.read_bytes() for extension in extensions):
        sys.exit(f"the extensions of {build} were compiled without their assertions")
    print(f"testing {len(extensions)} instrumented extensions from {build}")


def main(arguments: list[str]) -> None:
    if arguments[0] != RESTARTED:
        restart_under_sanitizers(Path(arguments[0]).resolve(), arguments[1:])
    import_instrumented(Path(arguments[1]))
    # A report ends the process, so it would be lost if pytest captured the file descriptors.
    sys.exit(pytest.main(["--capture=sys", *arguments[2:]]))


if __name__ == "__main__":
    main(sys.argv[1:])
