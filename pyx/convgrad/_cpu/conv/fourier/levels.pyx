"""Filters one input channel of a pair of tiles, so that each result keeps the error bound of its own window.

A transform's noise follows the peak of its tiles, their largest magnitude, but a result's error may follow only the
cells that it reads. So the tiles are filtered level by level. A level serves the results that read a cell within
BOUND_OVER_NOISE of the peak. No other result reads such a cell, so those cells are then taken for 0, and the rest have
a lower peak. With 2 taps, and each result at its window's first cell:

    cells                 3    2   1e9   1    4    0    0
    level 1 transforms    3    2   1e9   1    4    0    0
        and serves             x    x
    level 2 transforms    3    2    0    1    4    0    0
        and serves        x              x    x                the last result reads only zeros, and stays 0

A cell under a weight of 0 does not count as read. Most tiles have one level. Whole numbers need none while the noise
is well under a half: their results are rounded.

A result is summed plainly instead if
- it reads an Inf, or whole numbers too large to be rounded;
- its weights and cells are not negative, and it comes out too near the noise to be right in proportion to itself;
- or that is quicker than the levels that are left.
"""

from libc.math cimport INFINITY, NAN, isnan, ldexp
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy, memset

from convgrad._cpu.conv.fourier.marks cimport (
    WORD_BITS, count_marks, count_ones, has_marks, mark_run, marked_vectors, next_change, spread_back, word_from,
)
from convgrad._cpu.conv.fourier.plain_sums cimport filter_plainly
from convgrad._cpu.conv.fourier.spectra cimport (
    FilterSummary, nonzero_taps, scaling_exponent, smallest_real, summary_of, weights_of,
)
from convgrad._cpu.conv.fourier.state cimport (
    Fourier, cell_count, error_bound, fourier_of, mark_set, rounding_limit, transform_noise, word_count,
)
from convgrad._cpu.conv.fourier.tiles cimport (
    FilterPart, fill_tiles, filter_part, mark_readers, narrow_results, tile_box, transform,
)
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport FILTER_ROWS
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, HEIGHT, WIDTH, Strided, pixels_of

cdef double LEVEL_SEARCH_SHARE = 0.25  # of a transform's time, to find a level's peak and its results
cdef double WASTED_SHARE = 0.1  # of the time of summing everything plainly, by which the levels may fall behind that

# The estimate for going through one run of a filter's taps in keep_weighted_readers.
cdef enum:
    CYCLES_PER_WORD = 2  # in each sweep over a set of marks
    MAX_SWEEPS_PER_RUN = 4

# A thread's MARK_SETS: the four of Filtering, and three that any one step may use.
cdef enum:
    PENDING_SET
    LEVEL_SET
    PLAIN_SET
    RELATIVE_SET
    FIRST_SPARE_SET

# One pair of tiles on its way through one part of one filter.
cdef struct Filtering:
    Worker* worker
    const Box* box  # the block, in one output channel
    int64_t spectrum  # the number of the filter's; see spectra.pyx
    FilterPart part
    FilterSummary filter
    Progress progress
    char* cells  # the pair, in the plan's reals
    bint has_cells  # it holds the source as it was packed, which a transform overwrites
    double cycles  # spent so far, roughly

    # Marks of results.
    int64_t words  # in each set
    uint64_t* pending  # still to be made
    uint64_t* level  # served by the step at hand
    uint64_t* plain  # to be summed plainly at the end; stale unless `has_plain`
    uint64_t* relative  # whose error has to be small beside their own value; or NULL for none
    bint has_plain


# ---- The tiles and the block

cdef inline size_t set_bytes(const Filtering* pair) noexcept nogil:
    return pair.words * sizeof(uint64_t)


cdef inline uint64_t* spare_set(const Filtering* pair, int index) noexcept nogil:
    return mark_set(pair.worker.plan, pair.worker.local, FIRST_SPARE_SET + index)


