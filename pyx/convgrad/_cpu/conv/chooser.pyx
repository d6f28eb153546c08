"""Gives each pass to an algorithm. This is the only place where one is compared with another.

The plain sum with the fewest estimated cycles, its overhead included, is the default. A transform replaces it if that
sum's products would take longer than the transform's break-even point, and among those that qualify, again the fewest
cycles win. Under algorithm="fast", products of integers may then replace that choice in the same way. A tie goes to the
first name in the alphabet, so the order of FOLDERS never matters.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY
from libc.string cimport memset, strcmp

from convgrad._cpu.conv.job cimport ERROR_BOUNDED, FEWER_DIGITS, PLAIN_SUM
from convgrad._cpu.conv.plan cimport MAX_VARIANTS, STATE_BYTES, Algorithm, Estimate
from convgrad._cpu.conv.roofline cimport image_elements, load_bound_cycles
from convgrad._cpu.runtime.checks cimport require

from importlib import import_module

# Each has a module `algorithm`, which exports its `record`.
FOLDERS = ("depthwise", "direct", "fourier", "im2col", "integer", "winograd")


cdef extern from * nogil:
    """
    static _Thread_local const char *last_variants[2];
    """
    const char* last_variants[2]  # that this thread ran, for an image and for dw

cdef enum:
    MAX_ALGORITHMS = 8

cdef struct Choice:
    const Algorithm* algorithm  # NULL for none yet
    int variant
    double cycles
    double overhead

cdef const Algorithm* algorithms[MAX_ALGORITHMS]
cdef int algorithm_count = 0
cdef Choice forced = Choice(NULL, 0, 0, 0)
cdef dict variants_by_name = {}  # each variant's place in `algorithms`, and its number there


cdef void consider(Plan* plan, const Algorithm* algorithm, double plain_cycles, Choice* best) noexcept nogil:
    # Puts the algorithm's best variant in `best`, if it is better, and breaks even below `plain_cycles`.
    cdef Estimate estimates[MAX_VARIANTS]
    cdef double total
    cdef bint wins_ties
    cdef int variant
    for variant in range(MAX_VARIANTS):
        estimates[variant] = Estimate(INFINITY, 0, INFINITY)
    algorithm.estimate(plan, estimates)
    for variant in range(MAX_VARIANTS):
        if estimates[variant].break_even < plain_cycles:
            total = estimates[variant].cycles + estimates[variant].overhead
            wins_ties = best.algorithm == NULL or strcmp(algorithm.name, best.algorithm.name) < 0
            if total < best.cycles + best.overhead or (total == best.cycles + best.overhead and wins_ties):
                best[0] = Choice(algorithm, variant, estimates[variant].cycles, estimates[variant].overhead)


cdef void consider_all(Plan* plan, Accuracy accuracy, double plain_cycles, Choice* best) noexcept nogil:
    # The same for every algorithm that has just this accuracy.
    cdef int index
    for index in range(algorithm_count):
        if algorithms[index].accuracy == accuracy:
            consider(plan, algorithms[index], plain_cycles, best)


cdef void choose(Plan* plan, Accuracy accuracy) noexcept nogil:
    cdef Choice best = Choice(NULL, 0, INFINITY, 0)
    cdef double plain_cycles
    cdef int index
    accuracy = max(accuracy, plan.job.dw_accuracy if plan.for_dw else plan.job.image_accuracy)
    for index in range(algorithm_count):
        if algorithms[index].accuracy >= max(accuracy, PLAIN_SUM):
            consider(plan, algorithms[index], INFINITY, &best)
    require(best.algorithm != NULL)  # the direct sum takes any pass
    # The estimates leave out what all variants spend on memory alike. A transform later puts in its own cycles.
    plan.cycles = 1 + max(plan.job.geometry.groups * (best.cycles + best.overhead), image_elements(plan))

    cdef Choice rounded = Choice(NULL, 0, best.cycles, best.overhead)  # integers must also beat this total
    if accuracy <= ERROR_BOUNDED:
        plain_cycles = best.cycles = max(best.cycles, load_bound_cycles(plan))  # the roofline of that plain sum
        best.overhead = 0
        consider_all(plan, ERROR_BOUNDED, plain_cycles, &best)
    if accuracy == FEWER_DIGITS:
        consider_all(plan, FEWER_DIGITS, best.cycles, &rounded)
        best = rounded if rounded.algorithm else best

    if forced.algorithm and forced.algorithm.accuracy >= accuracy and forced.algorithm.accepts(plan, forced.variant):
        best = forced
    plan.algorithm, plan.variant = best.algorithm, best.variant
    memset(plan.state, 0, plan.algorithm.state_bytes)  # the estimates have used it


cdef bint is_forced(const Plan* plan) noexcept nogil:
    return plan.algorithm == forced.algorithm


cdef void note_run(const Plan* plan) noexcept nogil:
    # Keeps what `last_run` reports.
    if plan.writes_image:
        last_variants[0] = plan.algorithm.variants[plan.variant]
    if plan.for_dw and plan.job.wants_dw:
        last_variants[1] = plan.algorithm.variants[plan.variant]
    if plan.fused_dx:
        note_run(plan.fused_dx)


def load(folders):
    """Takes the algorithms of these folders, in place of any before. No call may be running."""
    global algorithm_count
    cdef const Algorithm* algorithm
    cdef int variant
    if len(folders) > MAX_ALGORITHMS:
        raise ImportError(f"there are {len(folders)} algorithms; expected at most MAX_ALGORITHMS")
    variants_by_name.clear()
    for place, folder in enumerate(folders):
        record = import_module(f"convgrad._cpu.conv.{folder}.algorithm").record
        algorithms[<int>place] = algorithm = <const Algorithm*>PyCapsule_GetPointer(record, NULL)
        variant = 0
        while algorithm.variants[variant]:
            variants_by_name[algorithm.variants[variant].decode()] = place, variant
            variant += 1
        if algorithm.state_bytes > STATE_BYTES or variant > MAX_VARIANTS:
            raise ImportError(f"{folder} has more state than STATE_BYTES, or more variants than MAX_VARIANTS")
    algorithm_count = len(folders)


def variants():
    return list(variants_by_name)


def force(name):
    """For tests: the whole process takes this variant wherever it is accepted, until None. No call may be running."""
    forced.algorithm = NULL
    if name is not None:
        place, forced.variant = variants_by_name[name]
        forced.algorithm = algorithms[<int>place]


def last_run():
    """For tests: the variants that this thread has last run for "image" and for "dw", since it last asked."""
    ran = {key: last_variants[index].decode() for index, key in enumerate(("image", "dw")) if last_variants[index]}
    last_variants[0] = last_variants[1] = NULL
    return ran


load(FOLDERS)
