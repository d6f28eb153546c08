"""The processor: its instruction set, chosen at import, with that set's leaves and tuning, and its caches."""

from convgrad._core.problem cimport FLOAT64
from convgrad._cpu.kernels.simd cimport ADD, STREAM, WRITE, Features
from convgrad._cpu.runtime.integers cimport clamp

import os

from convgrad._cpu.runtime.system import data_cache_bytes
from convgrad._cpu.runtime.tuning import PROCESSORS, USUAL


cdef extern from "runtime/platform.h" nogil:
    const Simd** compiled_simd_tables
    Features read_features()

cdef const Simd* float32_simd
cdef const Simd* float64_simd
cdef const Microkernel* dot
cdef Tuning numbers
cdef str chosen

# Virtual machines report no cache, or a whole socket's; the limits keep blocks sensible either way.
cdef int64_t caches[3]
caches[0] = clamp(data_cache_bytes(1), 32 << 10, 128 << 10)
caches[1] = clamp(data_cache_bytes(2), 512 << 10, 2 << 20)
caches[2] = clamp(data_cache_bytes(3), 8 << 20, 32 << 20)


cdef const Simd* simd_for(Kind kind) noexcept nogil:
    return float64_simd if kind == FLOAT64 else float32_simd


cdef const Microkernel* dot_microkernel() noexcept nogil:
    return dot


cdef const Tuning* get_tuning() noexcept nogil:
    return &numbers


cdef int64_t cache_size(int level) noexcept nogil:
    return caches[level - 1]


cdef Mode write_mode(double result_bytes, bint accumulate) noexcept nogil:
    # A result that would not stay in the cache beside its inputs is written without being fetched first.
    if accumulate:
        return ADD
    return STREAM if result_bytes > numbers.streamed_l3 * caches[2] else WRITE


cdef const Simd* find_simd(str name, int64_t real_bytes) except? NULL:
    cdef const Simd** each = compiled_simd_tables
    while each[0] and not (each[0].real_bytes == real_bytes and each[0].name.decode() == name):
        each += 1
    return each[0]


def compiled_sets():
    return [name for name in PROCESSORS if find_simd(name, 4)]


def instruction_sets(dict features=None):
    """Those that this processor runs, best first; or, for tests, one with these registers."""
    present = features or <dict>read_features()
    needs = {name: <dict>find_simd(name, 4).needs for name in compiled_sets()}
    return [name for name in needs if not any([bits & ~present[word] for word, bits in needs[name].items()])]


def instruction_set():
    return chosen


def cache_bytes():
    return caches[0], caches[1], caches[2]


def use_instruction_set(name):
    """Switches the whole process. No call may be running."""
    global chosen, dot, float32_simd, float64_simd, numbers
    names = instruction_sets()
    if name not in names:
        raise ValueError(f"CONVGRAD_ISA is {name!r}; expected one that this processor has: {', '.join(names)}")
    simd, own_numbers = PROCESSORS[name]
    chosen, numbers = name, USUAL | own_numbers
    float32_simd, float64_simd = find_simd(simd, 4), find_simd(simd, 8)
    dot = find_simd(name, 4).dot


def emulate_dot_microkernel():
    """Switches to the baseline with a software bfloat16 dot product, for tests."""
    global dot
    use_instruction_set("baseline")
    dot = find_simd("emulated_dot", 4).dot


use_instruction_set(os.environ.get("CONVGRAD_ISA", "").strip().lower() or instruction_sets()[0])
