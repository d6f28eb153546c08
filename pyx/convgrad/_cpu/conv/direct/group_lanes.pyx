"""The variant for many narrow groups: a vector holds one channel of as many groups, in both operands.

    C[pixel][out][group] += A[pixel + tap][in][group] * B[in][tap][out][group]        MR pixels by NR output channels

panels.pyx has the loops.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.panels cimport (
    add_phase_by_panels, lay_out_panel, pack_panel, panel_overhead, plan_pixel_rows, source_cycles,
)
from convgrad._cpu.conv.direct.state cimport Cost, Direct, direct_of
from convgrad._cpu.conv.direct.strips cimport plan_strips, strips_share
from convgrad._cpu.conv.direct.terms cimport choose_pack_ins
from convgrad._cpu.conv.move_costs cimport other_image_cycles
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.roofline cimport fmas_for, pixel_tap_pairs
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE
from convgrad._cpu.tensor.strided cimport GROUP, GROUPS_ADJACENT


cdef bint accepts(const Plan* plan) noexcept nogil:
    return True


cdef Cost estimate(const Plan* plan) noexcept nogil:
    cdef int64_t groups = min(plan.job.geometry.groups, plan.simd.lanes)
    if groups == 1:
        return Cost(INFINITY, 0)
    # One group has so much of each vector.
    cdef double share = <double>ceil_div(plan.job.geometry.groups, plan.simd.lanes) / plan.job.geometry.groups
    cdef double terms = pixel_tap_pairs(plan, plan.pack.backward) * plan.ins * share * strips_share(plan, False)
    # Waiting for loads counts as overhead, since a transform of such narrow groups waits for them too.
    cdef double loading = fmas_for(plan, plan.outs) - plan.outs + plan.outs * (1 / plan.tuning.group_lanes_speed - 1)
    return Cost(terms * plan.outs,
                terms * loading / FMAS_PER_CYCLE + panel_overhead(plan, plan.outs * share)
                + source_cycles(plan, GROUPS_ADJACENT, groups) + other_image_cycles(plan, GROUPS_ADJACENT, groups))


cdef void configure(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.order = direct.pack_order = GROUPS_ADJACENT
    direct.outs_per_vector, plan.chunk_groups = 1, plan.simd.lanes


cdef void plan_terms(Plan* plan, int64_t* _alignment) noexcept nogil:
    plan_strips(plan, False)
    choose_pack_ins(plan, plan.tuning.direct_pack_channels)


GROUP_LANES = Variant(
    name=b"group lanes", lane_axis=GROUP, sums_lanes=False, accepts=accepts, estimate=estimate, configure=configure,
    plan_terms=plan_terms, lay_out_filter=lay_out_panel, can_read=NULL, can_write=NULL,
    lay_out_sums=plan_pixel_rows, pack_filter=pack_panel, add_phase=add_phase_by_panels, gather_block=NULL,
)