cdef void pack_cells(Filtering* pair) noexcept nogil:
    # Fills the tiles from the source, unless they still hold it.
    cdef const Plan* plan = pair.worker.plan
    cdef Box read = pair.box[0]
    read.start[CHANNEL] = pair.spectrum // fourier_of(plan).parts % plan.ins
    if not pair.has_cells:
        fill_tiles(plan, &pair.part.pack, plan.source, &read, pair.cells, pair.worker.packs)
    pair.has_cells = True


cdef inline int64_t cell_step(const Plan* plan, int axis) noexcept nogil:
    return plan.pack.layout.step[axis] // plan.pack.layout.step[WIDTH]


cdef inline int64_t first_cell(const Filtering* pair, int half) noexcept nogil:
    return half * (WORD_BITS // 2) * pair.words


cdef void mark_all_pending(Filtering* pair) noexcept nogil:
    # Marks each result of the block, and none of the cells that overlap-save throws away.
    cdef const Plan* plan = pair.worker.plan
    cdef int64_t deep_cells = cell_step(plan, DEPTH), down_cells = cell_step(plan, HEIGHT)
    cdef int64_t deep, down
    cdef Box tile
    cdef int half
    memset(pair.pending, 0, set_bytes(pair))
    for half in range(2):
        tile = tile_box(plan, pair.box, half)
        for deep in range(tile.count[DEPTH] if pixels_of(tile.count) else 0):
            for down in range(tile.count[HEIGHT]):
                mark_run(pair.pending, first_cell(pair, half) + deep * deep_cells + down * down_cells,
                         tile.count[WIDTH])


cdef void add_to_block(Filtering* pair, const char* values, const uint64_t* marks,
                       const double* factors) noexcept nogil:
    # Adds the marked values of a pair of tiles, times two factors whose product need not fit a real.
    cdef const Plan* plan = pair.worker.plan
    cdef int pair_axis = fourier_of(plan).pair_axis
    cdef int64_t deep_cells = cell_step(plan, DEPTH), down_cells = cell_step(plan, HEIGHT)
    cdef char* block = pair.worker.local + plan.block_at
    cdef int64_t deep, down
    cdef char* sums
    cdef Box tile
    cdef int half
    if pair.progress == EMPTY:
        memset(block, 0, plan.block_bytes)
        pair.progress = IN_BLOCK
    for half in range(2):
        tile = tile_box(plan, pair.box, half)
        sums = block + (tile.start[pair_axis] - pair.box.start[pair_axis]) * plan.block.step[pair_axis]
        for deep in range(tile.count[DEPTH] if pixels_of(tile.count) else 0):
            for down in range(tile.count[HEIGHT]):
                plan.simd.add_marked(sums + deep * plan.block.step[DEPTH] + down * plan.block.step[HEIGHT], values,
                                     marks, first_cell(pair, half) + deep * deep_cells + down * down_cells,
                                     tile.count[WIDTH], factors)


# ---- Which results read which cells

cdef void keep_pending_readers(Filtering* pair, uint64_t* marks) noexcept nogil:
    # Turns marks of cells into marks of the pending results that have one in their window.
    cdef int64_t word
    mark_readers(pair.worker.plan, &pair.part, marks)
    for word in range(pair.words):
        marks[word] &= pair.pending[word]


cdef void keep_weighted_readers(Filtering* pair, uint64_t* marks) noexcept nogil:
    # The same, but a cell under a weight of 0 does not count. The results with a marked cell anywhere in their window
    # are candidates. Each run of adjacent taps that are not 0 confirms those that have one under that run.
    if not pair.filter.has_zeros:
        keep_pending_readers(pair, marks)
        return
    cdef const uint64_t* taps = nonzero_taps(pair.worker.plan, pair.worker.shared, pair.spectrum)
    cdef uint64_t* cells = spare_set(pair, 0)
    cdef uint64_t* under_run = spare_set(pair, 1)  # the places from which `run_length` cells include a marked one
    cdef uint64_t* unconfirmed = spare_set(pair, 2)
    cdef int64_t end = pair.part.reach + 1
    cdef int64_t run_start = next_change(taps, 0, end, False)
    cdef int64_t run_length = 0
    cdef int64_t run_end, word
    memcpy(cells, marks, set_bytes(pair))
    keep_pending_readers(pair, marks)
    memcpy(unconfirmed, marks, set_bytes(pair))
    while run_start < end and has_marks(unconfirmed, pair.words):
        run_end = next_change(taps, run_start, end, True)
        if run_end - run_start != run_length:
            run_length = run_end - run_start
            memcpy(under_run, cells, set_bytes(pair))
            spread_back(under_run, pair.words, run_length, 1)
        for word in range(pair.words - run_start // WORD_BITS):
            unconfirmed[word] &= ~word_from(under_run, WORD_BITS * word + run_start)
        pair.cycles += CYCLES_PER_WORD * pair.words * min(1 + run_length, <int64_t>MAX_SWEEPS_PER_RUN)
        run_start = next_change(taps, run_end, end, False)
    for word in range(pair.words):
        marks[word] ^= unconfirmed[word]


cdef bint finish_level(Filtering* pair) noexcept nogil:
    # Takes the level's results off the pending ones. Returns whether any are left.
    cdef uint64_t left = 0
    cdef int64_t word
    for word in range(pair.words):
        pair.pending[word] &= ~pair.level[word]
        left |= pair.pending[word]
    return left != 0


cdef inline bint level_serves_all(const Filtering* pair) noexcept nogil:
    return not pair.has_plain and memcmp(pair.pending, pair.level, set_bytes(pair)) == 0


# ---- Results that the transforms cannot make

cdef void leave_to_plain_sum(Filtering* pair, const uint64_t* marks) noexcept nogil:
    cdef int64_t word
    if not has_marks(marks, pair.words):
        return
    for word in range(pair.words):
        pair.plain[word] = marks[word] | (pair.plain[word] if pair.has_plain else 0)
    pair.has_plain = True


cdef void settle_non_finite(Filtering* pair) noexcept nogil:
    # A result that reads a NaN is NaN. One that reads an Inf depends on all its other terms, and is summed plainly.
    # If a weight is NaN or Inf, that goes for every result: all cells have a magnitude of 0 or more.
    cdef const Plan* plan = pair.worker.plan
    plan.simd.mark_at_least(pair.level, pair.cells, cell_count(plan), 0 if isnan(pair.filter.magnitudes) else NAN)
    keep_pending_readers(pair, pair.level)
    if has_marks(pair.level, pair.words):
        add_to_block(pair, pair.cells, pair.level, [NAN, NAN])
        finish_level(pair)
    plan.simd.mark_at_least(pair.level, pair.cells, cell_count(plan),
                            0 if pair.filter.magnitudes == INFINITY else INFINITY)
    keep_pending_readers(pair, pair.level)
    leave_to_plain_sum(pair, pair.level)
    finish_level(pair)


cdef void find_relative(Filtering* pair) noexcept nogil:
    # Sets `relative`: all results if the job asks for that, and else those that have no negative weight or cell.
    cdef const Plan* plan = pair.worker.plan
    cdef uint64_t* marks = mark_set(plan, pair.worker.local, RELATIVE_SET)
    cdef int64_t word
    if plan.job.relative_tolerance:
        pair.relative = pair.pending
    elif pair.filter.is_nonnegative:
        plan.simd.mark_negative(marks, pair.cells, cell_count(plan))
        if has_marks(marks, pair.words):
            keep_weighted_readers(pair, marks)
        for word in range(pair.words):
            marks[word] ^= pair.pending[word]
        pair.relative = marks if has_marks(marks, pair.words) else NULL


cdef void reject_small_results(Filtering* pair, double least_result) noexcept nogil:
    # After a transform. Leaves to the plain sum those of the level's `relative` results that have come out below this.
    cdef const Plan* plan = pair.worker.plan
    cdef uint64_t* marks = spare_set(pair, 0)  # first of the large enough results, then of the rejected ones
    cdef int64_t word
    fourier_of(plan).simd.mark_at_least(marks, pair.worker.local + plan.pack_at, cell_count(plan), least_result)
    for word in range(pair.words):
        marks[word] = pair.level[word] & pair.relative[word] & ~marks[word]
        pair.level[word] ^= marks[word]
        pair.pending[word] ^= marks[word]
    leave_to_plain_sum(pair, marks)


cdef inline double plain_cycles(const Filtering* pair, double results) noexcept nogil:
    # At one vector of products a cycle.
    return results / pair.worker.plan.simd.lanes * pair.part.taps


cdef bint has_fallen_behind(const Filtering* pair) noexcept nogil:
    # Whether the time spent, with a plain sum of the rest, is by now well above that of a plain sum of everything.
    cdef int64_t lanes = pair.worker.plan.simd.lanes
    cdef int64_t vectors = 0
    cdef int64_t word
    for word in range(pair.words):
        vectors += count_ones(marked_vectors(pair.pending[word] | (pair.plain[word] if pair.has_plain else 0), lanes))
    return (pair.cycles + plain_cycles(pair, vectors * lanes)
            > (1 + WASTED_SHARE) * plain_cycles(pair, pixels_of(pair.box.count)))


# ---- Levels

cdef int transform_level(Filtering* pair, double peak, double limit, bint has_larger) noexcept nogil:
    # Filters the cells below `limit`, whose peak this is. If the tiles have larger ones, those become 0. The results
    # are left at the plan's `pack_at`, and have to be multiplied by 2 to the power that is returned.
    cdef const Plan* plan = pair.worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef char* shared = pair.worker.shared
    cdef int exponent = scaling_exponent(plan, peak)
    if has_larger or exponent:
        plan.simd.scale_below(pair.cells, cell_count(plan), limit, ldexp(1, -exponent))
    transform(plan, FILTER_ROWS, pair.cells, shared + fourier.spectra_at + pair.spectrum * fourier.spectrum_bytes,
              shared, pair.worker.local)
    pair.has_cells, pair.cycles = False, pair.cycles + fourier.transform_cycles
    return exponent + pair.filter.exponent


cdef void add_level(Filtering* pair, int exponent) noexcept nogil:
    # Adds the level's results, times 2 to the exponent, to the block. If they are all of the sum they stay in place.
    cdef const Plan* plan = pair.worker.plan
    cdef bint is_only_term = pair.progress == EMPTY and plan.ins * fourier_of(plan).parts == 1
    narrow_results(plan, pair.worker.local)
    if is_only_term and exponent == 0 and not plan.job.output.border and level_serves_all(pair):
        pair.progress = IN_TILES
    else:
        add_to_block(pair, pair.worker.local + plan.pack_at, pair.level,
                     [ldexp(1, exponent // 2), ldexp(1, exponent - exponent // 2)])


cdef void serve_level(Filtering* pair, double peak, double least, double limit, bint has_larger) noexcept nogil:
    # Makes the results that read a magnitude from `least` on and below `limit`, or leaves them to the plain sum.
    cdef double cycles = fourier_of(pair.worker.plan).transform_cycles
    cdef bint is_only_level = limit == INFINITY and level_serves_all(pair)  # for which the plan has chosen transforms
    if not is_only_level and plain_cycles(pair, count_marks(pair.level, pair.words)) < cycles:
        leave_to_plain_sum(pair, pair.level)
        return
    cdef int exponent = transform_level(pair, peak, limit, has_larger)
    if pair.relative:
        # The noise is within the bound of any result from least * magnitudes on. Each factor is scaled as its operand
        # was, so that the product stays in range.
        reject_small_results(pair, ldexp(least, pair.filter.exponent - exponent)
                             * ldexp(pair.filter.magnitudes, -pair.filter.exponent))
    add_level(pair, exponent)


cdef void filter_by_levels(Filtering* pair, double peak, bint has_non_finite) noexcept nogil:
    # `peak` is that of the finite cells.
    cdef const Plan* plan = pair.worker.plan
    cdef double level_ratio = (plan.job.relative_tolerance or error_bound(plan.simd)) / transform_noise(plan)
    cdef double limit = INFINITY  # the cells from this magnitude on have been dealt with
    cdef int has_larger = has_non_finite  # there are some
    cdef double least
    find_relative(pair)
    while peak > 0 and keep_going(pair.worker.team, pair.worker.thread):
        least = max(peak / level_ratio, smallest_real(plan))
        plan.simd.mark_at_least(pair.level, pair.cells, cell_count(plan), least)
        keep_weighted_readers(pair, pair.level)
        serve_level(pair, peak, least, limit, has_larger)
        if pair.progress == IN_TILES or not finish_level(pair):
            return
        pack_cells(pair)
        limit, pair.cycles = least, pair.cycles + LEVEL_SEARCH_SHARE * fourier_of(plan).transform_cycles
        peak = plan.simd.peak_below(pair.cells, cell_count(plan), limit, &has_larger)
        if peak > 0 and has_fallen_behind(pair):
            leave_to_plain_sum(pair, pair.pending)
            return


cdef void filter_whole_numbers(Filtering* pair, double peak, bint has_non_finite) noexcept nogil:
    # One transform, whose results are rounded. Those that read a cell too large for that are left to the plain sum.
    cdef const Plan* plan = pair.worker.plan
    cdef double limit = max(rounding_limit(plan) / pair.filter.magnitudes, 1)
    cdef int has_larger = has_non_finite
    cdef int exponent
    if peak >= limit:
        plan.simd.mark_at_least(pair.level, pair.cells, cell_count(plan), limit)
        keep_weighted_readers(pair, pair.level)
        leave_to_plain_sum(pair, pair.level)
        if not finish_level(pair):
            return
        peak = plan.simd.peak_below(pair.cells, cell_count(plan), limit, &has_larger)
    if peak > 0:
        exponent = transform_level(pair, peak, limit, has_larger)
        fourier_of(plan).simd.round_to_whole(pair.worker.local + plan.pack_at, cell_count(plan), ldexp(1, exponent))
        memcpy(pair.level, pair.pending, set_bytes(pair))
        add_level(pair, 0)


cdef inline bint has_whole_operands(const Filtering* pair) noexcept nogil:
    # The job's pattern comes from a sample, so the tiles themselves are checked.
    cdef const Plan* plan = pair.worker.plan
    return (plan.job.image_pattern == WHOLE_NUMBERS and pair.filter.is_whole
            and not plan.simd.summarize(pair.cells, cell_count(plan)).has_fraction)


cdef Progress add_filtered(Worker* worker, const Box* box, int64_t spectrum, Progress progress) noexcept nogil:
    # Adds what one spectrum's input channel gives to one output channel of a block. Returns where that sum then stands.
    cdef const Plan* plan = worker.plan
    require(progress != IN_TILES and 0 <= spectrum < fourier_of(plan).spectra)
    cdef Filtering pair
    cdef Strided w
    cdef int has_non_finite
    pair.worker, pair.box, pair.spectrum, pair.progress = worker, box, spectrum, progress
    pair.part = filter_part(plan, spectrum % fourier_of(plan).parts)
    pair.filter = summary_of(plan, worker.shared, spectrum)[0]
    pair.cells, pair.has_cells, pair.cycles = worker.local + fourier_of(plan).cells_at, False, 0
    pair.words, pair.relative, pair.has_plain = word_count(plan), NULL, False
    pair.pending = mark_set(plan, worker.local, PENDING_SET)
    pair.level = mark_set(plan, worker.local, LEVEL_SET)
    pair.plain = mark_set(plan, worker.local, PLAIN_SET)
    pack_cells(&pair)
    mark_all_pending(&pair)

    cdef double peak = plan.simd.peak_below(pair.cells, cell_count(plan), INFINITY, &has_non_finite)
    if has_non_finite or not pair.filter.magnitudes < INFINITY:
        settle_non_finite(&pair)
    if pair.filter.magnitudes > 0 and has_marks(pair.pending, pair.words):
        if has_whole_operands(&pair):
            filter_whole_numbers(&pair, peak, has_non_finite)
        else:
            filter_by_levels(&pair, peak, has_non_finite)
    if pair.has_plain:
        w = weights_of(plan, &pair.part, spectrum)
        pack_cells(&pair)
        filter_plainly(worker, &pair.part, &w, pair.plain)
        add_to_block(&pair, pair.cells, pair.plain, [1, 1])
    return pair.progress
