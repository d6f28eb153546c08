"""Filters one input channel of a pair of tiles, so that each result keeps the bounds of its own window.

A transform's error, its noise, follows the largest magnitude in its tiles. So they are filtered level by level. The
first level serves the results that read a cell near the peak, under a weight other than 0. No other result reads such
a cell, so those cells are then taken for 0, and the rest have a lower peak. Results that are left at the end read only
zeros. Most tiles have one level.

Whole numbers need no levels while the noise is well under a half: their results are rounded.

A result is summed plainly instead if
- it reads an Inf, or whole numbers too large to be rounded;
- its weights and cells are not negative, and it comes out too near the noise to be right in proportion to itself;
- or that is quicker than the levels that are left.
"""

from libc.math cimport INFINITY, NAN, isnan, ldexp
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy, memset

from convgrad._cpu.conv.fourier.marks cimport (
    count_marks, count_ones, has_marks, mark_run, marked_vectors, next_change, spread_back, word_from,
)
from convgrad._cpu.conv.fourier.plain_sums cimport filter_plainly
from convgrad._cpu.conv.fourier.spectra cimport (
    FilterFacts, exponent_of, facts_of, nonzero_taps, smallest_real, weights_of,
)
from convgrad._cpu.conv.fourier.state cimport (
    Fourier, cell_count, error_bound, fourier_of, largest_rounded, marks_in, transform_noise, word_count,
)
from convgrad._cpu.conv.fourier.tiles cimport (
    FilterPart, fill_tiles, filter_part, half_of, mark_readers, narrow_results, transform,
)
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport FILTER_ROWS
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, HEIGHT, WIDTH, Strided, pixels_of

cdef double LEVEL_SEARCH_SHARE = 0.25  # of a transform's time, to find a level's peak and its results
cdef double WASTED_SHARE = 0.1  # of the time of summing everything plainly, by which the levels may fall behind that

# A thread's sets of marks: four for `Filtering`, and three for any one step.
cdef enum:
    WANTED
    CLAIMED
    LEFT_PLAIN
    STRICT
    SPARE

cdef struct Filtering:
    Worker* worker
    const Box* box
    int64_t spectrum
    FilterPart part
    FilterFacts facts
    Progress progress
    char* cells
    bint has_cells  # as they were packed, and not yet overwritten
    int64_t words
    # Marks of results.
    uint64_t* wanted  # still to be made
    uint64_t* claimed  # by the level at hand
    uint64_t* plain  # to be summed plainly; not cleared until there `has_plain`
    uint64_t* strict  # whose error has to be small against their own value; or NULL for none
    bint has_plain
    double cycles  # spent so far


cdef void pack_cells(Filtering* args) noexcept nogil:
    cdef const Plan* plan = args.worker.plan
    cdef Box read = args.box[0]
    read.start[CHANNEL] = args.spectrum // fourier_of(plan).parts % plan.ins
    if not args.has_cells:
        fill_tiles(plan, &args.part.pack, plan.source, &read, args.cells, args.worker.packs)
    args.has_cells = True


cdef void for_rows(Filtering* args, const char* values, const uint64_t* marks, const double* factors) noexcept nogil:
    # Adds the marked values to the block, times two factors. Without `values`, it marks every result as wanted.
    cdef const Plan* plan = args.worker.plan
    cdef int pair_axis = fourier_of(plan).pair_axis
    cdef const int64_t* step = plan.pack.layout.step
    cdef int64_t down_cells = step[HEIGHT] // step[WIDTH], deep_cells = step[DEPTH] // step[WIDTH]
    cdef char* block = args.worker.local + plan.block_at
    cdef int64_t deep, down, first
    cdef char* sums
    cdef Box tile
    cdef int half
    if values and args.progress == EMPTY:
        memset(block, 0, plan.block_bytes)
        args.progress = IN_BLOCK
    for half in range(2):
        tile = half_of(plan, args.box, half)
        sums = block + (tile.start[pair_axis] - args.box.start[pair_axis]) * plan.block.step[pair_axis]
        for deep in range(tile.count[DEPTH] if pixels_of(tile.count) else 0):
            for down in range(tile.count[HEIGHT]):
                first = half * 32 * args.words + deep * deep_cells + down * down_cells
                if values:
                    plan.simd.add_marked(sums + deep * plan.block.step[DEPTH] + down * plan.block.step[HEIGHT],
                                           values, marks, first, tile.count[WIDTH], factors)
                else:
                    mark_run(args.wanted, first, tile.count[WIDTH])


