"""JAX's convolutions on the CPU, run by convgrad. It needs the ``jax`` extra."""

import functools
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import jax

from convgrad._adapter.switch import Setting, expect_algorithm
from convgrad.jax._calls import TARGET
from convgrad.jax._handler import make_handler
from convgrad.jax._lowering import Rule, install_rule, installed_rule, lower

__all__ = ["disable", "enable", "is_enabled"]

_OLDEST_JAX = (0, 8, 0)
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
        If this JAX is too old, or has a version of XLA's FFI that convgrad does not know.
    """
    expect_algorithm(algorithm)
    _known_ffi_version()
    return _setting.switch(algorithm)


def disable() -> None:
    """Undo `enable`."""
    _setting.switch(None)


def is_enabled() -> bool:
    """Whether `enable` is in force."""
    return _setting.algorithm is not None


def _known_ffi_version() -> tuple[int, int]:
    if jax.__version_info__ < _OLDEST_JAX:
        raise RuntimeError(f"JAX has version {jax.__version__}; expected {'.'.join(map(str, _OLDEST_JAX))} or later")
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
    stock = _prepare()
    install_rule(stock if algorithm is None else functools.partial(lower, stock, algorithm))
    jax.clear_caches()


_setting = Setting(_apply)
with suppress(RuntimeError):  # which `enable` raises again
    _prepare()  # now, so that a serialized executable finds its handler with no call of `enable`
