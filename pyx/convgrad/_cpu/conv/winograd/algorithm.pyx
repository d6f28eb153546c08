"""Winograd's minimal filtering, after Lavin and Gray (2016): when it applies, and which scheme pays.

F(m, r) makes m outputs of an r-tap filter from m + r - 1 products. In two dimensions, for each tile,

    y = A'[(G w G') * (B' x B)]A          dw = G'[(A dy A') * (B' x B)]G

where * is elementwise. Summed over channels, or for dw over tiles, each element of that product is one GEMM.

    tiles           the schemes, the layouts, and the calls of the transforms in kernels/transforms.h
    decomposition   a long or strided filter, as a sum of short ones
    peaks           the largest magnitude that each output reads, by which rounding errors are judged
    image           y and dx, with filter_slices, tile_methods and non_finite
    dw              dw, with screening and plain_dw
"""

from cpython.pycapsule cimport PyCapsule_New

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.job cimport ERROR_BOUNDED, GENERAL
from convgrad._cpu.conv.plan cimport Algorithm, Estimate, Plan, pattern_of
from convgrad._cpu.conv.winograd.dw cimport (
    clear_winograd_sums, inverse_transform_winograd_dw, plan_winograd_dw, winograd_dw_block,
)
from convgrad._cpu.conv.winograd.filter_slices cimport pack_winograd_filter
from convgrad._cpu.conv.winograd.image cimport plan_winograd, winograd_block
from convgrad._cpu.conv.winograd.screening cimport screen_blocks
from convgrad._cpu.conv.winograd.tiles cimport (
    SCHEME_COUNT, Scheme, Tiling, fit_scheme, is_decomposed, scheme_cycles, slot_count, tiling_of,
)
from convgrad._cpu.runtime.team cimport Team

cdef enum:
    MAX_CHANNELS = 4096  # beyond this one row of tiles outgrows a thread's scratch
    MAX_DILATION = 8  # a block holds whole sets of interleaved tiles, which grow with the dilation
    FEW_SUMMED_TAPS = 3  # more make a long halo, which every block transforms again


cdef bint accepts(Plan* plan, int scheme) noexcept nogil:
    # Leaves the plan's Tiling fitted to the scheme.
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.input == 0 or (conv.kernel > 1 and conv.dilation > MAX_DILATION):
            return False
    return plan.ins <= MAX_CHANNELS and fit_scheme(plan, <Scheme>scheme)


cdef inline bint has_room_to_gain(const Plan* plan) noexcept nogil:
    # Each of these makes a block small for the cost of its transforms. With two of them the plain sum wins.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef bint has_few_outs = 2 * plan.outs <= plan.simd.lanes
    cdef bint has_many_summed_taps = tiling.summed_taps > FEW_SUMMED_TAPS
    return <int>is_decomposed(tiling) + <int>has_few_outs + <int>has_many_summed_taps < 2


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    cdef double cycles, subdivided_cycles
    cdef int scheme
    if pattern_of(plan) != GENERAL:  # the transforms mix all taps with signed fractions, which keeps no pattern
        return
    # The transforms have channels in their lanes, which must be more than half full.
    if 2 * (plan.ins if plan.for_dw else min(plan.ins, plan.outs)) <= plan.simd.lanes:
        return
    for scheme in range(<int>SCHEME_COUNT):
        if accepts(plan, scheme) and has_room_to_gain(plan):
            # A scheme has to win clearly, and must not lose badly on an image whose tiles are all subdivided.
            cycles = scheme_cycles(plan)
            subdivided_cycles = cycles * slot_count(tiling) / tiling.positions
            estimates[scheme] = Estimate(cycles, 0, max(cycles / plan.tuning.winograd_share,
                                                        subdivided_cycles / plan.tuning.subdivided_share))


cdef void prepare(const Plan* plan, Team* team) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    if tiling.has_screening_pass:
        screen_blocks(plan, team)
    if tiling.keeps_filter:
        pack_winograd_filter(plan, team)


cdef const char* variants[6]  # in the order of Scheme, then NULL
variants[:] = [b"winograd F(4x4, 3x3)", b"winograd F(2x2, 3x3)", b"winograd F(2x2, 5x5)", b"winograd F(4, 3)",
               b"winograd F(2, 5)", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"winograd", variants=&variants[0], accuracy=ERROR_BOUNDED, tolerates=GENERAL, state_bytes=sizeof(Tiling),
    accepts=accepts, estimate=estimate, plan_image=plan_winograd, plan_dw=plan_winograd_dw, plan_fused_dx=NULL,
    prepare=prepare, begin_task=clear_winograd_sums, image_block=winograd_block, dw_block=winograd_dw_block,
    inverse_transform_dw=inverse_transform_winograd_dw,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
