"""dw as a cross-correlation, for one pair of channels at a time:

    dw[tap] = sum over pixel of dy[pixel] * x[pixel + tap]
            = the inverse transform of the sum over blocks of X * conj(DY)

The real part of that inverse has what both tiles of each block give. The imaginary part pairs them crosswise, and is
thrown away.

The transforms multiply every cell of x by every pixel of dy, and their noise follows all those products. So a block is
transformed only if it is balanced: the products that a tap really takes are about as large as the others. A block goes
through up to three steps:

    1. It is transformed as it is, if a sample shows it to be balanced. This is the usual case.
    2. The values that meet only zeros are cleared, such as a fill value under a masked loss, and it is judged again.
    3. If it is still out of balance, or is not finite, it is summed plainly.
"""

from libc.math cimport INFINITY, frexp, ldexp, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from convgrad._cpu.conv.fourier.marks cimport WORD_BITS, count_marks
from convgrad._cpu.conv.fourier.plain_sums cimport correlate_plainly
from convgrad._cpu.conv.fourier.spectra cimport smallest_real
from convgrad._cpu.conv.fourier.state cimport (
    BOUND_OVER_NOISE, DwHistory, Fourier, cell_count, error_bound, fourier_of, is_float32, mark_set, point_count,
    rounding_limit, transform_noise, word_count,
)
from convgrad._cpu.conv.fourier.tiles cimport (
    FilterPart, fill_tiles, filter_part, mark_cells_read, mark_readers, narrow_results, tile_array, transform,
)
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport CORRELATE, FROM_SPECTRUM, TO_SPECTRUM, WRITE
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, round_up
from convgrad._cpu.tensor.pack cimport Pack, shape_plain_pack
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, GROUP, PACK, PLANAR, Strided, array_in, lay_out, move

# A block's imbalance is the mean square of all products over that of one tap's. The error grows with its root.
cdef double MAX_SAMPLED_IMBALANCE = 2  # in step 1
cdef double MAX_CLEARED_IMBALANCE = 64  # in step 2
# A plain sum that takes the time of this many transforms is worth trying to avoid in every block.
cdef double SLOW_PLAIN_SUM = 4

# An energy beyond these, or below their inverses, may have overflowed or underflowed, and proves nothing.
cdef double MAX_FLOAT32_ENERGY = 1e30
cdef double MAX_FLOAT64_ENERGY = 1e140

# A little below the largest number of each type.
cdef double FLOAT32_RANGE = 1e38
cdef double FLOAT64_RANGE = 1e308

cdef enum:
    # The largest powers of 2 whose inverses are normal numbers too.
    MAX_FLOAT32_EXPONENT = 126
    MAX_FLOAT64_EXPONENT = 1022

    # Step 1 samples one run of cells in every few.
    SAMPLE_RUN_CELLS = 64
    SAMPLED_EVERY = 23  # a prime, so that the samples do not line up in a column

    # Step 2 tries several taps: where few cells are not 0, one tap's products may all be small by chance.
    MIN_TRIES = 2
    MAX_TRIES = 8
    TAPS_PER_TRY = 128  # so that the tries take little beside a plain sum

# Sums of squares over a pair of tiles.
cdef struct Energies:
    double x
    double dy
    double products  # of those that one tap takes


cdef inline char* x_cells(const Worker* worker) noexcept nogil:
    return worker.local + fourier_of(worker.plan).x_cells_at


cdef inline char* dy_cells(const Worker* worker) noexcept nogil:
    return worker.local + fourier_of(worker.plan).cells_at


cdef inline DwHistory* history_of(const Worker* worker) noexcept nogil:
    return <DwHistory*>(worker.local + fourier_of(worker.plan).history_at)


