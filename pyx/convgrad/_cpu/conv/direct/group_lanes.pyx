"""The variant for many narrow groups: a vector holds one channel of as many groups, in both operands.

    C[pixel][out][group] += A[pixel + tap][in][group] * B[in][tap][out][group]        MR pixels by NR output channels

panels.pyx has the loops.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.panels cimport add_phase_by_panels, count_pixel_rows, lay_out_panel, pack_panel
from convgrad._cpu.conv.direct.state cimport Cost, Direct, direct_of
from convgrad._cpu.conv.direct.strips cimport plan_strips
from convgrad._cpu.conv.direct.terms cimport choose_pack_ins
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.roofline cimport terms_per_result, vectors_for_outs
from convgrad._cpu.runtime.integers cimport lane_utilization
from convgrad._cpu.tensor.strided cimport GROUP, GROUPS_ADJACENT


cdef bint accepts(const Plan* plan) noexcept nogil:
    return True


cdef bint has_narrow_groups(const Plan* plan) noexcept nogil:
    # Whether the groups fill at least half a vector, and fill it better than the channels of one group do.
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t groups = plan.job.geometry.groups
    cdef double speed = plan.tuning.group_lanes_speed * lane_utilization(groups, lanes)
    return 2 * groups >= lanes and <double>plan.outs / lanes / speed < vectors_for_outs(plan)


cdef Cost estimate(const Plan* plan, double useful_share) noexcept nogil:
    if not has_narrow_groups(plan):
        return Cost(INFINITY, INFINITY)
    cdef double products = <double>plan.outs / plan.simd.lanes
    if plan.for_dw and plan.ins == 1:
        # The GEMM then has only the taps for rows, so it packs nearly as much as it multiplies, and stays far from the
        # peak. As a rough figure for that, each group counts as if it had vectors to itself.
        products = vectors_for_outs(plan)
    return Cost(products, terms_per_result(plan) * products * useful_share)


cdef void configure(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.order = direct.pack_order = GROUPS_ADJACENT
    direct.outs_per_vector, plan.chunk_groups = 1, plan.simd.lanes


cdef void plan_terms(Plan* plan, int64_t* _alignment) noexcept nogil:
    plan_strips(plan)
    choose_pack_ins(plan, plan.tuning.direct_pack_channels)


GROUP_LANES = Variant(
    name=b"group lanes", lane_axis=GROUP, sums_lanes=False, accepts=accepts, estimate=estimate, configure=configure,
    plan_terms=plan_terms, lay_out_filter=lay_out_panel, can_read=NULL, can_write=NULL,
    lay_out_sums=count_pixel_rows, pack_filter=pack_panel, add_phase=add_phase_by_panels, gather_block=NULL,
)
