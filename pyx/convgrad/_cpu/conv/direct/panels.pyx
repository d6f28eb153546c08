"""y and dx for the variants whose GEMM has pixels for rows, and panels of output channels for columns.

A panel is [term][out], where an entry is one real, or one for each group of the chunk. The microkernel reads it once
for every MR pixels, from start to end.
"""

from libc.math cimport ceil
from libc.string cimport memset

from convgrad._cpu.conv.direct.packs cimport needs_pixel_tables
from convgrad._cpu.conv.direct.state cimport Direct, direct_of, has_filter_by_tap, lay_out_taps
from convgrad._cpu.conv.direct.strips cimport Strip, first_strip, next_strip
from convgrad._cpu.conv.direct.terms cimport add_terms, block_sums, first_panel_of, longest_run, pack_ins_for
from convgrad._cpu.conv.factors cimport GemmSize
from convgrad._cpu.conv.gemm cimport (
    SHORT_SUM_TERMS, gemm_of, list_pixels, list_taps, multiply, output_array, panel_size,
)
from convgrad._cpu.conv.integer_gemm cimport multiply_as_integers, plan_integer_gemm
from convgrad._cpu.conv.move_costs cimport Packing, pack_cycles
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, output_pixels, uses_integers
from convgrad._cpu.conv.roofline cimport summed_pixels, taps_per_phase, terms_per_result, weight_count
from convgrad._cpu.conv.skipping cimport plan_skipping, try_skipping
from convgrad._cpu.kernels.simd cimport STREAM, Gemm, Term
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.pack cimport Phase, phase_array
from convgrad._cpu.tensor.prefetch cimport prefetch_range
from convgrad._cpu.tensor.strided cimport (
    CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, GROUPS_ADJACENT, OUT, WIDTH, pixels_of, real_array,
)

cdef enum:
    STORE_BOUND_ROWS = 24  # the pixels that are taken through all panels at a time; see multiply_panels


cdef double panel_overhead(const Plan* plan, double vectors) noexcept nogil:
    # For a group whose output channels take so many vectors: starting their sums, and transposing the filter or dw.
    cdef double starts = summed_pixels(plan, plan.pack.backward) * ceil(terms_per_result(plan) / MAX_RUN_TERMS)
    if plan.for_dw:
        starts = ceil(output_pixels(plan) / plan.tuning.direct_dw_run_pixels) * plan.ins * plan.taps
    return starts * vectors * plan.tuning.sum_start_cycles + weight_count(plan) * plan.tuning.weight_transpose_cycles


