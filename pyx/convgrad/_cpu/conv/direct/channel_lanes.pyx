"""The general variant: a vector holds output channels, and one value of the pack is broadcast against it.

    C[pixel][out] += A[pixel + tap][in] * B[in][tap][out]        MR pixels by NR output channels

panels.pyx has the loops. Since A is only broadcast from, it can have any order. So a second variant makes y with no
pack at all. The source has no padding, so a block is then divided into strips along every axis that would need some.
"""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.direct.panels cimport (
    add_phase_by_panels, lay_out_panel, pack_panel, panel_overhead, plan_pixel_rows, source_cycles,
)
from convgrad._cpu.conv.direct.state cimport Cost, Direct, direct_of
from convgrad._cpu.conv.direct.strips cimport can_do_without_padding, plan_strips, strips_share
from convgrad._cpu.conv.direct.terms cimport choose_pack_ins
from convgrad._cpu.conv.in_place cimport can_read_in_place, is_pointwise
from convgrad._cpu.conv.move_costs cimport in_place_cycles, other_image, other_image_cycles
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, Plan, uses_integers
from convgrad._cpu.conv.roofline cimport pixel_tap_pairs, result_pixels, summed_pixels, vectors_for_outs, weight_count
from convgrad._cpu.conv.skipping cimport suits_skipping
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE
from convgrad._cpu.tensor.strided cimport CHANNEL, CHANNELS_ADJACENT, PLANAR, WIDTH, Strided, is_planar

cdef enum:
    CROWDED_X_STEP = 1024  # bytes; pixels a multiple of this apart share a few of L1's sets, which packing avoids
    MAX_VECTOR_STRIDE = 2  # up to which a vector of pixels is read with loads and a shuffle, and not value by value


cdef bint accepts(const Plan* plan) noexcept nogil:
    return True


cdef bint accepts_in_place(const Plan* plan) noexcept nogil:
    return plan.taps > 1 and can_read_in_place(plan, plan.source) and can_do_without_padding(plan)


cdef bint meets_few_pixels(const Plan* plan) noexcept nogil:
    # Whether a filter is so large, and its pixels so few, that one block should take them all and pack it as it goes.
    # Packed whole, it would leave the cache before its only use.
    return (not plan.for_dw and result_pixels(plan) <= plan.tuning.direct_few_pixels
            and weight_count(plan) * plan.simd.real_bytes > plan.tuning.far_filter_l2 * cache_size(2))


cdef Cost product_cost(const Plan* plan, bint in_place) noexcept nogil:
    # All but that of getting the source.
    cdef bint backward = plan.pack.backward
    cdef double overhead = panel_overhead(plan, ceil_div(plan.outs, plan.simd.lanes))
    cdef bint is_finished_in_place = plan.for_dw or (
        plan.ins * plan.taps <= MAX_RUN_TERMS and summed_pixels(plan, backward) >= result_pixels(plan))
    if meets_few_pixels(plan):
        overhead -= weight_count(plan) * (plan.tuning.weight_transpose_cycles - plan.tuning.weight_in_cache_cycles)
    if not (is_finished_in_place and can_write(plan, other_image(plan))):
        overhead += other_image_cycles(plan, CHANNELS_ADJACENT, 1)
    cdef double terms = pixel_tap_pairs(plan, backward) * plan.ins * strips_share(plan, in_place)
    return Cost(terms * vectors_for_outs(plan), overhead)


cdef Cost estimate(const Plan* plan) noexcept nogil:
    cdef bint has_planar_source = is_planar(&plan.source.array)
    cdef Cost cost = product_cost(plan, False)
    if has_planar_source or not is_pointwise(plan):
        cost.overhead += source_cycles(plan, PLANAR if has_planar_source else CHANNELS_ADJACENT, 1)
    else:
        cost.overhead += in_place_cycles(plan)
    return cost