cdef inline FilterPart part_of(const Worker* worker) noexcept nogil:
    # The part of the filter that is the worker's chunk.
    return filter_part(worker.plan, worker.first_row % worker.plan.taps // worker.plan.chunk_rows)


# ---- Judging a block

cdef bint is_balanced(const Plan* plan, const Energies* energies, double max_imbalance) noexcept nogil:
    # With n cells in the pair, the imbalance is (x * dy / n^2) / (products / n).
    cdef double largest = MAX_FLOAT32_ENERGY if is_float32(plan.simd) else MAX_FLOAT64_ENERGY
    cdef bint is_in_range = (1 / largest < energies.x < largest and 1 / largest < energies.dy < largest
                             and 1 / largest < energies.products < largest)
    cdef double leeway = error_bound(plan.simd) / BOUND_OVER_NOISE / transform_noise(plan)  # 1 unless it is widened
    return is_in_range and energies.x * energies.dy <= (
        max_imbalance * leeway * leeway * energies.products * 2 * point_count(fourier_of(plan)))


cdef double normalizing_factor(const Plan* plan, char* cells) noexcept nogil:
    # A power of 2 that brings the pair's peak near to 1, so that squares stay in range; or 0 if it has only zeros.
    cdef int unused
    cdef double peak = plan.simd.peak_below(cells, cell_count(plan), INFINITY, &unused)
    cdef int most = MAX_FLOAT32_EXPONENT if is_float32(plan.simd) else MAX_FLOAT64_EXPONENT
    cdef int exponent
    frexp(peak, &exponent)
    return ldexp(1, clamp(-exponent, -most, most)) if peak else 0


cdef void clear_unused_values(Worker* worker, const FilterPart* part) noexcept nogil:
    # Zeroes each value that the formula multiplies only by zeros of the other operand. Both must be finite.
    cdef const Plan* plan = worker.plan
    cdef uint64_t* marks = mark_set(plan, worker.local, 0)
    cdef int64_t cells = cell_count(plan)
    plan.simd.mark_at_least(marks, dy_cells(worker), cells, smallest_real(plan))
    mark_cells_read(plan, part, marks)
    plan.simd.keep_marked(x_cells(worker), marks, cells)
    plan.simd.mark_at_least(marks, x_cells(worker), cells, smallest_real(plan))
    mark_readers(plan, part, marks)
    plan.simd.keep_marked(dy_cells(worker), marks, cells)


cdef bint balances_at_some_tap(Worker* worker, const FilterPart* part, Energies energies,
                               const double* factors) noexcept nogil:
    # Tries taps along the filter's diagonal. `factors` scale x and dy, as they did for `energies`.
    cdef const Plan* plan = worker.plan
    cdef int64_t tries = clamp(part.taps // TAPS_PER_TRY, MIN_TRIES, MAX_TRIES)
    cdef int64_t tried, offset
    cdef int axis
    for tried in range(tries):
        offset = 0
        for axis in range(3):
            offset += part.kernel[axis] * tried // tries * plan.pack.layout.step[DEPTH + axis]
        energies.products = plan.simd.product_energy(
            x_cells(worker) + offset, dy_cells(worker),
            cell_count(plan) - round_up(offset // plan.simd.real_bytes, WORD_BITS), factors)
        if is_balanced(plan, &energies, MAX_CLEARED_IMBALANCE):
            return True
    return False


cdef bint stays_in_range(const Plan* plan, const double* factors) noexcept nogil:
    # Whether neither spectrum can overflow, nor their product. A spectrum can reach the number of cells times their
    # peak, and a peak is about 1 over its normalizing_factor.
    cdef double least = cell_count(plan) / (FLOAT32_RANGE if is_float32(fourier_of(plan).simd) else FLOAT64_RANGE)
    return min(factors[0], factors[1], factors[0] * factors[1] / cell_count(plan)) > least


cdef bint can_round(const Plan* plan, const Energies* energies, const double* factors) noexcept nogil:
    # Whether sums of whole numbers will come out near enough to be rounded. The noise of a correlation is at most a
    # share of the product of its operands' norms, and adds up over the blocks until the inverse transform.
    cdef double blocks = min(ceil_div(plan.blocks.count, plan.splits), plan.sums.blocks_per_flush)
    return sqrt(energies.x * energies.dy) * blocks / factors[0] / factors[1] < rounding_limit(plan)


# ---- Adding a block

cdef void fill_dy(Worker* worker, const Box* box) noexcept nogil:
    # The tiles of dy have no overlap: beyond their own pixels they hold zeros.
    cdef Pack plain = worker.plan.pack
    shape_plain_pack(&plain, worker.plan.job.geometry.axis)
    fill_tiles(worker.plan, &plain, &worker.plan.job.dy, box, dy_cells(worker), worker.packs)


cdef void fill_x(Worker* worker, const FilterPart* part, const Box* box, char* cells) noexcept nogil:
    cdef Box read = box[0]
    read.start[CHANNEL] = worker.first_row // worker.plan.taps
    fill_tiles(worker.plan, &part.pack, &worker.plan.job.x, &read, cells, worker.packs)


cdef inline bint holds_whole_numbers(const Plan* plan, const char* cells) noexcept nogil:
    return plan.job.dw_pattern == WHOLE_NUMBERS and not plan.simd.summarize(cells, cell_count(plan)).has_fraction


cdef inline double transform_dy(Worker* worker) noexcept nogil:
    # Leaves its spectrum at `spectrum_at`. Returns its energy, which by Parseval's theorem the spectrum gives too.
    cdef const Fourier* fourier = fourier_of(worker.plan)
    return transform(worker.plan, TO_SPECTRUM, dy_cells(worker), worker.local + fourier.spectrum_at, worker.shared,
                     worker.local) / point_count(fourier)


cdef void correlate_x(Worker* worker, char* cells, bint is_whole) noexcept nogil:
    # After transform_dy. Transforms x at `cells`, and adds the cross-spectrum to the task's sums.
    cdef const Fourier* fourier = fourier_of(worker.plan)
    if not worker.has_transformed:
        memset(worker.local + fourier.sums_at, 0, fourier.spectrum_bytes)
    worker.has_transformed = True
    history_of(worker).all_are_whole &= is_whole
    transform(worker.plan, CORRELATE, cells, worker.local + fourier.spectrum_at, worker.shared, worker.local)


cdef void add_plainly(Worker* worker, const FilterPart* part, const Box* box) noexcept nogil:
    # Step 3 for finite tiles, which may skip the zeros of dy. Under a short filter, a step 2 that turns out to be in
    # vain costs too much to be risked for every block. So the task gives up on it, unless these zeros saved nearly all.
    cdef const Plan* plan = worker.plan
    cdef uint64_t* marks = mark_set(plan, worker.local, 0)
    plan.simd.mark_at_least(marks, dy_cells(worker), cell_count(plan), smallest_real(plan))
    correlate_plainly(worker, part, box, marks)
    cdef double cycles = <double>count_marks(marks, word_count(plan)) / plan.simd.lanes * part.taps
    history_of(worker).needs_plain_sum = 1 < cycles / fourier_of(plan).transform_cycles < SLOW_PLAIN_SUM


cdef void add_after_clearing(Worker* worker, const FilterPart* part, const Box* box) noexcept nogil:
    # Steps 2 and 3.
    cdef const Plan* plan = worker.plan
    cdef double factors[2]  # for x and dy
    fill_x(worker, part, box, x_cells(worker))
    fill_dy(worker, box)
    if not (plan.simd.all_finite(x_cells(worker), cell_count(plan))
            and plan.simd.all_finite(dy_cells(worker), cell_count(plan))):
        correlate_plainly(worker, part, box, NULL)
        return
    clear_unused_values(worker, part)
    factors[:] = [normalizing_factor(plan, x_cells(worker)), normalizing_factor(plan, dy_cells(worker))]
    if not factors[1]:  # no product is left
        return
    cdef bint is_whole = holds_whole_numbers(plan, x_cells(worker)) and holds_whole_numbers(plan, dy_cells(worker))
    cdef Energies energies = Energies(plan.simd.energy(x_cells(worker), cell_count(plan), factors[0]),
                                      plan.simd.energy(dy_cells(worker), cell_count(plan), factors[1]), 0)
    if (stays_in_range(plan, factors) and (not is_whole or can_round(plan, &energies, factors))
            and balances_at_some_tap(worker, part, energies, factors)):
        transform_dy(worker)
        correlate_x(worker, x_cells(worker), is_whole)
    else:
        add_plainly(worker, part, box)


cdef int64_t take_sample(const Plan* plan, char* sample, const char* cells) noexcept nogil:
    # Copies the sampled runs of a pair of tiles, end to end. Returns how many cells they have.
    cdef int64_t runs = ceil_div(cell_count(plan), SAMPLE_RUN_CELLS * SAMPLED_EVERY)
    cdef int64_t run_bytes = SAMPLE_RUN_CELLS * plan.simd.real_bytes
    cdef int64_t run
    for run in range(runs):
        memcpy(sample + run * run_bytes, cells + run * SAMPLED_EVERY * run_bytes, run_bytes)
    return runs * SAMPLE_RUN_CELLS


cdef bint add_if_balanced(Worker* worker, const FilterPart* part, const Box* box) noexcept nogil:
    # Step 1. Returns False if it has added nothing. x takes the place of dy once that is transformed, which keeps both
    # in the cache, so the usual place of x is free for their samples.
    cdef const Plan* plan = worker.plan
    cdef char* cells = dy_cells(worker)
    cdef char* dy_sample = x_cells(worker)
    cdef double[2] ones = [1, 1]
    cdef Energies energies
    fill_dy(worker, box)
    cdef bint is_whole = holds_whole_numbers(plan, cells)
    cdef int64_t sampled = take_sample(plan, dy_sample, cells)
    cdef char* x_sample = dy_sample + sampled * plan.simd.real_bytes
    if not 0 < plan.simd.energy(dy_sample, sampled, 1) < INFINITY:  # spares a transform that would be in vain
        return False
    energies.dy = transform_dy(worker)
    fill_x(worker, part, box, cells)
    energies.x = plan.simd.energy(cells, cell_count(plan), 1)
    take_sample(plan, x_sample, cells)
    energies.products = plan.simd.product_energy(x_sample, dy_sample, sampled, ones)
    is_whole = is_whole and holds_whole_numbers(plan, cells)
    if not is_balanced(plan, &energies, MAX_SAMPLED_IMBALANCE * SAMPLED_EVERY):  # the sample has that much less energy
        return False
    if is_whole and not can_round(plan, &energies, ones):
        return False
    correlate_x(worker, cells, is_whole)
    return True


cdef void fourier_dw_block(Worker* worker, const Box* box) noexcept nogil:
    # Once a block has needed a later step, so will most of its task's others, and they start there.
    require(worker.plan.for_dw and box.count[GROUP] == 1 and box.count[CHANNEL] == 1)
    cdef FilterPart part = part_of(worker)
    cdef DwHistory* history = history_of(worker)
    if worker.is_first_block:
        history[0] = DwHistory(all_are_whole=True, needs_clearing=False, needs_plain_sum=False)
    if history.needs_plain_sum:
        fill_x(worker, &part, box, x_cells(worker))
        fill_dy(worker, box)
        correlate_plainly(worker, &part, box, NULL)
    elif history.needs_clearing or not add_if_balanced(worker, &part, box):
        history.needs_clearing = True
        add_after_clearing(worker, &part, box)


cdef void inverse_transform_fourier_dw(Worker* worker, const Box* _box) noexcept nogil:
    # The taps are the first cells of the real part.
    require(worker.has_transformed)
    cdef const Plan* plan = worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef FilterPart part = part_of(worker)
    cdef Strided tile = tile_array(plan, worker.local + plan.pack_at, 0)
    cdef Strided sums = array_in(&plan.block, worker.local + plan.sums.at)
    cdef Box taps
    taps.count[:] = [1, 1, 1, part.kernel[0], part.kernel[1], part.kernel[2]]
    transform(plan, FROM_SPECTRUM, tile.data, worker.local + fourier.spectrum_at, worker.shared, worker.local)
    if history_of(worker).all_are_whole:
        fourier.simd.round_to_whole(tile.data, round_up(part.reach + 1, WORD_BITS), 1)
    narrow_results(plan, worker.local)
    memset(sums.data, 0, plan.sums.size)  # the last part may be short
    lay_out(&sums, PLANAR, taps.count, 1)
    move(plan.simd, &tile, &sums, taps.count, PACK, WRITE)
