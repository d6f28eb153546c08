"""Compiled programs rely on the header's offsets and constants. Only a struct that starts with `size` may change, and
then it has to grow, so that they are refused and never misread."""

import ctypes as c
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import convgrad
from convgrad._activations import ACTIVATIONS
from support.c_table import API, STRUCTS

CONSTANTS = {
    "OK VALUE_ERROR TYPE_ERROR INDEX_ERROR MEMORY_ERROR CANCELLED": range(6),
    "DEVICE_CPU DEVICE_CUDA DEVICE_CUDA_HOST": (1, 2, 3),
    "INT UINT FLOAT OPAQUE BFLOAT COMPLEX BOOL": range(7),
    "CHANNELS_FIRST CHANNELS_LAST": range(2),
    "ALGORITHM_AUTO ALGORITHM_DIRECT ALGORITHM_FAST": range(3),
    "PAD_ZEROS PAD_REFLECT PAD_SYMMETRIC PAD_EDGE PAD_WRAP": range(5),
    "PRELU_AUTO PRELU_ALL PRELU_CHANNEL PRELU_ELEMENT": range(4),
    "UNIT_TRAIN UNIT_FROZEN UNIT_INFER": range(3),
    "ACT_NONE ACT_RELU ACT_RELU6 ACT_LEAKY_RELU ACT_SILU ACT_HARDSWISH ACT_GELU ACT_PRELU": range(8),
    "MESSAGE_BYTES MAX_RANK": (512, 64),
}
LANGUAGES = {"C99": ["cc", "-xc", "-std=c99"], "C++": ["c++", "-xc++", "-std=c++11"]}


def compile_facts(facts, language="C99", preamble=""):
    source = preamble + "#include <convgrad.h>\n"
    source += "".join(f"typedef char fact_{index}[({fact}) ? 1 : -1];\n" for index, fact in enumerate(facts))
    folders = [f"-I{folder}" for folder in (convgrad.get_include(), sysconfig.get_path("include"))]
    command = [*LANGUAGES[language], "-pedantic", "-Wall", "-Wextra", "-Werror", *folders, "-fsyntax-only", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


def pinned_facts():
    yield f"CONVGRAD_API_VERSION == {API.version}"
    for names, values in CONSTANTS.items():
        yield from (f"CONVGRAD_{name} == {value}" for name, value in zip(names.split(), values, strict=True))
    yield from (f"CONVGRAD_ACT_{str(name).upper()} == {entry.code}" for name, entry in ACTIVATIONS.items())
    for name, struct in STRUCTS.items():
        yield f"sizeof({name}) == {c.sizeof(struct)}"
        for member, kind in struct._fields_:
            yield f"offsetof({name}, {member}) == {getattr(struct, member).offset}"
            yield f"sizeof((({name} *)0)->{member}) == {c.sizeof(kind)}"


@pytest.mark.parametrize("preamble", ["", "#include <Python.h>\n"], ids=["alone", "after Python.h"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_the_header_has_these_offsets_and_constants(language, preamble):
    process = compile_facts(pinned_facts(), language, preamble)
    assert process.returncode == 0, process.stderr


def test_a_moved_entry_would_be_noticed():
    assert "fact_0" in compile_facts(["offsetof(convgrad_api, conv) == 16"]).stderr


def test_the_bindings_fill_every_entry_of_the_table():
    names = re.findall(r"convgrad_status \(\*(\w+)\)", Path(convgrad.get_include(), "convgrad.h").read_text())
    entries = (c.c_void_p * len(names)).from_address(c.addressof(API) + type(API).conv.offset)
    assert "describe_buffer" in names
    assert [name for name, entry in zip(names, entries, strict=True) if not entry] == []