cdef double source_cycles(const Plan* plan, Order order, int64_t groups) noexcept nogil:
    # Each chunk of output channels packs the source again.
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t lane_groups = plan.simd.lanes if order == GROUPS_ADJACENT else 1
    cdef int64_t chunk_channels = tuning.direct_dw_chunk_channels if plan.for_dw else tuning.direct_chunk_channels
    cdef int64_t outs = min(plan.outs, chunk_channels // lane_groups)
    cdef int64_t row_bytes = round_up(outs * lane_groups, plan.simd.lanes) * plan.simd.real_bytes  # of the sums of dw
    cdef Packing packing = Packing(
        backward=plan.pack.backward, order=order, unit_steps=False, groups=groups, outs=outs,
        channels=pack_ins_for(plan, plan.ins, tuning.direct_pack_channels, taps_per_phase(plan), lane_groups),
        l2_share=tuning.direct_block_l2)
    if plan.for_dw:
        packing.channels = clamp(<int64_t>(tuning.direct_dw_sums_l2 * cache_size(2)) // row_bytes // plan.taps, 1,
                                 min(plan.ins, chunk_channels))
        packing.l2_share = tuning.direct_dw_block_l2
    return ceil_div(plan.outs, outs) * pack_cycles(plan, packing)


cdef void lay_out_panel(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef int64_t size = plan.simd.real_bytes
    plan.panel = panel_size(&direct.gemm, plan.chunk_outs, direct.outs_per_vector)
    plan.chunk_outs = round_up(plan.chunk_outs, plan.panel)
    direct.filter = real_array(plan.simd, NULL)
    direct.filter.step[GROUP] = size if plan.chunk_groups > 1 else 0
    direct.filter.step[OUT] = size * plan.chunk_groups
    direct.panel_bytes = lay_out_taps(plan, &direct.filter, direct.filter.step[OUT] * plan.panel)


cdef int64_t plan_pixel_rows(Plan* plan, const int64_t* extent) noexcept nogil:
    cdef const Direct* direct = direct_of(plan)
    cdef GemmSize size = GemmSize(pixels_of(extent), plan.chunk_outs, longest_run(plan))
    if uses_integers(plan):
        plan_integer_gemm(plan, size, direct.panel_bytes, direct.pack_order == CHANNELS_ADJACENT)
    else:
        plan_skipping(plan, direct.gemm.microkernel, size, direct.panel_bytes)
    return pixels_of(extent)


cdef void pack_panel(const Plan* plan, const Box* box, const Strided* packed, char* local) noexcept nogil:
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t tap
    if box.count[OUT] * box.count[GROUP] < plan.panel * plan.chunk_groups:  # the spare lanes are multiplied too
        for tap in range(plan.taps if has_filter_by_tap(plan) else 1):
            memset(packed.data + tap * packed.step[WIDTH], 0, box.count[CHANNEL] * packed.step[CHANNEL])
    direct.config.pack_weights(plan, box, packed, 1, local + direct.spare_weights_at)


cdef void multiply_rows(Worker* worker, const Gemm* first_panel, const Strided* sums, int64_t rows,
                        int64_t outs) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    # Only going forward are a run's weights one stretch of the panel.
    cdef bint prefetches = plan.shared_bytes > plan.tuning.far_filter_l2 * cache_size(2) and not plan.pack.backward
    cdef int64_t first_out = 0
    cdef int64_t vectors
    cdef Gemm gemm = first_panel[0]
    while first_out < outs:
        gemm.c = sums.data + first_out * sums.step[CHANNEL]
        vectors = ceil_div(min(plan.panel, outs - first_out), direct.outs_per_vector)
        first_out += plan.panel
        if prefetches and first_out < outs:
            prefetch_range(&worker.panel_prefetch, gemm.b + direct.panel_bytes + gemm.terms[0].b,
                           gemm.count * plan.panel * direct.filter.step[OUT], rows * vectors * gemm.count)
        multiply(worker, direct.gemm.microkernel, &gemm, rows, vectors)
        gemm.b += direct.panel_bytes


cdef void multiply_panels(Worker* worker, const Gemm* first_panel, const Strided* sums,
                          const Phase* phase) noexcept nogil:
    # A panel usually meets all pixels while it is in L1. But short sums that are streamed wait for memory. There a few
    # pixels meet all panels, so that the output is written nearly in its order.
    cdef int64_t rows = pixels_of(phase.box.count)
    cdef int64_t outs = phase.box.count[CHANNEL]
    cdef bint is_store_bound = first_panel.mode == STREAM and first_panel.count <= SHORT_SUM_TERMS
    cdef int64_t turn_rows = STORE_BOUND_ROWS if is_store_bound and outs > worker.plan.panel else rows
    cdef Gemm gemm = first_panel[0]
    while rows > 0:
        multiply_rows(worker, &gemm, sums, min(rows, turn_rows), outs)
        gemm.a_rows += min(rows, turn_rows)
        gemm.c_rows += min(rows, turn_rows)
        rows -= turn_rows


cdef void multiply_run(Worker* worker, const Gemm* first_panel, const Strided* sums, const Phase* phase) noexcept nogil:
    cdef int64_t vectors = ceil_div(phase.box.count[CHANNEL], direct_of(worker.plan).outs_per_vector)
    cdef Gemm whole = first_panel[0]
    whole.c = sums.data
    if uses_integers(worker.plan):
        multiply_as_integers(worker, &whole, pixels_of(phase.box.count), phase.box.count[CHANNEL])
    elif not try_skipping(worker, &whole, pixels_of(phase.box.count), vectors):
        multiply_panels(worker, first_panel, sums, phase)


cdef void add_strip(Worker* worker, const PackedPhase* packed, const Strip* strip, Strided sums,
                    PhaseProduct product) noexcept nogil:
    # `sums` points at the phase's first output.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef const Phase* phase = &strip.part
    cdef Strided windows = output_array(&plan.pack)
    cdef Gemm gemm = gemm_of(worker, &direct.gemm)
    cdef int axis
    gemm.a, gemm.b = packed.pack, first_panel_of(worker, packed)
    for axis in range(3):
        gemm.a += strip.start[axis] * windows.step[DEPTH + axis]
        sums.data += strip.start[axis] * sums.step[DEPTH + axis]
    if needs_pixel_tables(worker, phase.box.count):
        list_pixels(<int64_t*>gemm.a_rows, 1, &windows, phase.box.count)
        list_pixels(<int64_t*>gemm.c_rows, 1, &sums, phase.box.count)
    cdef int64_t taps = list_taps(<Term*>(worker.local + direct.gemm.taps_at), &plan.pack, packed.block, phase,
                                  &direct.filter)
    add_terms(worker, packed, &gemm, taps, Term(plan.pack.layout.step[CHANNEL], direct.filter.step[CHANNEL]),
              product, &sums, phase)


cdef void add_strips(Worker* worker, const PackedPhase* packed, PhaseProduct product) noexcept nogil:
    cdef Strided block = block_sums(worker, packed.block)
    cdef Strided sums = phase_array(&block, &packed.phase)
    cdef Strip strip
    first_strip(worker.plan, packed.block, &packed.phase, &strip)
    add_strip(worker, packed, &strip, sums, product)
    while next_strip(worker.plan, packed.block, &packed.phase, &strip):
        add_strip(worker, packed, &strip, sums, product)


cdef void add_phase_by_panels(Worker* worker, const PackedPhase* packed) noexcept nogil:
    add_strips(worker, packed, multiply_run)
