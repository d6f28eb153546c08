"""The general variant: a vector holds output channels, and one value of the pack is broadcast against it.

    C[pixel][out] += A[pixel + tap][in] * B[in][tap][out]        MR pixels by NR output channels

panels.pyx has the loops.
"""

from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.panels cimport add_phase_by_panels, count_pixel_rows, lay_out_panel, pack_panel
from convgrad._cpu.conv.direct.state cimport Cost, Direct, direct_of
from convgrad._cpu.conv.direct.strips cimport plan_strips
from convgrad._cpu.conv.direct.terms cimport choose_pack_ins
from convgrad._cpu.conv.in_place cimport is_pointwise
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.roofline cimport terms_per_result, vectors_for_outs
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.strided cimport CHANNEL, CHANNELS_ADJACENT, PLANAR, WIDTH, Strided, is_planar

cdef enum:
    CROWDED_X_STEP = 1024  # bytes; pixels a multiple of this apart share a few of L1's sets, which packing avoids


cdef bint accepts(const Plan* plan) noexcept nogil:
    return True


cdef Cost estimate(const Plan* plan, double useful_share) noexcept nogil:
    cdef double products = vectors_for_outs(plan)
    cdef double total = terms_per_result(plan) * products * useful_share
    if is_planar(&plan.job.output.array):  # the store has to transpose
        total += plan.tuning.transposing_terms * ceil_div(plan.outs, plan.simd.lanes)
    return Cost(products, total)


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