cdef void keep_wanted_readers(Filtering* args, uint64_t* marks) noexcept nogil:
    # From marks of cells to those of the wanted results that have one in their window.
    cdef int64_t word
    mark_readers(args.worker.plan, &args.part, marks)
    for word in range(args.words):
        marks[word] &= args.wanted[word]


cdef void keep_weighted_readers(Filtering* args, uint64_t* marks) noexcept nogil:
    # The same, but for cells under a weight of 0. It goes through the runs of other taps until all are confirmed.
    if not args.facts.has_zeros:
        keep_wanted_readers(args, marks)
        return
    cdef const Plan* plan = args.worker.plan
    cdef const uint64_t* taps = nonzero_taps(plan, args.worker.shared, args.spectrum)
    cdef uint64_t* cells = <uint64_t*>memcpy(marks_in(plan, args.worker.local, SPARE), marks, 8 * args.words)
    cdef uint64_t* under_run = marks_in(plan, args.worker.local, SPARE + 1)
    cdef uint64_t* unconfirmed = marks_in(plan, args.worker.local, SPARE + 2)
    cdef int64_t end = args.part.reach + 1
    cdef int64_t first = next_change(taps, 0, end, False)
    cdef int64_t length = 0
    cdef int64_t last, word
    keep_wanted_readers(args, marks)
    memcpy(unconfirmed, marks, 8 * args.words)
    while first < end and has_marks(unconfirmed, args.words):
        last = next_change(taps, first, end, True)
        if last - first != length:
            length = last - first
            spread_back(<uint64_t*>memcpy(under_run, cells, 8 * args.words), args.words, length, 1)
        for word in range(args.words - first // 64):
            unconfirmed[word] &= ~word_from(under_run, 64 * word + first)
        args.cycles += 2 * args.words * min(1 + length, 4)
        first = next_change(taps, last, end, False)
    for word in range(args.words):
        marks[word] ^= unconfirmed[word]


cdef bint drop_claimed(Filtering* args) noexcept nogil:
    # Returns whether any results are still wanted.
    cdef uint64_t left = 0
    cdef int64_t word
    for word in range(args.words):
        args.wanted[word] &= ~args.claimed[word]
        left |= args.wanted[word]
    return left != 0


cdef void leave_to_plain_sum(Filtering* args, const uint64_t* marks) noexcept nogil:
    cdef int64_t word
    if not has_marks(marks, args.words):
        return
    for word in range(args.words):
        args.plain[word] = marks[word] | (args.plain[word] if args.has_plain else 0)
    args.has_plain = True


cdef void settle_non_finite(Filtering* args) noexcept nogil:
    # What reads a NaN is NaN. Whether an Inf stays one depends on all the others that its result reads.
    cdef const Plan* plan = args.worker.plan
    plan.simd.mark_from(args.claimed, args.cells, cell_count(plan), 0 if isnan(args.facts.magnitudes) else NAN)
    keep_wanted_readers(args, args.claimed)
    if has_marks(args.claimed, args.words):
        for_rows(args, args.cells, args.claimed, [NAN, NAN])
        drop_claimed(args)
    plan.simd.mark_from(args.claimed, args.cells, cell_count(plan),
                          0 if args.facts.magnitudes == INFINITY else INFINITY)
    keep_wanted_readers(args, args.claimed)
    leave_to_plain_sum(args, args.claimed)
    drop_claimed(args)


cdef void find_strict(Filtering* args) noexcept nogil:
    cdef const Plan* plan = args.worker.plan
    cdef uint64_t* strict = marks_in(plan, args.worker.local, STRICT)
    cdef int64_t word
    if plan.job.relative_tolerance:
        args.strict = args.wanted
    elif args.facts.is_nonnegative:
        plan.simd.mark_negative(strict, args.cells, cell_count(plan))
        if has_marks(strict, args.words):
            keep_weighted_readers(args, strict)
        for word in range(args.words):
            strict[word] ^= args.wanted[word]
        args.strict = strict if has_marks(strict, args.words) else NULL


cdef void turn_down_faint(Filtering* args, double least_result) noexcept nogil:
    # Simd to the plain sum those claimed results that are strict, and have come out below this.
    cdef const Plan* plan = args.worker.plan
    cdef uint64_t* faint = marks_in(plan, args.worker.local, SPARE)
    cdef int64_t word
    fourier_of(plan).simd.mark_from(faint, args.worker.local + plan.pack_at, cell_count(plan), least_result)
    for word in range(args.words):
        faint[word] = args.claimed[word] & args.strict[word] & ~faint[word]
        args.claimed[word] ^= faint[word]
        args.wanted[word] ^= faint[word]
    leave_to_plain_sum(args, faint)


cdef int transform_level(Filtering* args, double peak, double limit, bint has_larger) noexcept nogil:
    # Filters the cells below `limit`. Returns the power of 2 that the results have to be multiplied by.
    cdef const Plan* plan = args.worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef char* shared = args.worker.shared
    cdef int exponent = exponent_of(plan, peak)
    if has_larger or exponent:
        plan.simd.scale_below(args.cells, cell_count(plan), limit, ldexp(1, -exponent))
    transform(plan, FILTER_ROWS, args.cells, shared + fourier.spectra_at + args.spectrum * fourier.spectrum_bytes,
              shared, args.worker.local)
    args.has_cells, args.cycles = False, args.cycles + fourier.transform_cycles
    return exponent + args.facts.exponent


cdef inline bint claims_all(const Filtering* args) noexcept nogil:
    return not args.has_plain and memcmp(args.wanted, args.claimed, 8 * args.words) == 0


cdef void add_claimed(Filtering* args, int exponent) noexcept nogil:
    cdef const Plan* plan = args.worker.plan
    narrow_results(plan, args.worker.local)
    if (args.progress == EMPTY and plan.ins * fourier_of(plan).parts == 1
            and not (exponent or plan.job.output.border) and claims_all(args)):
        args.progress = IN_TILES
    else:
        for_rows(args, args.worker.local + plan.pack_at, args.claimed,
                 [ldexp(1, exponent // 2), ldexp(1, exponent - exponent // 2)])


cdef inline double plain_cycles(const Filtering* args, double results) noexcept nogil:
    return results / args.worker.plan.simd.lanes * args.part.taps


cdef bint is_behind(const Filtering* args) noexcept nogil:
    # Whether summing the rest plainly would by now make the whole take too much longer than that alone.
    cdef int64_t lanes = args.worker.plan.simd.lanes
    cdef int64_t vectors = 0
    cdef int64_t word
    for word in range(args.words):
        vectors += count_ones(marked_vectors(args.wanted[word] | (args.plain[word] if args.has_plain else 0), lanes))
    return (args.cycles + plain_cycles(args, vectors * lanes)
            > (1 + WASTED_SHARE) * plain_cycles(args, pixels_of(args.box.count)))


cdef void serve_level(Filtering* args, double peak, double least, double limit, bint has_larger) noexcept nogil:
    # Its cells are those from `least` on and below `limit`.
    cdef double cycles = fourier_of(args.worker.plan).transform_cycles
    cdef bint is_only_level = limit == INFINITY and claims_all(args)  # for which the plan has chosen the transforms
    if not is_only_level and plain_cycles(args, count_marks(args.claimed, args.words)) < cycles:
        leave_to_plain_sum(args, args.claimed)
        return
    cdef int exponent = transform_level(args, peak, limit, has_larger)
    if args.strict:
        turn_down_faint(args, ldexp(least, args.facts.exponent - exponent)
                        * ldexp(args.facts.magnitudes, -args.facts.exponent))
    add_claimed(args, exponent)


cdef void filter_levels(Filtering* args, double peak, bint has_larger) noexcept nogil:
    cdef const Plan* plan = args.worker.plan
    cdef double depth = (plan.job.relative_tolerance or error_bound(plan.simd)) / transform_noise(plan)
    cdef double limit = INFINITY
    cdef double least
    cdef int exceeded = has_larger
    find_strict(args)
    while peak > 0 and keep_going(args.worker.team, args.worker.thread):
        least = max(peak / depth, smallest_real(plan))
        plan.simd.mark_from(args.claimed, args.cells, cell_count(plan), least)
        keep_weighted_readers(args, args.claimed)
        serve_level(args, peak, least, limit, exceeded)
        if args.progress == IN_TILES or not drop_claimed(args):
            return
        pack_cells(args)
        limit, args.cycles = least, args.cycles + LEVEL_SEARCH_SHARE * fourier_of(plan).transform_cycles
        peak = plan.simd.peak_below(args.cells, cell_count(plan), limit, &exceeded)
        if peak > 0 and is_behind(args):
            leave_to_plain_sum(args, args.wanted)
            return


cdef void filter_whole_numbers(Filtering* args, double peak, bint has_larger) noexcept nogil:
    cdef const Plan* plan = args.worker.plan
    cdef double limit = max(largest_rounded(plan) / args.facts.magnitudes, 1)
    cdef int exceeded = has_larger
    if peak >= limit:
        plan.simd.mark_from(args.claimed, args.cells, cell_count(plan), limit)
        keep_weighted_readers(args, args.claimed)
        leave_to_plain_sum(args, args.claimed)
        if not drop_claimed(args):
            return
        peak = plan.simd.peak_below(args.cells, cell_count(plan), limit, &exceeded)
    if peak > 0:
        fourier_of(plan).simd.round_to_whole(args.worker.local + plan.pack_at, cell_count(plan),
                                               ldexp(1, transform_level(args, peak, limit, exceeded)))
        memcpy(args.claimed, args.wanted, 8 * args.words)
        add_claimed(args, 0)


cdef Progress add_filtered(Worker* worker, const Box* box, int64_t spectrum, Progress progress) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Filtering args
    cdef Strided w
    cdef int has_non_finite
    args.worker, args.box, args.spectrum, args.progress = worker, box, spectrum, progress
    args.part = filter_part(plan, spectrum % fourier_of(plan).parts)
    args.facts = facts_of(plan, worker.shared, spectrum)[0]
    args.cells, args.has_cells, args.cycles = worker.local + fourier_of(plan).cells_at, False, 0
    args.words, args.strict, args.has_plain = word_count(plan), NULL, False
    args.wanted, args.claimed = marks_in(plan, worker.local, WANTED), marks_in(plan, worker.local, CLAIMED)
    args.plain = marks_in(plan, worker.local, LEFT_PLAIN)
    pack_cells(&args)
    memset(args.wanted, 0, 8 * args.words)
    for_rows(&args, NULL, NULL, NULL)
    cdef double peak = plan.simd.peak_below(args.cells, cell_count(plan), INFINITY, &has_non_finite)
    if has_non_finite or not args.facts.magnitudes < INFINITY:
        settle_non_finite(&args)
    if args.facts.magnitudes > 0 and has_marks(args.wanted, args.words):
        if (plan.job.image_pattern == WHOLE_NUMBERS and args.facts.is_whole
                and not plan.simd.summarize(args.cells, cell_count(plan)).has_fraction):
            filter_whole_numbers(&args, peak, has_non_finite)
        else:
            filter_levels(&args, peak, has_non_finite)
    if args.has_plain:
        w = weights_of(plan, &args.part, spectrum)
        pack_cells(&args)
        filter_plainly(worker, &args.part, &w, args.plain)
        for_rows(&args, args.cells, args.plain, [1, 1])
    return args.progress
