"""A client of version 1 runs on a later convgrad, built here, whose structs have all grown."""

import ctypes as c
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import convgrad
from support import c_table
from support.c_calls import OPERATIONS, table_call
from support.c_table import OK, VALUE_ERROR, sized
from support.c_table_2 import API
from support.processes import python_output

ROOT = Path(__file__).resolve().parents[2]
# Each struct's list of sizes, and a field that moves to its new end. The client then lacks that field, and must get
# its default, whatever is in the old place. The context's fields stay, as the engine is not built again.
GROWTH = {
    "convgrad_context": ("CONTEXT", "int64_t", "spare"),
    "convgrad_conv_options": ("CONV_OPTIONS", "int32_t", "algorithm"),
    "convgrad_columns_options": ("COLUMNS_OPTIONS", "int32_t", "layout"),
    "convgrad_slice_options": ("SLICE_OPTIONS", "int32_t", "accumulate"),
    "convgrad_prelu_options": ("PRELU_OPTIONS", "int32_t", "mode"),
    "convgrad_branch": ("BRANCH", "int64_t", "groups"),
    "convgrad_norm": ("NORM", "const convgrad_tensor *", "running_var"),
    "convgrad_unit_options": ("UNIT_OPTIONS", "double", "eps"),
}
BUILD = """
from Cython.Build import cythonize
from setuptools import Extension, setup

folders = [".", "convgrad/_cpu"]
modules = [Extension("*", [f"convgrad/{name}/*.pyx"], include_dirs=folders) for name in ("_core", "_bind")]
setup(packages=[], ext_modules=cythonize(modules, force=True, compiler_directives={"cdivision": True}))
"""


def grow(header, versions):
    for name, (sizes, kind, field) in GROWTH.items():
        body = re.search(rf"struct {name} \{{(.*?)\}}", header, re.DOTALL)[0]
        grown = re.sub(rf"\b{field};", "retired;", body).replace("}", f"int64_t gap;\n{kind} {field};\n}}")
        header = header.replace(body, grown)
        entry = re.search(rf"{sizes}_SIZES SIZES\(((?:.*\\\n)*.*)\)", versions)[1]
        versions = versions.replace(entry, f"{entry.replace(f' {field})', ' retired)')}, ENDING_IN({name}, {field})")
    return header, versions


def at_the_end_of_a_page(original):
    """A copy, any access past which ends the process."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    copy = type(original).from_buffer(pages, mmap.PAGESIZE - c.sizeof(original))
    c.memmove(c.addressof(copy), c.addressof(original), c.sizeof(original))
    assert c.CDLL(None).mprotect(c.c_void_p(c.addressof(copy) + c.sizeof(copy)), c.c_size_t(mmap.PAGESIZE), 0) == 0
    copy.original = original  # it keeps alive what the fields point to
    return copy


def run_the_client(operation):
    call, context = table_call(operation), at_the_end_of_a_page(sized(c_table.Context))
    structs = {"context": context}
    for name, argument in call.arguments.items():
        if type(argument).__name__ in GROWTH:
            c.memset(
                c.addressof(argument) + getattr(type(argument), GROWTH[type(argument).__name__][2]).offset, 0xFF, 4
            )
            structs[name] = call.arguments[name] = at_the_end_of_a_page(argument)

    for name, struct in structs.items():
        struct.size += 4  # between two versions
        assert getattr(API, operation)(context, *call.arguments.values()) == VALUE_ERROR
        expected = "" if struct is context else rf"{name}.size is {struct.size}; expected \d+"
        assert re.fullmatch(expected, context.message.decode())
        struct.size -= 4
    assert call.wrote_nothing()
    assert getattr(API, operation)(context, *call.arguments.values()) == OK, context.message
    assert call.matches_facade()
    assert (context.size, context.message) == (c.sizeof(context), b"")
    assert context.scratch_needed > 0


@pytest.mark.no_sanitizer
def test_structs_of_version_1_serve_a_later_version(tmp_path):
    installed = Path(convgrad.__file__).parent
    package = shutil.copytree(installed, tmp_path / "convgrad")
    for path in installed.parent.glob("convgrad.libs"):
        (tmp_path / path.name).symlink_to(path)
    # An installed package has no sources.
    shutil.copytree(ROOT / "pyx" / "convgrad", package, ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True)
    for path in (*package.glob("_core/*.so"), *package.glob("_bind/*.so")):
        path.unlink()
    versions = package / "_core" / "versions.pxd"
    texts = grow((ROOT / "include" / "convgrad.h").read_text(), versions.read_text())
    for path, text in zip((tmp_path / "convgrad.h", versions), texts, strict=True):
        path.write_text(text)
    command = [sys.executable, "-c", BUILD, "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"CFLAGS": "-O0 -g0 -w"}, check=True)

    client = f"""
        import runpy
        client = runpy.run_path({__file__!r})
        for operation in {list(OPERATIONS)}:
            client["run_the_client"](operation)
        print(client["convgrad"].__file__)
    """
    assert Path(python_output(client, cwd=tmp_path)).parent == package
