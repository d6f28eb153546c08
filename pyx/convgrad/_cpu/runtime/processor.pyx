"""The processor: its instruction set, chosen at import, and its caches."""

import os

from libc.stdint cimport uint32_t

from convgrad._core.problem cimport FLOAT64
from convgrad._cpu.kernels.leaves cimport ADD, STREAM, WRITE, emulated_dot_tile, find_cache_bytes
from convgrad._cpu.runtime.integers cimport clamp


cdef extern from "runtime/instruction_sets.h" nogil:
    ctypedef struct InstructionSet:
        const char* name
        const Leaves* float32
        const Leaves* float64
        TileLeaf dot_tile

    ctypedef struct Features:
        uint32_t leaf1_ecx, leaf7_ebx, leaf7_1_eax, xcr0

    Features read_features()
    int find_instruction_sets(Features features, InstructionSet* sets)

cdef InstructionSet available[4]
cdef int available_count = find_instruction_sets(read_features(), available)
cdef InstructionSet chosen = available[0]

# Virtual machines report no cache, or a whole socket's; the limits keep blocks sensible either way.
cdef int64_t caches[3]
caches[0] = clamp(find_cache_bytes(1), 32 << 10, 128 << 10)
caches[1] = clamp(find_cache_bytes(2), 512 << 10, 2 << 20)
caches[2] = clamp(find_cache_bytes(3), 8 << 20, 32 << 20)


cdef const Leaves* leaves_for(Kind kind) noexcept nogil:
    return chosen.float64 if kind == FLOAT64 else chosen.float32


cdef TileLeaf dot_tile() noexcept nogil:
    return chosen.dot_tile


cdef int64_t cache_size(int level) noexcept nogil:
    return caches[level - 1]


cdef Mode write_mode(double result_bytes, bint accumulate) noexcept nogil:
    # A result that would not stay in the cache beside its inputs is written without being fetched first.
    if accumulate:
        return ADD
    return STREAM if result_bytes > caches[2] // 4 else WRITE


def instruction_sets():
    return [available[index].name.decode() for index in range(available_count)]


def instruction_sets_with(Features features):
    """Those of an x86 processor with these registers, for tests."""
    cdef InstructionSet sets[4]
    return [sets[index].name.decode() for index in range(find_instruction_sets(features, sets))]


def instruction_set():
    return chosen.name.decode()


def cache_bytes():
    return caches[0], caches[1], caches[2]


def use_instruction_set(name):
    """Switches the whole process. No call may be running."""
    global chosen
    names = instruction_sets()
    if name not in names:
        raise ValueError(f"CONVGRAD_ISA is {name!r}; expected one that this processor has: {', '.join(names)}")
    chosen = available[<int>names.index(name)]


def emulate_dot_tile():
    """Switches to the baseline with a software bfloat16 dot product, for tests."""
    use_instruction_set("baseline")
    chosen.dot_tile = emulated_dot_tile


use_instruction_set(os.environ.get("CONVGRAD_ISA", "").strip().lower() or instruction_set())
