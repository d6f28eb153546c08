"""JAX's convolutions on the CPU, run by convgrad. It needs the ``jax`` extra."""

from convgrad._adapter.versions import expect_known_version

expect_known_version("jax")

import functools
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import jax

from convgrad._adapter.report import Report
from convgrad._adapter.switch import Switch
from convgrad.jax._calls import TARGET
from convgrad.jax._handler import make_handler
from convgrad.jax._lowering import Rule, install_rule, installed_rule, lower, recorder

__all__ = ["disable", "enable", "is_enabled", "report"]

_FFI_MAJOR = 0


def enable(algorithm: str = "auto") -> AbstractContextManager[None]:
    """Run ``lax.conv_general_dilated`` on convgrad in whatever JAX compiles for one CPU device, from now on.

    In a ``with`` statement it lasts until the block ends. A change clears JAX's caches, so functions that were compiled
    before are compiled again. What convgrad cannot do stays with XLA, and the logger ``convgrad.jax`` says why at
    ``INFO``.

    `algorithm` is as for `convgrad.conv`.

    Raises
    ------
    RuntimeError
        If this JAX has a version of XLA's FFI that convgrad does not know.
    """
    _known_ffi_version()
    return _switch.enable(algorithm)


def disable() -> None:
    """Undo `enable`."""
    _switch.disable()


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return _switch.is_enabled


def report() -> Report:
    """List the convolutions that JAX compiles within a ``with`` block, for convgrad or for XLA.

    The result prints as a table. Its ``entries`` are named tuples of ``operator``, ``shapes``, ``reason`` (None for
    those on convgrad), ``calls`` and ``seconds``. Compiled code is not watched as it runs, so ``calls`` counts
    compilations, and ``seconds`` is 0.
    """
    return Report(recorder)


def _known_ffi_version() -> tuple[int, int]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    found = dict(re.findall(r"^#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header, re.MULTILINE))
    if found.get("MAJOR") != str(_FFI_MAJOR):
        raise RuntimeError(
            f"JAX {jax.__version__} has major version {found.get('MAJOR', 'unknown')} of XLA's FFI; "
            f"expected {_FFI_MAJOR}: install an older JAX or a newer convgrad"
        )
    return _FFI_MAJOR, int(found["MINOR"])


@functools.cache
def _prepare() -> Rule:
    """Returns JAX's own rule."""
    jax.ffi.register_ffi_target(TARGET, make_handler(*_known_ffi_version()), platform="cpu")
    return installed_rule()


def _apply(algorithm: str | None) -> None:
    fallback = _prepare()
    install_rule(fallback if algorithm is None else functools.partial(lower, fallback, algorithm))
    jax.clear_caches()


_switch = Switch(_apply)
with suppress(RuntimeError):  # which `enable` raises again
    _prepare()  # now, so that a serialized executable finds its handler with no call of `enable`
