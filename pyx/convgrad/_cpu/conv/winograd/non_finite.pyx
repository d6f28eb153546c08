"""Replaces the results of y or dx that came out non-finite by their plain sums.

The transforms subtract, so they turn an Inf into NaN, and they can overflow where the formula does not. Skipped tiles
(tile_methods.pyx) also arrive here, filled with NaN. The pixels in question are the rows of an implicit GEMM over the
untransformed pack and filter, a few input channels at a time. Under a stride each phase of dx has its own taps, so
the tables list the rows phase by phase.
"""

from libc.math cimport INFINITY, isnan
from libc.stdint cimport int64_t

from convgrad._cpu.conv.gemm cimport gemm_of, list_pixels, list_taps, list_terms, multiply, output_array
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, Plan
from convgrad._cpu.conv.winograd.decomposition cimport MAX_PARTS
from convgrad._cpu.conv.winograd.filter_slices cimport STAGED_CHANNELS, filter_box, stage_filter
from convgrad._cpu.conv.winograd.tiles cimport round_to_tiles, tiling_of
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Gemm, Term
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport Phase, fill_pack, find_phase, phase_array, phase_count
from convgrad._cpu.tensor.strided cimport CHANNEL, GROUP, WIDTH, Strided, array_in, get_real


cdef int64_t list_pixels_to_recompute(Worker* worker, const Phase* phase, int64_t* a_rows,
                                      int64_t* c_rows) noexcept nogil:
    # Lists their offsets in the pack and in the block, and returns their number. A pixel whose peak is NaN is NaN by
    # any method, and is left as it is. But several phases share their peaks, which then prove nothing.
    cdef const Plan* plan = worker.plan
    cdef const char* peaks = worker.local + tiling_of(plan).peaks_at if phase_count(&plan.pack) == 1 else NULL
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef Strided pixels = phase_array(&block, phase)
    cdef Strided cells = output_array(&plan.pack)
    cdef int64_t rows = 0
    cdef int64_t pixel
    cdef double peak
    list_pixels(c_rows, 1, &pixels, phase.box.count)
    for pixel in range(list_pixels(a_rows, 1, &cells, phase.box.count)):
        peak = get_real(plan.simd, peaks, a_rows[pixel] // plan.pack.layout.step[WIDTH]) if peaks else 0
        if isnan(peak):
            continue
        if peak == INFINITY or not plan.simd.all_finite(pixels.data + c_rows[pixel], phase.box.count[CHANNEL]):
            a_rows[rows], c_rows[rows] = a_rows[pixel], c_rows[pixel] + (pixels.data - block.data)
            rows += 1
    return rows


cdef void add_phase(Worker* worker, Gemm gemm, const Box* panel, const Phase* phase, const Strided* staged,
                    int64_t channels, int64_t rows) noexcept nogil:
    # Sums the staged channels, under the taps of one phase, for its rows.
    cdef const Plan* plan = worker.plan
    cdef Term* taps = <Term*>(worker.local + tiling_of(plan).gemm.taps_at)
    cdef int64_t tap_count = list_taps(taps, &plan.pack, panel, phase, staged)
    cdef int64_t vectors = ceil_div(panel.count[CHANNEL], plan.simd.lanes)
    cdef int64_t first = 0
    while first < tap_count * channels:
        gemm.count = min(<int64_t>MAX_RUN_TERMS, tap_count * channels - first)
        list_terms(<Term*>gemm.terms, first, gemm.count, taps, tap_count, Term(staged.itemsize, staged.step[CHANNEL]))
        multiply(worker, tiling_of(plan).gemm.microkernel, &gemm, rows, vectors)
        gemm.mode, first = ADD, first + MAX_RUN_TERMS


cdef void add_channels(Worker* worker, Gemm gemm, const Box* panel, int64_t first_in,
                       const int64_t* rows) noexcept nogil:
    # Adds the next STAGED_CHANNELS input channels to the sums. `rows` has the number of rows in each phase.
    cdef const Plan* plan = worker.plan
    cdef Box part = filter_box(plan, panel.start[GROUP], panel.start[CHANNEL], first_in, STAGED_CHANNELS)
    cdef Strided staged = stage_filter(plan, &part, worker.local)
    cdef Box read = round_to_tiles(plan, panel)
    cdef Phase phase
    cdef int64_t index
    gemm.a, gemm.b, gemm.mode = worker.local + plan.pack_at, staged.data, ADD if first_in else WRITE
    if plan.ins <= plan.tuning.winograd_pack_channels:  # the pack still holds them all
        gemm.a += first_in * staged.itemsize
    else:
        read.start[CHANNEL], read.count[CHANNEL] = first_in, part.count[CHANNEL]
        fill_pack(plan.simd, &plan.pack, plan.source, &read, worker.local + plan.pack_at, worker.packs)
    for index in range(phase_count(&plan.pack)):
        if rows[index]:
            find_phase(&plan.pack, panel, index, &phase)
            add_phase(worker, gemm, panel, &phase, &staged, part.count[CHANNEL], rows[index])
            gemm.a_rows += rows[index]
            gemm.c_rows += rows[index]


cdef inline bint is_all_nan(const Plan* plan, const char* sums, int64_t count) noexcept nogil:
    cdef int64_t index
    for index in range(count):
        if not isnan(get_real(plan.simd, sums, index)):
            return False
    return True


cdef int64_t retire_final_pixels(Worker* worker, const Gemm* gemm, int64_t channels, int64_t* rows,
                                 bint is_complete) noexcept nogil:
    # Puts the sums that are final into the block, and drops their rows from the tables and from `rows`. Returns how
    # many are left. A NaN is final before the sum `is_complete`, and infinite terms of both signs soon make one.
    cdef const Plan* plan = worker.plan
    cdef int64_t* a_rows = <int64_t*>gemm.a_rows
    cdef int64_t* c_rows = <int64_t*>gemm.c_rows
    cdef int64_t first = 0, left = 0
    cdef int64_t phase, row, end
    for phase in range(phase_count(&plan.pack)):
        end, rows[phase] = first + rows[phase], 0
        for row in range(first, end):
            if is_complete or is_all_nan(plan, gemm.c + c_rows[row], channels):
                plan.simd.replace_non_finite(worker.local + plan.block_at + c_rows[row], gemm.c + c_rows[row], channels)
            else:
                a_rows[left], c_rows[left] = a_rows[row], c_rows[row]
                left, rows[phase] = left + 1, rows[phase] + 1
        first = end
    return left


cdef void recompute_non_finite(Worker* worker, const Box* panel) noexcept nogil:
    # For a panel in the worker's block. It overwrites the GEMM's tables, and the transformed results with its sums.
    require(phase_count(&worker.plan.pack) <= MAX_PARTS * MAX_PARTS)
    cdef const Plan* plan = worker.plan
    cdef Gemm gemm = gemm_of(worker, &tiling_of(worker.plan).gemm)
    cdef int64_t rows[MAX_PARTS * MAX_PARTS]  # each phase of an axis has at least one part
    cdef int64_t total = 0, first_in = 0
    cdef int64_t index
    cdef Phase phase
    for index in range(phase_count(&plan.pack)):
        rows[index] = 0
        if find_phase(&plan.pack, panel, index, &phase):
            rows[index] = list_pixels_to_recompute(worker, &phase, <int64_t*>gemm.a_rows + total,
                                                   <int64_t*>gemm.c_rows + total)
        total += rows[index]
    gemm.c = worker.local + tiling_of(plan).results_at
    while total:
        add_channels(worker, gemm, panel, first_in, rows)
        first_in += STAGED_CHANNELS
        total = retire_final_pixels(worker, &gemm, panel.count[CHANNEL], rows, first_in >= plan.ins)
