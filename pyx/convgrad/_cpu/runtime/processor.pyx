"""The processor: its instruction set, chosen at import, with that set's SIMD kernels and tuning, and its caches."""

from convgrad._core.problem cimport FLOAT64
from convgrad._cpu.kernels.simd cimport ADD, STREAM, WRITE, Features
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport clamp

import os

from convgrad._cpu.runtime.system import data_cache_bytes
from convgrad._cpu.runtime.tuning import PROCESSORS, USUAL


cdef extern from "runtime/platform.h" nogil:
    const Simd** compiled_simd_tables
    Features read_features()
    bint has_fast_vpmaddwd(int64_t vector_bytes)

cdef const Simd* float32_simd
cdef const Simd* float64_simd
cdef const Simd* own_table  # the chosen set's, which may have nothing but microkernels
cdef Tuning tuning
cdef str chosen_name

# Virtual machines report no cache, or a whole socket's; the limits keep blocks sensible either way.
cdef int64_t KIB = 1 << 10, MIB = 1 << 20
cdef int64_t l1_bytes = clamp(data_cache_bytes(1), 32 * KIB, 128 * KIB)
cdef int64_t l2_bytes = clamp(data_cache_bytes(2), 512 * KIB, 2 * MIB)
cdef int64_t l3_bytes = clamp(data_cache_bytes(3), 8 * MIB, 32 * MIB)


cdef const Simd* simd_for(Kind kind) noexcept nogil:
    return float64_simd if kind == FLOAT64 else float32_simd


cdef const Microkernel* dot_microkernel() noexcept nogil:
    return own_table.dot


cdef const Microkernel* integer_microkernel() noexcept nogil:
    return own_table.integer


cdef const Tuning* get_tuning() noexcept nogil:
    return &tuning


cdef int64_t cache_size(int level) noexcept nogil:
    require(1 <= level <= 3)
    return l1_bytes if level == 1 else l2_bytes if level == 2 else l3_bytes


cdef Mode write_mode(double result_bytes, bint accumulate) noexcept nogil:
    # How to store a result. One that would not stay in the cache beside its inputs is streamed, which spares reading
    # each of its lines before it is overwritten.
    if accumulate:
        return ADD
    return STREAM if result_bytes > tuning.streamed_l3 * l3_bytes else WRITE


cdef const Simd* find_simd(str name, int64_t real_bytes) except? NULL:
    # The table of this instruction set and sum type, or NULL if the build has none.
    cdef const Simd** table = compiled_simd_tables
    while table[0] and not (table[0].real_bytes == real_bytes and table[0].name.decode() == name):
        table += 1
    return table[0]


def compiled_sets():
    """The instruction sets that this build has kernels for, best first."""
    return [name for name in PROCESSORS if find_simd(name, sizeof(float))]


def instruction_sets(dict features=None):
    """Those of them that this processor can run. Tests give the `features` of another, as the struct Features."""
    present = features or <dict>read_features()
    needs = {name: <dict>find_simd(name, sizeof(float)).needs for name in compiled_sets()}
    return [name for name in needs if not any([bits & ~present[word] for word, bits in needs[name].items()])]


def instruction_set():
    return chosen_name


def cache_bytes():
    return l1_bytes, l2_bytes, l3_bytes


def use_instruction_set(name):
    """Switches the whole process. No call may be running."""
    global chosen_name, float32_simd, float64_simd, own_table, tuning
    names = instruction_sets()
    if name not in names:
        raise ValueError(f"CONVGRAD_ISA is {name!r}; expected one that this processor has: {', '.join(names)}")
    kernels_name, overrides = PROCESSORS[name]
    chosen_name, tuning = name, USUAL | overrides
    float32_simd, float64_simd = find_simd(kernels_name, sizeof(float)), find_simd(kernels_name, sizeof(double))
    own_table = find_simd(name, sizeof(float))
    if own_table == float32_simd and not has_fast_vpmaddwd(own_table.lanes * sizeof(float)):  # and it has no VNNI
        tuning.integer_speed = 1


def emulate_dot_microkernels():
    """Switches to the baseline with dot products of bfloat16 and of int16 in software, for tests."""
    global own_table
    use_instruction_set("baseline")
    own_table, tuning.integer_speed = find_simd("emulated_dot", sizeof(float)), USUAL["integer_speed"]


use_instruction_set(os.environ.get("CONVGRAD_ISA", "").strip().lower() or instruction_sets()[0])
