"""Replaces Winograd's non-finite results by their plain sums: the transforms turn an Inf into NaN, and can overflow."""

from libc.math cimport isnan
from libc.stdint cimport int64_t

from convgrad._cpu.conv.gemm cimport gemm_of, list_pixels, list_taps, list_terms, multiply
from convgrad._cpu.conv.plan cimport RUN_TERMS, Plan
from convgrad._cpu.conv.winograd.schemes cimport tiling_of, whole_tiles
from convgrad._cpu.conv.winograd.weights cimport RAW_CHANNELS, filter_part, reorder_filter
from convgrad._cpu.kernels.leaves cimport ADD, WRITE, Gemm, Term
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport Phase, fill_pack, find_phase
from convgrad._cpu.tensor.strided cimport CHANNEL, GROUP, WIDTH, Strided, get_real


cdef int64_t list_spoilt_pixels(Worker* worker, const Box* panel, int64_t* a_rows, int64_t* c_rows) noexcept nogil:
    # A pixel that reads a NaN is NaN by any method.
    cdef const Plan* plan = worker.plan
    cdef int64_t cell_bytes = plan.pack.layout.step[WIDTH]
    cdef int64_t rows = 0
    cdef int64_t pixel
    list_pixels(c_rows, 1, &plan.block, panel.count)
    for pixel in range(list_pixels(a_rows, 1, &plan.pack.layout, panel.count)):
        if not (isnan(get_real(plan.leaves, worker.own + tiling_of(plan).peaks_at, a_rows[pixel] // cell_bytes))
                or plan.leaves.all_finite(worker.own + plan.at.block + c_rows[pixel], panel.count[CHANNEL])):
            a_rows[rows], c_rows[rows] = a_rows[pixel], c_rows[pixel]
            rows += 1
    return rows


cdef void add_channels(Worker* worker, Gemm* gemm, const Box* panel, int64_t first_in, int64_t rows) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Term* taps = <Term*>(worker.own + plan.at.taps)
    cdef Box part = filter_part(plan, panel.start[GROUP], panel.start[CHANNEL], first_in, RAW_CHANNELS)
    cdef Strided raw = reorder_filter(plan, &part, worker.own)
    cdef Box read = whole_tiles(plan, panel)
    cdef Phase phase
    read.start[CHANNEL], read.count[CHANNEL] = first_in, part.count[CHANNEL]
    fill_pack(plan.leaves, &plan.pack, plan.source, &read, worker.own + plan.at.pack, worker.filled)
    find_phase(&plan.pack, panel, 0, &phase)
    gemm.a, gemm.b = worker.own + plan.at.pack, raw.data
    cdef int64_t total = list_taps(taps, &plan.pack, panel, &phase, &raw) * part.count[CHANNEL]
    cdef int64_t first = 0
    while first < total:
        gemm.count = min(<int64_t>RUN_TERMS, total - first)
        list_terms(<Term*>gemm.terms, first, gemm.count, taps, plan.taps, Term(raw.itemsize, raw.step[CHANNEL]), False)
        multiply(worker, gemm, rows, ceil_div(panel.count[CHANNEL], plan.leaves.lanes))
        gemm.mode, first = ADD, first + RUN_TERMS


cdef void mend_panel(Worker* worker, const Box* panel) noexcept nogil:
    # The sums take the place of the transformed results, and the worker's tables are overwritten.
    cdef const Plan* plan = worker.plan
    cdef Gemm gemm = gemm_of(worker)
    cdef int64_t rows = list_spoilt_pixels(worker, panel, <int64_t*>gemm.a_rows, <int64_t*>gemm.c_rows)
    cdef int64_t index
    if not rows:
        return
    gemm.c, gemm.mode = worker.own + tiling_of(plan).results_at, WRITE
    for index in range(ceil_div(plan.ins, RAW_CHANNELS)):
        add_channels(worker, &gemm, panel, index * RAW_CHANNELS, rows)
    for index in range(rows):
        plan.leaves.mend(worker.own + plan.at.block + gemm.c_rows[index], gemm.c + gemm.c_rows[index],
                         panel.count[CHANNEL])
