"""The loop over the terms of y or dx, which is a GEMM's K: input channels, and within each its taps.

    all input channels   |         pack 0         |         pack 1         | ...     what fits the cache
    terms                |   run    |    run      |   run    |    run      | ...     MAX_RUN_TERMS at most

The microkernel sums each run from zero, and adds it to the block. Mostly a pack is one run. A very long sum also goes
into float64 totals after each pack, and after every RUNS_PER_FLUSH runs. A source with channels last that is read in
place, or whose zeros may be skipped, has its terms the other way round within a pack: taps, and within each the
channels.
"""

from convgrad._cpu.conv.direct.state cimport slice_length
from convgrad._cpu.conv.gemm cimport INNER_RUN_BYTES, list_terms
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, RUNS_PER_FLUSH
from convgrad._cpu.conv.roofline cimport taps_per_phase
from convgrad._cpu.kernels.simd cimport ADD, WRITE
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, balanced_size, round_up
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.blocking cimport forget_halo
from convgrad._cpu.tensor.strided cimport vector_bytes

cdef enum:
    MAX_TERMS_FOR_WHOLE_LINES = 128  # per input channel; with more, a cache line of channels makes too large a pack


cdef int64_t pack_ins_for(const Plan* plan, int64_t ins, int64_t max_ins, int64_t terms_per_channel,
                          int64_t groups) noexcept nogil:
    # A pack takes one run's worth of channels, but whole cache lines of them while that is still small. With several
    # groups in the lanes each channel is a vector already.
    cdef int64_t unit = 1
    if groups == 1 and terms_per_channel <= MAX_TERMS_FOR_WHOLE_LINES:
        unit = CACHE_LINE // plan.simd.real_bytes
    max_ins = min(max_ins, MAX_RUN_TERMS // terms_per_channel)
    return min(ins, balanced_size(ins, max_ins // unit * unit, unit))


cdef void choose_pack_ins(Plan* plan, int64_t max_ins) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.gemm.pack_ins = pack_ins_for(plan, slice_length(plan), max_ins, taps_per_phase(plan) // direct.rows_per_out,
                                        plan.chunk_groups)


cdef void drop_pack_from_footprint(const Plan* plan, Footprint* footprint) noexcept nogil:
    # With no pack, only what one run of terms reads has to stay in the cache, while the panels go by.
    forget_halo(footprint)
    cdef double cells_per_pixel = footprint.density[0] * footprint.density[1] * footprint.density[2]
    footprint.per_source = min(footprint.per_source, MAX_RUN_TERMS * plan.simd.real_bytes / cells_per_pixel)


cdef void flush_block(Worker* worker) noexcept nogil:
    cdef const Plan* plan = worker.plan
    plan.simd.flush_sums(<double*>(worker.local + plan.sums.totals_at), worker.local + plan.sums.at,
                         plan.sums.size // plan.simd.real_bytes)


cdef void list_terms_by_tap(Term* terms, int64_t first, int64_t count, const Term* taps, int64_t channels,
                            Term channel_step) noexcept nogil:
    # `count` terms, from the `first` on, of a sum over taps and within each over channels.
    cdef const Term* tap = taps + first // channels
    cdef int64_t channel = first % channels
    cdef int64_t index, listed
    cdef Term term
    while count > 0:
        listed = min(channels - channel, count)
        term = Term(tap.a + channel * channel_step.a, tap.b + channel * channel_step.b)
        for index in range(listed):
            terms[index] = term
            term = Term(term.a + channel_step.a, term.b + channel_step.b)
        terms, count, tap, channel = terms + listed, count - listed, tap + 1, 0


cdef void add_terms(Worker* worker, const PackedPhase* packed, Gemm* gemm, int64_t taps, Term channel_step,
                    PhaseProduct product, const Strided* sums, const Phase* phase) noexcept nogil:
    # Adds all terms of one pack to the sums of a phase. The worker's table of taps has `taps` entries, and `gemm` has
    # its operands and rows.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef const Term* tap_table = <Term*>(worker.local + direct.gemm.taps_at)
    cdef int64_t terms = taps * packed.read.count[CHANNEL]
    cdef int64_t max_run_terms = MAX_RUN_TERMS
    if direct.variant.sums_lanes:
        terms, gemm.length = taps, packed.read.count[CHANNEL]
        max_run_terms = INNER_RUN_BYTES // round_up(gemm.length * plan.simd.real_bytes, vector_bytes(plan.simd))
    cdef int64_t run_terms = balanced_size(terms, max_run_terms, 1)
    cdef int64_t first = 0
    cdef bint starts_sums = packed.read.start[CHANNEL] == 0 and not plan.sums.is_long  # a long sum is cleared first
    require(not direct.writes_in_place or (starts_sums and run_terms == terms))
    while first < terms and (first == 0 or keep_going(worker.team, worker.thread)):
        gemm.count = min(run_terms, terms - first)
        gemm.mode = plan.mode if direct.writes_in_place else WRITE if starts_sums and first == 0 else ADD
        if direct.sums_tap_by_tap:
            list_terms_by_tap(<Term*>gemm.terms, first, gemm.count, tap_table, terms // taps, channel_step)
        else:
            list_terms(<Term*>gemm.terms, first, gemm.count, tap_table, taps, channel_step)
        product(worker, gemm, sums, phase)
        first += gemm.count
        if plan.sums.is_long and first < terms and first % (run_terms * RUNS_PER_FLUSH) == 0:
            flush_block(worker)
