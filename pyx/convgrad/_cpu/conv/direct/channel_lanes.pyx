"""The general variant: a vector holds output channels, and one value of the pack is broadcast against it.

    C[pixel][out] += A[pixel + tap][in] * B[in][tap][out]        MR pixels by NR output channels

panels.pyx has the loops.
"""

from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.panels cimport (
    add_phase_by_panels, count_pixel_rows, lay_out_panel, pack_panel, panel_overhead, source_cycles,
)
from convgrad._cpu.conv.direct.state cimport Cost, Direct, direct_of
from convgrad._cpu.conv.direct.strips cimport plan_strips
from convgrad._cpu.conv.direct.terms cimport choose_pack_ins
from convgrad._cpu.conv.in_place cimport is_pointwise
from convgrad._cpu.conv.move_costs cimport other_image, other_image_cycles
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, Plan
from convgrad._cpu.conv.roofline cimport pixel_tap_pairs, result_pixels, summed_pixels, vectors_for_outs
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.strided cimport CHANNEL, CHANNELS_ADJACENT, PLANAR, WIDTH, Strided, is_planar

cdef enum:
    CROWDED_X_STEP = 1024  # bytes; pixels a multiple of this apart share a few of L1's sets, which packing avoids


cdef bint accepts(const Plan* plan) noexcept nogil:
    return True


cdef Cost estimate(const Plan* plan, double useful_share) noexcept nogil:
    cdef bint backward = plan.pack.backward
    cdef bint has_planar_source = is_planar(&plan.source.array)
    cdef double overhead = panel_overhead(plan, ceil_div(plan.outs, plan.simd.lanes))
    if has_planar_source or not is_pointwise(plan):
        overhead += source_cycles(plan, PLANAR if has_planar_source else CHANNELS_ADJACENT, 1)
    cdef bint is_finished_in_place = plan.for_dw or (
        plan.ins * plan.taps <= MAX_RUN_TERMS and summed_pixels(plan, backward) >= result_pixels(plan))
    if not (is_finished_in_place and can_write(plan, other_image(plan))):
        overhead += other_image_cycles(plan, CHANNELS_ADJACENT, 1)
    return Cost(pixel_tap_pairs(plan, backward) * plan.ins * vectors_for_outs(plan) * useful_share, overhead)


cdef void configure(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.order, direct.outs_per_vector = CHANNELS_ADJACENT, plan.simd.lanes
    # A pack that is only broadcast from can keep its source's order, so packing it transposes nothing.
    direct.pack_order = PLANAR if is_planar(&plan.source.array) else CHANNELS_ADJACENT


cdef void plan_terms(Plan* plan, int64_t* _alignment) noexcept nogil:
    plan_strips(plan)
    choose_pack_ins(plan, plan.tuning.direct_pack_channels)


cdef bint can_read(const Plan* plan, const Strided* source) noexcept nogil:
    cdef bint is_crowded = plan.for_dw and source.step[WIDTH] % CROWDED_X_STEP == 0
    return is_pointwise(plan) and source.step[CHANNEL] == source.itemsize and not is_crowded


cdef bint can_write(const Plan* plan, const Strided* output) noexcept nogil:
    return output.step[CHANNEL] == output.itemsize and plan.outs % plan.simd.lanes == 0


CHANNEL_LANES = Variant(
    name=b"channel lanes", lane_axis=CHANNEL, sums_lanes=False, accepts=accepts, estimate=estimate,
    configure=configure, plan_terms=plan_terms, lay_out_filter=lay_out_panel, can_read=can_read,
    can_write=can_write, lay_out_sums=count_pixel_rows, pack_filter=pack_panel, add_phase=add_phase_by_panels,
    gather_block=NULL,
)
