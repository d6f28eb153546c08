"""Which instruction sets an x86 processor gets, from made-up CPUID registers."""

import platform
import re
from pathlib import Path

import pytest

from convgrad._cpu.runtime import processor

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="is about x86 processors")

# Each feature's register and bit, and the sets that need it. Linux calls SSE3 pni.
AVX512 = ("avx512_bf16", "avx512_vnni", "avx512")
AVX = (*AVX512, "avx2_vnni", "avx2")
BEST_FIRST = [*AVX, "baseline"]
FEATURES = {
    "pni": ("leaf1_ecx", 0, AVX),
    "ssse3": ("leaf1_ecx", 9, AVX),
    "fma": ("leaf1_ecx", 12, AVX),
    "sse4_1": ("leaf1_ecx", 19, AVX),
    "sse4_2": ("leaf1_ecx", 20, AVX),
    "popcnt": ("leaf1_ecx", 23, AVX),
    "osxsave": ("leaf1_ecx", 27, AVX),
    "avx": ("leaf1_ecx", 28, AVX),
    "f16c": ("leaf1_ecx", 29, AVX),
    "avx2": ("leaf7_ebx", 5, AVX),
    "bmi2": ("leaf7_ebx", 8, AVX),
    "avx512f": ("leaf7_ebx", 16, AVX512),
    "avx512dq": ("leaf7_ebx", 17, AVX512),
    "avx512bw": ("leaf7_ebx", 30, AVX512),
    "avx512vl": ("leaf7_ebx", 31, AVX512),
    "avx512vnni": ("leaf7_ecx", 11, ("avx512_bf16", "avx512_vnni")),
    "avxvnni": ("leaf7_1_eax", 4, ("avx2_vnni",)),
    "avx512bf16": ("leaf7_1_eax", 5, ("avx512_bf16",)),
    "saved xmm": ("xcr0", 1, AVX),
    "saved ymm": ("xcr0", 2, AVX),
    "saved masks": ("xcr0", 5, AVX512),
    "saved zmm0-15": ("xcr0", 6, AVX512),
    "saved zmm16-31": ("xcr0", 7, AVX512),
}


def sets_with(names):
    registers = {register: 0 for register, _, _ in FEATURES.values()}
    for register, bit, _ in map(FEATURES.get, names):
        registers[register] |= 1 << bit
    return processor.instruction_sets(registers)


@pytest.mark.parametrize("missing", FEATURES)
def test_a_set_needs_each_of_its_features(missing):
    expected = [name for name in processor.compiled_sets() if name not in FEATURES[missing][2]]
    assert sets_with(FEATURES.keys() - {missing}) == expected


@pytest.mark.parametrize("best", processor.compiled_sets())
def test_the_features_suffice_whoever_made_the_processor(best):
    """Those of AVX2 are a Hygon's."""
    assert sets_with(name for name, (_, _, needed_by) in FEATURES.items() if best in needed_by)[0] == best


def test_only_an_old_compiler_leaves_out_a_set():
    module = Path(processor.__file__).read_bytes()
    gcc = re.search(rb"GCC: \(.*?\) (\d+)\.", module)
    unknown = {b"9": ("avx512_bf16", "avx2_vnni"), b"10": ("avx2_vnni",)}.get(gcc and gcc[1], ())
    assert processor.compiled_sets() == [name for name in BEST_FIRST if name not in unknown]


def test_every_feature_that_the_leaves_are_compiled_with_is_checked():
    sources = list((Path(__file__).parents[3] / "pyx/convgrad/_cpu/kernels").glob("isa_avx*.h"))
    assert sources
    for source in sources:
        own_set = source.stem.removeprefix("isa_")
        for name in re.search(r'TARGET\("(.*)"\)', source.read_text())[1].split(","):
            assert name in FEATURES
            assert own_set not in sets_with(FEATURES.keys() - {name})


def test_this_processor_is_read_as_linux_reads_it():
    listed = re.search(r"flags\s*:(.*)", Path("/proc/cpuinfo").read_text())[1]
    flags = listed.replace("512_bf", "512bf").replace("_vnni", "vnni").split()
    # Linux hides the features whose registers it does not save.
    unlisted = [name for name in FEATURES if name.startswith(("saved", "osxsave"))]
    assert processor.instruction_sets() == sets_with(FEATURES.keys() & {*flags, *unlisted})
