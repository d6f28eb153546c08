"""Winograd's method, for an axis with more taps than its stride: when it applies, and which scheme pays."""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.job cimport GENERAL
from convgrad._cpu.conv.plan cimport ERROR_BOUNDED, Algorithm, Plan, pattern_of
from convgrad._cpu.conv.winograd.dw cimport (
    clear_winograd_sums, collect_winograd_dw, plan_winograd_dw, winograd_dw_block,
)
from convgrad._cpu.conv.winograd.image cimport plan_winograd, winograd_block
from convgrad._cpu.conv.winograd.screening cimport screen_winograd_block
from convgrad._cpu.conv.winograd.tiles cimport (
    SCHEME_COUNT, Scheme, Tiling, fit_scheme, is_parted, scheme_cycles, slot_count, tiling_of,
)
from convgrad._cpu.conv.winograd.weights cimport pack_winograd_filter

cdef enum:
    MAX_CHANNELS = 4096  # beyond this one row of tiles outgrows a thread's scratch
    LARGEST_DILATION = 8


cdef bint accepts(Plan* plan, int scheme) noexcept nogil:
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.input == 0 or (conv.kernel > 1 and conv.dilation > LARGEST_DILATION):
            return False
    return plan.ins <= MAX_CHANNELS and fit_scheme(plan, <Scheme>scheme)


cdef inline bint has_room_to_gain(const Plan* plan) noexcept nogil:
    # Parts, few outputs and a long summed axis each make blocks small for their transforms, and any two lose.
    cdef const Tiling* tiling = tiling_of(plan)
    return <int>is_parted(tiling) + <int>(2 * plan.outs <= plan.simd.lanes) + <int>(tiling.summed_taps > 3) < 2


cdef double estimate(Plan* plan, double to_beat, int* variant) noexcept nogil:
    # A scheme has to win clearly, and must not lose badly on an image that splits all of its tiles.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef double least = INFINITY
    cdef double cycles
    cdef int scheme
    if pattern_of(plan) != GENERAL:  # its transforms mix all taps, with negative fractions
        return INFINITY
    if 2 * (plan.ins if plan.for_dw else min(plan.ins, plan.outs)) <= plan.simd.lanes:  # pixel lanes are fuller
        return INFINITY
    for scheme in range(<int>SCHEME_COUNT):
        cycles = scheme_cycles(plan) if accepts(plan, scheme) and has_room_to_gain(plan) else INFINITY
        if (cycles < min(least, plan.tuning.winograd_share * to_beat)
                and cycles * slot_count(tiling) < plan.tuning.split_share * to_beat * tiling.positions):
            least, variant[0] = cycles, scheme
    return least


cdef const char* variants[6]  # in the order of Scheme
variants[:] = [b"winograd F(4x4, 3x3)", b"winograd F(2x2, 3x3)", b"winograd F(2x2, 5x5)", b"winograd F(4, 3)",
               b"winograd F(2, 5)", NULL]
cdef Algorithm algorithm = Algorithm(
    variants=&variants[0], accuracy=ERROR_BOUNDED, tolerates=GENERAL, state_bytes=sizeof(Tiling), accepts=accepts,
    estimate=estimate, plan_image=plan_winograd, plan_dw=plan_winograd_dw, plan_fused_dx=NULL,
    pack_filter=pack_winograd_filter, begin_task=clear_winograd_sums, image_block=winograd_block,
    screen_block=screen_winograd_block, dw_block=winograd_dw_block, collect=collect_winograd_dw,
    prepare=NULL, next=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
