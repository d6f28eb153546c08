"""Knows the algorithms, and gives a pass the one with the lowest estimate."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY
from libc.string cimport memset

from convgrad._cpu.conv.plan cimport PLAIN_SUM, STATE_BYTES, Algorithm

from importlib import import_module

# Each has a module `algorithm` with its `record`. An estimate is told the lowest before it, and a tie goes to that.
FOLDERS = ("depthwise", "direct", "winograd", "fourier")


cdef extern from * nogil:
    """
    static _Thread_local const char *last_variants[2];
    """
    const char* last_variants[2]  # that this thread ran, for an image and for dw

cdef Algorithm* algorithms = NULL
cdef const Algorithm* forced = NULL
cdef int forced_variant = 0
cdef dict by_name = {}  # each variant's algorithm, as an address, and its number


cdef enrol(str folder):
    global algorithms
    record = import_module(f"convgrad._cpu.conv.{folder}.algorithm").record
    cdef Algorithm* algorithm = <Algorithm*>PyCapsule_GetPointer(record, NULL)
    cdef int variant = 0
    if algorithm.state_bytes > STATE_BYTES:
        raise ImportError(f"{folder} has {algorithm.state_bytes} bytes of state; expected at most STATE_BYTES")
    algorithm.next, algorithms = algorithms, algorithm
    while algorithm.variants[variant]:
        by_name[algorithm.variants[variant].decode()] = <size_t>algorithm, variant
        variant += 1


cdef void choose(Plan* plan, Accuracy accuracy) noexcept nogil:
    cdef const Algorithm* algorithm = algorithms
    cdef double least = INFINITY
    cdef double cycles
    cdef int variant
    if plan.job.direct_only and accuracy < PLAIN_SUM:
        accuracy = PLAIN_SUM
    while algorithm:
        cycles = algorithm.estimate(plan, least, &variant) if algorithm.accuracy >= accuracy else INFINITY
        if cycles < least:
            least, plan.algorithm, plan.variant = cycles, algorithm, variant
        algorithm = algorithm.next
    if forced and forced.accuracy >= accuracy and forced.accepts(plan, forced_variant):
        plan.algorithm, plan.variant = forced, forced_variant
    memset(plan.state, 0, plan.algorithm.state_bytes)  # the estimates have used it


cdef void note_run(const Plan* plan) noexcept nogil:
    if plan.writes_image:
        last_variants[0] = plan.algorithm.variants[plan.variant]
    if plan.for_dw and plan.job.wants_dw:
        last_variants[1] = plan.algorithm.variants[plan.variant]
    if plan.fused_dx:
        note_run(plan.fused_dx)


def variants():
    return list(by_name)


def force(name):
    """For tests: the whole process takes this variant wherever it is accepted, until None. No call may be running."""
    global forced, forced_variant
    address, forced_variant = (0, 0) if name is None else by_name[name]
    forced = <const Algorithm*><size_t>address


def last_run():
    """For tests: the variants that this thread has last run for "image" and for "dw", since it last asked."""
    ran = {key: last_variants[index].decode() for index, key in enumerate(("image", "dw")) if last_variants[index]}
    last_variants[0] = last_variants[1] = NULL
    return ran


for each in reversed(FOLDERS):
    enrol(each)
