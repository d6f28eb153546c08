"""The variant for few output channels: a vector holds input channels.

    C[pixel][out] += sum over in of A[pixel + tap][in] * B[out][tap][in]        MR pixels by NR output channels

The lanes are summed at the end, by the `inner` microkernel. A source with channels last is read where it lies. It has
no padding there, so the block is divided into strips along every axis on which a window leaves the source.
"""

from libc.math cimport ceil
from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.panels cimport add_strips, plan_pixel_rows
from convgrad._cpu.conv.direct.state cimport Cost, Direct, PackedPhase, direct_of, lay_out_taps
from convgrad._cpu.conv.direct.strips cimport can_do_without_padding, plan_strips, strips_share
from convgrad._cpu.conv.gemm cimport INNER_RUN_BYTES, multiply_inner
from convgrad._cpu.conv.in_place cimport can_read_in_place, is_pointwise
from convgrad._cpu.conv.move_costs cimport Packing, in_place_cycles, other_image_cycles, pack_cycles
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.roofline cimport pixel_tap_pairs, summed_pixels, terms_per_result, weight_count
from convgrad._cpu.kernels.simd cimport Gemm
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div, padded_pitch
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.pack cimport Phase
from convgrad._cpu.tensor.strided cimport CHANNEL, CHANNELS_ADJACENT, OUT, Box, Strided, pixels_of, real_array

cdef enum:
    MIN_TERM_VECTORS = 4  # of a pack's channels, to pay for starting a term


cdef bint accepts(const Plan* plan) noexcept nogil:
    return not plan.for_dw


cdef bint can_read(const Plan* plan, const Strided* source) noexcept nogil:
    return source.step[CHANNEL] == source.itemsize


cdef inline bint will_read_in_place(const Plan* plan) noexcept nogil:
    return (can_read_in_place(plan, plan.source) and can_read(plan, &plan.source.array)
            and (is_pointwise(plan) or can_do_without_padding(plan)))


cdef int64_t choose_pack_ins(const Plan* plan) noexcept nogil:
    # As many as one run of terms has. In place they are taken whole, tap by tap, since that is their order in memory.
    cdef int64_t max_ins = INNER_RUN_BYTES // plan.simd.real_bytes
    if not will_read_in_place(plan):
        max_ins = max(max_ins // plan.taps, MIN_TERM_VECTORS * plan.simd.lanes)
    return min(plan.ins, balanced_size(plan.ins, max_ins, plan.simd.lanes))


cdef Cost estimate(const Plan* plan) noexcept nogil:
    cdef const Tuning* tuning = plan.tuning
    cdef bint backward = plan.pack.backward
    cdef int64_t pack_ins = choose_pack_ins(plan)
    cdef double overhead = other_image_cycles(plan, CHANNELS_ADJACENT, 1)
    if will_read_in_place(plan):
        overhead += in_place_cycles(plan)
    else:
        overhead += pack_cycles(plan, Packing(
            backward=backward, order=CHANNELS_ADJACENT, unit_steps=False, groups=1, channels=pack_ins,
            outs=min(plan.outs, tuning.direct_chunk_channels), l2_share=tuning.direct_block_l2))
    cdef double pairs = pixel_tap_pairs(plan, backward) * strips_share(plan, will_read_in_place(plan))
    cdef double runs = ceil(terms_per_result(plan) * plan.simd.real_bytes / INNER_RUN_BYTES)
    overhead += summed_pixels(plan, backward) * plan.outs * runs * tuning.fold_cycles
    overhead += (pairs * ceil_div(plan.ins, pack_ins) * ceil_div(plan.outs, plan.simd.inner.usual_nr)
                 * tuning.inner_term_cycles)
    overhead += weight_count(plan) * (
        tuning.weight_transpose_cycles if plan.taps > 1 or backward else tuning.weight_copy_cycles)
    return Cost(pairs * ceil_div(plan.ins, plan.simd.lanes) * plan.outs / tuning.inner_speed, overhead)


cdef void configure(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.order = direct.pack_order = CHANNELS_ADJACENT
    direct.outs_per_vector = 1


cdef void plan_terms(Plan* plan, int64_t* _alignment) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.reads_windows_in_place = will_read_in_place(plan) and not is_pointwise(plan)
    direct.sums_tap_by_tap = True
    plan_strips(plan, direct.reads_windows_in_place)
    direct.gemm.pack_ins = choose_pack_ins(plan)


cdef void lay_out_filter(Plan* plan) noexcept nogil:
    # [out][tap][in]: one row for each of the microkernel's. A chunk is one panel.
    cdef Direct* direct = direct_of(plan)
    plan.panel = plan.chunk_outs
    direct.filter = real_array(plan.simd, NULL)
    direct.filter.step[OUT] = padded_pitch(lay_out_taps(plan, &direct.filter, plan.simd.real_bytes))
    direct.panel_bytes = direct.filter.step[OUT] * plan.panel


cdef void pack_rows(const Plan* plan, const Box* box, const Strided* packed, char* local) noexcept nogil:
    direct_of(plan).config.pack_weights(plan, box, packed, 1, NULL)


cdef void multiply_pixels(Worker* worker, const Gemm* run, const Strided* sums, const Phase* phase) noexcept nogil:
    cdef Gemm gemm = run[0]
    gemm.c, gemm.b_step = sums.data, direct_of(worker.plan).filter.step[OUT]
    multiply_inner(worker, &gemm, pixels_of(phase.box.count), phase.box.count[CHANNEL])


cdef void add_phase(Worker* worker, const PackedPhase* packed) noexcept nogil:
    add_strips(worker, packed, multiply_pixels)


INPUT_LANES = Variant(
    name=b"input lanes", lane_axis=CHANNEL, sums_lanes=True, accepts=accepts, estimate=estimate, configure=configure,
    plan_terms=plan_terms, lay_out_filter=lay_out_filter, can_read=can_read, can_write=NULL,
    lay_out_sums=plan_pixel_rows, pack_filter=pack_rows, add_phase=add_phase, gather_block=NULL,
)
