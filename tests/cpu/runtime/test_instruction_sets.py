"""Which instruction sets an x86 processor gets, from made-up CPUID registers."""

import platform
import re
from pathlib import Path

import pytest

from convgrad._cpu.runtime import processor

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="is about x86 processors")

BEST_FIRST = ["avx512_bf16", "avx512", "avx2", "baseline"]
# Each feature's register and bit, and the best set that does without it. Linux calls SSE3 pni.
FEATURES = {
    "pni": ("leaf1_ecx", 0, "baseline"),
    "ssse3": ("leaf1_ecx", 9, "baseline"),
    "fma": ("leaf1_ecx", 12, "baseline"),
    "sse4_1": ("leaf1_ecx", 19, "baseline"),
    "sse4_2": ("leaf1_ecx", 20, "baseline"),
    "popcnt": ("leaf1_ecx", 23, "baseline"),
    "osxsave": ("leaf1_ecx", 27, "baseline"),
    "avx": ("leaf1_ecx", 28, "baseline"),
    "f16c": ("leaf1_ecx", 29, "baseline"),
    "avx2": ("leaf7_ebx", 5, "baseline"),
    "bmi2": ("leaf7_ebx", 8, "baseline"),
    "avx512f": ("leaf7_ebx", 16, "avx2"),
    "avx512dq": ("leaf7_ebx", 17, "avx2"),
    "avx512bw": ("leaf7_ebx", 30, "avx2"),
    "avx512vl": ("leaf7_ebx", 31, "avx2"),
    "avx512bf16": ("leaf7_1_eax", 5, "avx512"),
    "saved xmm": ("xcr0", 1, "baseline"),
    "saved ymm": ("xcr0", 2, "baseline"),
    "saved masks": ("xcr0", 5, "avx2"),
    "saved zmm0-15": ("xcr0", 6, "avx2"),
    "saved zmm16-31": ("xcr0", 7, "avx2"),
}


def sets_with(names):
    registers = {register: 0 for register, _, _ in FEATURES.values()}
    for register, bit, _ in map(FEATURES.get, names):
        registers[register] |= 1 << bit
    return processor.instruction_sets(registers)


def sets_from(best):
    return [name for name in BEST_FIRST[BEST_FIRST.index(best) :] if name in processor.compiled_sets()]


@pytest.mark.parametrize("missing", FEATURES)
def test_a_set_needs_each_of_its_features(missing):
    assert sets_with(FEATURES.keys() - {missing}) == sets_from(FEATURES[missing][2])


@pytest.mark.parametrize("best", BEST_FIRST)
def test_the_features_suffice_whoever_made_the_processor(best):
    """Those of AVX2 are a Hygon's."""
    lower = BEST_FIRST[BEST_FIRST.index(best) + 1 :]
    assert sets_with(name for name, (_, _, without) in FEATURES.items() if without in lower) == sets_from(best)


def test_only_an_old_compiler_leaves_out_a_set():
    module = Path(processor.__file__).read_bytes()
    is_from_gcc_9 = re.search(rb"GCC: \(.*?\) 9\.", module)
    assert processor.compiled_sets() == (BEST_FIRST[1:] if is_from_gcc_9 else BEST_FIRST)


def test_every_feature_that_the_leaves_are_compiled_with_is_checked():
    sources = list((Path(__file__).parents[3] / "pyx/convgrad/_cpu/kernels").glob("isa_avx*.h"))
    assert sources
    for source in sources:
        own_set = source.stem.removeprefix("isa_")
        for name in re.search(r'TARGET\("(.*)"\)', source.read_text())[1].split(","):
            assert name in FEATURES
            assert own_set not in sets_with(FEATURES.keys() - {name})


def test_this_processor_is_read_as_linux_reads_it():
    flags = re.search(r"flags\s*:(.*)", Path("/proc/cpuinfo").read_text())[1].replace("512_bf", "512bf").split()
    # Linux hides the features whose registers it does not save.
    unlisted = [name for name in FEATURES if name.startswith(("saved", "osxsave"))]
    assert processor.instruction_sets() == sets_with(FEATURES.keys() & {*flags, *unlisted})
