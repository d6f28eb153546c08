"""y and dx for the variants whose GEMM has pixels for rows, and panels of output channels for columns.

A panel is [in][tap][out], where an entry is one real, or one for each group of the chunk. The microkernel reads it once
for every MR pixels, from start to end.
"""

from libc.string cimport memset

from convgrad._cpu.conv.direct.packs cimport needs_pixel_tables
from convgrad._cpu.conv.direct.state cimport Direct, direct_of, lay_out_taps
from convgrad._cpu.conv.direct.strips cimport Strip, first_strip, next_strip
from convgrad._cpu.conv.direct.terms cimport add_terms, block_sums, first_panel_of
from convgrad._cpu.conv.gemm cimport gemm_of, list_pixels, list_taps, multiply, output_array, panel_size
from convgrad._cpu.kernels.simd cimport Gemm, Term
from convgrad._cpu.runtime.integers cimport ceil_div, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.tensor.pack cimport Phase, phase_array
from convgrad._cpu.tensor.prefetch cimport prefetch_range
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, GROUP, OUT, WIDTH, pixels_of, real_array


cdef void lay_out_panel(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef int64_t size = plan.simd.real_bytes
    plan.panel = panel_size(&direct.gemm, plan.chunk_outs, direct.outs_per_vector)
    plan.chunk_outs = round_up(plan.chunk_outs, plan.panel)
    direct.filter = real_array(plan.simd, NULL)
    direct.filter.step[GROUP] = size if plan.chunk_groups > 1 else 0
    direct.filter.step[OUT] = size * plan.chunk_groups
    direct.panel_bytes = lay_out_taps(plan, &direct.filter, direct.filter.step[OUT] * plan.panel)


cdef int64_t count_pixel_rows(Plan* plan, const int64_t* extent) noexcept nogil:
    return pixels_of(extent)


cdef void pack_panel(const Plan* plan, const Box* box, const Strided* packed, char* local) noexcept nogil:
    cdef const Direct* direct = direct_of(plan)
    if box.count[OUT] * box.count[GROUP] < plan.panel * plan.chunk_groups:  # the spare lanes are multiplied too
        memset(packed.data, 0, box.count[CHANNEL] * packed.step[CHANNEL])
    direct.config.pack_weights(plan, box, packed, 1, local + direct.spare_weights_at)


cdef void multiply_panels(Worker* worker, const Gemm* first_panel, const Strided* sums,
                          const Phase* phase) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t rows = pixels_of(phase.box.count)
    cdef int64_t outs = phase.box.count[CHANNEL]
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
                           gemm.count * direct.filter.step[WIDTH], rows * vectors * gemm.count)
        multiply(worker, direct.gemm.microkernel, &gemm, rows, vectors)
        gemm.b += direct.panel_bytes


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
    add_strips(worker, packed, multiply_panels)