cdef Cost estimate_in_place(const Plan* plan) noexcept nogil:
    cdef Cost cost = product_cost(plan, True)
    cost.overhead += in_place_cycles(plan) + cost.fmas / FMAS_PER_CYCLE * (1 / plan.tuning.in_place_speed - 1)
    if plan.job.geometry.groups > 1 and not is_planar(&plan.source.array):  # each tap then reads a line for a few terms
        cost.overhead += pixel_tap_pairs(plan, False) * plan.tuning.shared_line_cycles
    return cost


cdef void configure_in_place(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.order, direct.outs_per_vector = CHANNELS_ADJACENT, plan.simd.lanes
    direct.pack_order = PLANAR if is_planar(&plan.source.array) else CHANNELS_ADJACENT


cdef void configure(Plan* plan) noexcept nogil:
    # A pack that is only broadcast from can keep its source's order, so packing it transposes nothing. But integers are
    # made from the pack once for each tap, and a vector at a time, which is slow along a row with a stride.
    cdef const Axis* across = &plan.job.geometry.axis[2]
    configure_in_place(plan)
    if uses_integers(plan) and (across.kernel > across.stride or across.stride > MAX_VECTOR_STRIDE):
        direct_of(plan).pack_order = CHANNELS_ADJACENT


cdef void plan_filter(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    if meets_few_pixels(plan):
        direct.packs_filter_as_used, direct.max_chunk_outs = True, plan.tuning.few_pixels_chunk_channels


cdef void plan_terms(Plan* plan, int64_t* _alignment) noexcept nogil:
    # Zeros are found, and integers made, a vector at a time. For either the terms follow the pack's order.
    cdef Direct* direct = direct_of(plan)
    direct.sums_tap_by_tap = (direct.pack_order == CHANNELS_ADJACENT and plan.taps > 1 and plan.ins >= plan.simd.lanes
                              and (uses_integers(plan)
                                   or suits_skipping(plan, direct.gemm.microkernel, plan.outs, plan.ins * plan.taps)))
    plan_strips(plan, False)
    plan_filter(plan)
    choose_pack_ins(plan, plan.tuning.direct_pack_channels)


cdef void plan_terms_in_place(Plan* plan, int64_t* _alignment) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.reads_windows_in_place, direct.sums_tap_by_tap = True, not is_planar(&plan.source.array)
    plan_strips(plan, True)
    plan_filter(plan)
    if direct.sums_tap_by_tap:
        direct.gemm.pack_ins = balanced_size(plan.ins, plan.tuning.direct_pack_channels, 1)
    else:
        choose_pack_ins(plan, plan.tuning.direct_pack_channels)


cdef bint can_read(const Plan* plan, const Strided* source) noexcept nogil:
    cdef bint is_crowded = plan.for_dw and source.step[WIDTH] % CROWDED_X_STEP == 0
    if uses_integers(plan):  # it is then read only once, in the pack's order
        return source.step[WIDTH if direct_of(plan).pack_order == PLANAR else CHANNEL] == source.itemsize
    return source.step[CHANNEL] == source.itemsize and not is_crowded


cdef bint can_write(const Plan* plan, const Strided* output) noexcept nogil:
    return output.step[CHANNEL] == output.itemsize and plan.outs % plan.simd.lanes == 0


CHANNEL_LANES = Variant(
    name=b"channel lanes", lane_axis=CHANNEL, sums_lanes=False, accepts=accepts, estimate=estimate,
    configure=configure, plan_terms=plan_terms, lay_out_filter=lay_out_panel, can_read=can_read,
    can_write=can_write, lay_out_sums=plan_pixel_rows, pack_filter=pack_panel, add_phase=add_phase_by_panels,
    gather_block=NULL,
)
CHANNEL_LANES_IN_PLACE = CHANNEL_LANES
CHANNEL_LANES_IN_PLACE.name, CHANNEL_LANES_IN_PLACE.accepts = b"in-place channel lanes", accepts_in_place
CHANNEL_LANES_IN_PLACE.estimate, CHANNEL_LANES_IN_PLACE.plan_terms = estimate_in_place, plan_terms_in_place
CHANNEL_LANES_IN_PLACE.configure = configure_in_place
