"""Winograd's method, for an axis with more taps than its stride: when it applies, and which scheme pays."""

from cpython.pycapsule cimport PyCapsule_New

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.job cimport GENERAL
from convgrad._cpu.conv.plan cimport ERROR_BOUNDED, Algorithm, Estimate, Plan, pattern_of
from convgrad._cpu.conv.winograd.dw cimport (
    clear_winograd_sums, collect_winograd_dw, plan_winograd_dw, winograd_dw_block,
)
from convgrad._cpu.conv.winograd.filter_slices cimport pack_winograd_filter
from convgrad._cpu.conv.winograd.image cimport plan_winograd, winograd_block
from convgrad._cpu.conv.winograd.screening cimport screen_blocks
from convgrad._cpu.conv.winograd.tiles cimport (
    SCHEME_COUNT, Scheme, Tiling, fit_scheme, is_parted, scheme_cycles, slot_count, tiling_of,
)
from convgrad._cpu.conv.worker cimport pack_filter
from convgrad._cpu.runtime.team cimport Team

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


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    cdef double cycles, all_split_cycles
    cdef int scheme
    if pattern_of(plan) != GENERAL:  # its transforms mix all taps, with negative fractions
        return
    # The transforms have channels in their lanes, which must be more than half full.
    if 2 * (plan.ins if plan.for_dw else min(plan.ins, plan.outs)) <= plan.simd.lanes:
        return
    for scheme in range(<int>SCHEME_COUNT):
        if accepts(plan, scheme) and has_room_to_gain(plan):
            # A scheme has to win clearly, and must not lose badly on an image that splits all of its tiles.
            cycles = scheme_cycles(plan)
            all_split_cycles = cycles * slot_count(tiling) / tiling.positions
            estimates[scheme] = Estimate(cycles, max(cycles / plan.tuning.winograd_share,
                                                     all_split_cycles / plan.tuning.split_share))


cdef void prepare(const Plan* plan, Team* team) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    if tiling.screens:
        screen_blocks(plan, team)
    if tiling.keeps_filter:
        pack_filter(plan, team, pack_winograd_filter, tiling.slabs)


cdef const char* variants[6]  # in the order of Scheme
variants[:] = [b"winograd F(4x4, 3x3)", b"winograd F(2x2, 3x3)", b"winograd F(2x2, 5x5)", b"winograd F(4, 3)",
               b"winograd F(2, 5)", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"winograd", variants=&variants[0], accuracy=ERROR_BOUNDED, tolerates=GENERAL, state_bytes=sizeof(Tiling),
    accepts=accepts, estimate=estimate, plan_image=plan_winograd, plan_dw=plan_winograd_dw, plan_fused_dx=NULL,
    prepare=prepare, begin_task=clear_winograd_sums, image_block=winograd_block, dw_block=winograd_dw_block,
    inverse_transform_dw=collect_winograd_dw,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
