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
from convgrad._cpu.conv.fourier.plain cimport filter_plainly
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


cdef void pack_cells(Filtering* task) noexcept nogil:
    cdef const Plan* plan = task.worker.plan
    cdef Box read = task.box[0]
    read.start[CHANNEL] = task.spectrum // fourier_of(plan).parts % plan.ins
    if not task.has_cells:
        fill_tiles(plan, &task.part.pack, plan.source, &read, task.cells, task.worker.filled)
    task.has_cells = True


cdef void for_rows(Filtering* task, const char* values, const uint64_t* marks, const double* factors) noexcept nogil:
    # Adds the marked values to the block, times two factors. Without `values`, it marks every result as wanted.
    cdef const Plan* plan = task.worker.plan
    cdef int pair_axis = fourier_of(plan).pair_axis
    cdef const int64_t* step = plan.pack.layout.step
    cdef int64_t down_cells = step[HEIGHT] // step[WIDTH], deep_cells = step[DEPTH] // step[WIDTH]
    cdef char* block = task.worker.own + plan.at.block
    cdef int64_t deep, down, first
    cdef char* sums
    cdef Box tile
    cdef int half
    if values and task.progress == EMPTY:
        memset(block, 0, plan.block_bytes)
        task.progress = IN_BLOCK
    for half in range(2):
        tile = half_of(plan, task.box, half)
        sums = block + (tile.start[pair_axis] - task.box.start[pair_axis]) * plan.block.step[pair_axis]
        for deep in range(tile.count[DEPTH] if pixels_of(tile.count) else 0):
            for down in range(tile.count[HEIGHT]):
                first = half * 32 * task.words + deep * deep_cells + down * down_cells
                if values:
                    plan.leaves.add_marked(sums + deep * plan.block.step[DEPTH] + down * plan.block.step[HEIGHT],
                                           values, marks, first, tile.count[WIDTH], factors)
                else:
                    mark_run(task.wanted, first, tile.count[WIDTH])


cdef void keep_wanted_readers(Filtering* task, uint64_t* marks) noexcept nogil:
    # From marks of cells to those of the wanted results that have one in their window.
    cdef int64_t word
    mark_readers(task.worker.plan, &task.part, marks)
    for word in range(task.words):
        marks[word] &= task.wanted[word]


cdef void keep_weighted_readers(Filtering* task, uint64_t* marks) noexcept nogil:
    # The same, but for cells under a weight of 0. It goes through the runs of other taps until all are confirmed.
    if not task.facts.has_zeros:
        keep_wanted_readers(task, marks)
        return
    cdef const Plan* plan = task.worker.plan
    cdef const uint64_t* taps = nonzero_taps(plan, task.worker.shared, task.spectrum)
    cdef uint64_t* cells = <uint64_t*>memcpy(marks_in(plan, task.worker.own, SPARE), marks, 8 * task.words)
    cdef uint64_t* under_run = marks_in(plan, task.worker.own, SPARE + 1)
    cdef uint64_t* unconfirmed = marks_in(plan, task.worker.own, SPARE + 2)
    cdef int64_t end = task.part.reach + 1
    cdef int64_t first = next_change(taps, 0, end, False)
    cdef int64_t length = 0
    cdef int64_t last, word
    keep_wanted_readers(task, marks)
    memcpy(unconfirmed, marks, 8 * task.words)
    while first < end and has_marks(unconfirmed, task.words):
        last = next_change(taps, first, end, True)
        if last - first != length:
            length = last - first
            spread_back(<uint64_t*>memcpy(under_run, cells, 8 * task.words), task.words, length, 1)
        for word in range(task.words - first // 64):
            unconfirmed[word] &= ~word_from(under_run, 64 * word + first)
        task.cycles += 2 * task.words * min(1 + length, 4)
        first = next_change(taps, last, end, False)
    for word in range(task.words):
        marks[word] ^= unconfirmed[word]


cdef bint drop_claimed(Filtering* task) noexcept nogil:
    # Returns whether any results are still wanted.
    cdef uint64_t left = 0
    cdef int64_t word
    for word in range(task.words):
        task.wanted[word] &= ~task.claimed[word]
        left |= task.wanted[word]
    return left != 0


cdef void leave_to_plain_sum(Filtering* task, const uint64_t* marks) noexcept nogil:
    cdef int64_t word
    if not has_marks(marks, task.words):
        return
    for word in range(task.words):
        task.plain[word] = marks[word] | (task.plain[word] if task.has_plain else 0)
    task.has_plain = True


cdef void settle_non_finite(Filtering* task) noexcept nogil:
    # What reads a NaN is NaN. Whether an Inf stays one depends on all the others that its result reads.
    cdef const Plan* plan = task.worker.plan
    plan.leaves.mark_from(task.claimed, task.cells, cell_count(plan), 0 if isnan(task.facts.magnitudes) else NAN)
    keep_wanted_readers(task, task.claimed)
    if has_marks(task.claimed, task.words):
        for_rows(task, task.cells, task.claimed, [NAN, NAN])
        drop_claimed(task)
    plan.leaves.mark_from(task.claimed, task.cells, cell_count(plan),
                          0 if task.facts.magnitudes == INFINITY else INFINITY)
    keep_wanted_readers(task, task.claimed)
    leave_to_plain_sum(task, task.claimed)
    drop_claimed(task)


cdef void find_strict(Filtering* task) noexcept nogil:
    cdef const Plan* plan = task.worker.plan
    cdef uint64_t* strict = marks_in(plan, task.worker.own, STRICT)
    cdef int64_t word
    if plan.job.relative_tolerance:
        task.strict = task.wanted
    elif task.facts.is_nonnegative:
        plan.leaves.mark_negative(strict, task.cells, cell_count(plan))
        if has_marks(strict, task.words):
            keep_weighted_readers(task, strict)
        for word in range(task.words):
            strict[word] ^= task.wanted[word]
        task.strict = strict if has_marks(strict, task.words) else NULL


cdef void turn_down_faint(Filtering* task, double least_result) noexcept nogil:
    # Leaves to the plain sum those claimed results that are strict, and have come out below this.
    cdef const Plan* plan = task.worker.plan
    cdef uint64_t* faint = marks_in(plan, task.worker.own, SPARE)
    cdef int64_t word
    fourier_of(plan).leaves.mark_from(faint, task.worker.own + plan.at.pack, cell_count(plan), least_result)
    for word in range(task.words):
        faint[word] = task.claimed[word] & task.strict[word] & ~faint[word]
        task.claimed[word] ^= faint[word]
        task.wanted[word] ^= faint[word]
    leave_to_plain_sum(task, faint)


cdef int transform_level(Filtering* task, double peak, double limit, bint has_larger) noexcept nogil:
    # Filters the cells below `limit`. Returns the power of 2 that the results have to be multiplied by.
    cdef const Plan* plan = task.worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef char* shared = task.worker.shared
    cdef int exponent = exponent_of(plan, peak)
    if has_larger or exponent:
        plan.leaves.scale_below(task.cells, cell_count(plan), limit, ldexp(1, -exponent))
    transform(plan, FILTER_ROWS, task.cells, shared + fourier.spectra_at + task.spectrum * fourier.spectrum_bytes,
              shared, task.worker.own)
    task.has_cells, task.cycles = False, task.cycles + fourier.transform_cycles
    return exponent + task.facts.exponent


cdef inline bint claims_all(const Filtering* task) noexcept nogil:
    return not task.has_plain and memcmp(task.wanted, task.claimed, 8 * task.words) == 0


cdef void add_claimed(Filtering* task, int exponent) noexcept nogil:
    cdef const Plan* plan = task.worker.plan
    narrow_results(plan, task.worker.own)
    if (task.progress == EMPTY and plan.ins * fourier_of(plan).parts == 1
            and not (exponent or plan.job.sink.border) and claims_all(task)):
        task.progress = IN_TILES
    else:
        for_rows(task, task.worker.own + plan.at.pack, task.claimed,
                 [ldexp(1, exponent // 2), ldexp(1, exponent - exponent // 2)])


cdef inline double plain_cycles(const Filtering* task, double results) noexcept nogil:
    return results / task.worker.plan.leaves.lanes * task.part.taps


cdef bint is_behind(const Filtering* task) noexcept nogil:
    # Whether summing the rest plainly would by now make the whole take too much longer than that alone.
    cdef int64_t lanes = task.worker.plan.leaves.lanes
    cdef int64_t vectors = 0
    cdef int64_t word
    for word in range(task.words):
        vectors += count_ones(marked_vectors(task.wanted[word] | (task.plain[word] if task.has_plain else 0), lanes))
    return (task.cycles + plain_cycles(task, vectors * lanes)
            > (1 + WASTED_SHARE) * plain_cycles(task, pixels_of(task.box.count)))


cdef void serve_level(Filtering* task, double peak, double least, double limit, bint has_larger) noexcept nogil:
    # Its cells are those from `least` on and below `limit`.
    cdef double cycles = fourier_of(task.worker.plan).transform_cycles
    cdef bint is_only_level = limit == INFINITY and claims_all(task)  # for which the plan has chosen the transforms
    if not is_only_level and plain_cycles(task, count_marks(task.claimed, task.words)) < cycles:
        leave_to_plain_sum(task, task.claimed)
        return
    cdef int exponent = transform_level(task, peak, limit, has_larger)
    if task.strict:
        turn_down_faint(task, ldexp(least, task.facts.exponent - exponent)
                        * ldexp(task.facts.magnitudes, -task.facts.exponent))
    add_claimed(task, exponent)


cdef void filter_levels(Filtering* task, double peak, bint has_larger) noexcept nogil:
    cdef const Plan* plan = task.worker.plan
    cdef double depth = (plan.job.relative_tolerance or error_bound(plan.leaves)) / transform_noise(plan)
    cdef double limit = INFINITY
    cdef double least
    cdef int exceeded = has_larger
    find_strict(task)
    while peak > 0 and keep_going(task.worker.team, task.worker.thread):
        least = max(peak / depth, smallest_real(plan))
        plan.leaves.mark_from(task.claimed, task.cells, cell_count(plan), least)
        keep_weighted_readers(task, task.claimed)
        serve_level(task, peak, least, limit, exceeded)
        if task.progress == IN_TILES or not drop_claimed(task):
            return
        pack_cells(task)
        limit, task.cycles = least, task.cycles + LEVEL_SEARCH_SHARE * fourier_of(plan).transform_cycles
        peak = plan.leaves.peak_below(task.cells, cell_count(plan), limit, &exceeded)
        if peak > 0 and is_behind(task):
            leave_to_plain_sum(task, task.wanted)
            return


cdef void filter_whole_numbers(Filtering* task, double peak, bint has_larger) noexcept nogil:
    cdef const Plan* plan = task.worker.plan
    cdef double limit = max(largest_rounded(plan) / task.facts.magnitudes, 1)
    cdef int exceeded = has_larger
    if peak >= limit:
        plan.leaves.mark_from(task.claimed, task.cells, cell_count(plan), limit)
        keep_weighted_readers(task, task.claimed)
        leave_to_plain_sum(task, task.claimed)
        if not drop_claimed(task):
            return
        peak = plan.leaves.peak_below(task.cells, cell_count(plan), limit, &exceeded)
    if peak > 0:
        fourier_of(plan).leaves.round_to_whole(task.worker.own + plan.at.pack, cell_count(plan),
                                               ldexp(1, transform_level(task, peak, limit, exceeded)))
        memcpy(task.claimed, task.wanted, 8 * task.words)
        add_claimed(task, 0)


cdef Progress add_filtered(Worker* worker, const Box* box, int64_t spectrum, Progress progress) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Filtering task
    cdef Strided w
    cdef int has_non_finite
    task.worker, task.box, task.spectrum, task.progress = worker, box, spectrum, progress
    task.part = filter_part(plan, spectrum % fourier_of(plan).parts)
    task.facts = facts_of(plan, worker.shared, spectrum)[0]
    task.cells, task.has_cells, task.cycles = worker.own + fourier_of(plan).cells_at, False, 0
    task.words, task.strict, task.has_plain = word_count(plan), NULL, False
    task.wanted, task.claimed = marks_in(plan, worker.own, WANTED), marks_in(plan, worker.own, CLAIMED)
    task.plain = marks_in(plan, worker.own, LEFT_PLAIN)
    pack_cells(&task)
    memset(task.wanted, 0, 8 * task.words)
    for_rows(&task, NULL, NULL, NULL)
    cdef double peak = plan.leaves.peak_below(task.cells, cell_count(plan), INFINITY, &has_non_finite)
    if has_non_finite or not task.facts.magnitudes < INFINITY:
        settle_non_finite(&task)
    if task.facts.magnitudes > 0 and has_marks(task.wanted, task.words):
        if (plan.job.image_pattern == WHOLE_NUMBERS and task.facts.is_whole
                and not plan.leaves.summarize(task.cells, cell_count(plan)).has_fraction):
            filter_whole_numbers(&task, peak, has_non_finite)
        else:
            filter_levels(&task, peak, has_non_finite)
    if task.has_plain:
        w = weights_of(plan, &task.part, spectrum)
        pack_cells(&task)
        filter_plainly(worker, &task.part, &w, task.plain)
        for_rows(&task, task.cells, task.plain, [1, 1])
    return task.progress
