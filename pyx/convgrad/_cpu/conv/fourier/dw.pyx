"""dw[tap] = the sum over o of dy[o] * x[o + tap], as the sum over blocks of X * conj(DY) in the spectrum.

The real part of its inverse has what both tiles of the blocks give. The imaginary part pairs them crosswise.

The transforms multiply every cell of x by every pixel of dy, and their error follows all those products. So a block is
transformed only if it is balanced: the products that a tap really takes are about as large as the others. If they are
not, the values that meet only zeros are cleared, as a fill value under a masked loss does. A block that is still out of
balance, or is not finite, is summed plainly.
"""

from libc.math cimport INFINITY, frexp, ldexp, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from convgrad._cpu.conv.fourier.marks cimport count_marks
from convgrad._cpu.conv.fourier.plain_sums cimport correlate_plainly
from convgrad._cpu.conv.fourier.spectra cimport smallest_real
from convgrad._cpu.conv.fourier.state cimport (
    BOUND_OVER_NOISE, Fourier, Notes, cell_count, error_bound, fourier_of, largest_rounded, marks_in, point_count,
    transform_noise, word_count,
)
from convgrad._cpu.conv.fourier.tiles cimport (
    FilterPart, fill_tiles, filter_part, half_array, mark_cells_read, mark_readers, narrow_results, transform,
)
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport CORRELATE, FROM_SPECTRUM, TO_SPECTRUM, WRITE
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, round_up
from convgrad._cpu.tensor.pack cimport Pack, shape_plain_pack
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, PACK, PLANAR, Strided, array_in, lay_out, move

# The most that the mean square of all products may be, over that of one tap's. The error grows with the root.
cdef double FIRST_IMBALANCE = 2  # at which a block is transformed as it is, judged by a sample of those products
cdef double LAST_IMBALANCE = 64  # and at which it is once it has been cleared
cdef double CARE_WORTHWHILE = 4  # transforms that a plain sum must outlast, for the next block to be looked at

cdef enum:
    MAX_TRIES = 8  # taps: with few cells other than 0, one tap's products may all be small by chance
    TAPS_PER_TRY = 128  # so that the tries take little beside a plain sum
    SAMPLE_RUN = 64  # cells
    SAMPLED_EVERY = 23  # runs: a prime, so that the samples do not line up in a column

# Sums of squares over a pair of tiles.
cdef struct Energies:
    double x, dy
    double products  # those that one tap takes


cdef inline char* x_cells(const Worker* worker) noexcept nogil:
    return worker.local + fourier_of(worker.plan).x_cells_at


cdef inline char* dy_cells(const Worker* worker) noexcept nogil:
    return worker.local + fourier_of(worker.plan).cells_at


cdef inline Notes* notes_of(const Worker* worker) noexcept nogil:
    return <Notes*>(worker.local + fourier_of(worker.plan).notes_at)


cdef inline FilterPart part_of(const Worker* worker) noexcept nogil:
    return filter_part(worker.plan, worker.first_row % worker.plan.taps // worker.plan.chunk_rows)


cdef bint is_balanced(const Plan* plan, const Energies* energies, double imbalance) noexcept nogil:
    # Sums that may have overflowed or underflowed prove nothing. Transforms wider than the data allow for far more.
    cdef double largest = 1e30 if plan.simd.real_bytes == 4 else 1e140
    cdef double leeway = error_bound(plan.simd) / BOUND_OVER_NOISE / transform_noise(plan)
    return (1 / largest < energies.x < largest and 1 / largest < energies.dy < largest
            and 1 / largest < energies.products < largest
            and energies.x * energies.dy <= (imbalance * leeway * leeway * energies.products
                                             * 2 * point_count(fourier_of(plan))))


cdef double factor_to_one(const Plan* plan, char* cells) noexcept nogil:
    # A power of 2 that brings the peak near to 1, or 0 if there are only zeros.
    cdef int unused
    cdef double peak = plan.simd.peak_below(cells, cell_count(plan), INFINITY, &unused)
    cdef int most = 126 if plan.simd.real_bytes == 4 else 1022
    cdef int exponent
    frexp(peak, &exponent)
    return ldexp(1, clamp(-exponent, -most, most)) if peak else 0


cdef void clear_unmet(Worker* worker, const FilterPart* part) noexcept nogil:
    # Makes each value 0 that meets only zeros of the other operand.
    cdef const Plan* plan = worker.plan
    cdef uint64_t* marks = marks_in(plan, worker.local, 0)
    cdef int64_t cells = cell_count(plan)
    plan.simd.mark_from(marks, dy_cells(worker), cells, smallest_real(plan))
    mark_cells_read(plan, part, marks)
    plan.simd.keep_marked(x_cells(worker), marks, cells)
    plan.simd.mark_from(marks, x_cells(worker), cells, smallest_real(plan))
    mark_readers(plan, part, marks)
    plan.simd.keep_marked(dy_cells(worker), marks, cells)


cdef bint balances_at_some_tap(Worker* worker, const FilterPart* part, Energies energies,
                               const double* factors) noexcept nogil:
    # Tries taps along the filter's diagonal.
    cdef const Plan* plan = worker.plan
    cdef int64_t tries = clamp(part.taps // TAPS_PER_TRY, 2, MAX_TRIES)
    cdef int64_t tried, offset
    cdef int axis
    for tried in range(tries):
        offset = 0
        for axis in range(3):
            offset += part.kernel[axis] * tried // tries * plan.pack.layout.step[DEPTH + axis]
        energies.products = plan.simd.product_energy(
            x_cells(worker) + offset, dy_cells(worker),
            cell_count(plan) - round_up(offset // plan.simd.real_bytes, 64), factors)
        if is_balanced(plan, &energies, LAST_IMBALANCE):
            return True
    return False


cdef bint stays_in_range(const Plan* plan, const double* factors) noexcept nogil:
    # A spectrum can reach its peak times the number of cells.
    cdef double least = cell_count(plan) / (1e38 if fourier_of(plan).simd.real_bytes == 4 else 1e308)
    return min(factors[0], factors[1], factors[0] * factors[1] / cell_count(plan)) > least


cdef bint can_round(const Plan* plan, const Energies* energies, const double* factors) noexcept nogil:
    # The noise of a correlation is at most a share of the product of its operands' norms, and adds up over the blocks.
    cdef double blocks = min(ceil_div(plan.blocks.count, plan.splits), plan.sums.blocks_per_flush)
    return sqrt(energies.x * energies.dy) * blocks / factors[0] / factors[1] < largest_rounded(plan)


cdef void fill_dy(Worker* worker, const Box* box) noexcept nogil:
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
    # Returns the sum of its squares, which by Parseval's theorem the spectrum has too.
    cdef const Fourier* fourier = fourier_of(worker.plan)
    return transform(worker.plan, TO_SPECTRUM, dy_cells(worker), worker.local + fourier.spectrum_at, worker.shared,
                     worker.local) / point_count(fourier)


cdef void correlate_x(Worker* worker, char* cells, bint is_whole) noexcept nogil:
    cdef const Fourier* fourier = fourier_of(worker.plan)
    if not worker.has_transformed:
        memset(worker.local + fourier.sums_at, 0, fourier.spectrum_bytes)
    worker.has_transformed = True
    notes_of(worker).all_are_whole &= is_whole
    transform(worker.plan, CORRELATE, cells, worker.local + fourier.spectrum_at, worker.shared, worker.local)


cdef void add_plainly(Worker* worker, const FilterPart* part, const Box* box) noexcept nogil:
    # For finite tiles. Under a short filter, care that turns out to be in vain would cost too much for every block.
    cdef const Plan* plan = worker.plan
    cdef uint64_t* marks = marks_in(plan, worker.local, 0)
    plan.simd.mark_from(marks, dy_cells(worker), cell_count(plan), smallest_real(plan))
    correlate_plainly(worker, part, box, marks)
    cdef double cycles = <double>count_marks(marks, word_count(plan)) / plan.simd.lanes * part.taps
    notes_of(worker).needs_plain_sum = 1 < cycles / fourier_of(plan).transform_cycles < CARE_WORTHWHILE


cdef void add_with_care(Worker* worker, const FilterPart* part, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef double factors[2]
    fill_x(worker, part, box, x_cells(worker))
    fill_dy(worker, box)
    if not (plan.simd.all_finite(x_cells(worker), cell_count(plan))
            and plan.simd.all_finite(dy_cells(worker), cell_count(plan))):
        correlate_plainly(worker, part, box, NULL)
        return
    clear_unmet(worker, part)
    factors[:] = [factor_to_one(plan, x_cells(worker)), factor_to_one(plan, dy_cells(worker))]
    if not factors[1]:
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
    # Returns its length.
    cdef int64_t runs = ceil_div(cell_count(plan), SAMPLE_RUN * SAMPLED_EVERY)
    cdef int64_t size = SAMPLE_RUN * plan.simd.real_bytes
    cdef int64_t run
    for run in range(runs):
        memcpy(sample + run * size, cells + run * SAMPLED_EVERY * size, size)
    return runs * SAMPLE_RUN


cdef bint add_if_balanced(Worker* worker, const FilterPart* part, const Box* box) noexcept nogil:
    # The usual way. x takes the place of dy, which keeps both in the cache, and only their samples lie elsewhere.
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
    if not is_balanced(plan, &energies, FIRST_IMBALANCE * SAMPLED_EVERY) or (
            is_whole and not can_round(plan, &energies, ones)):
        return False
    correlate_x(worker, cells, is_whole)
    return True


cdef void correlate_block(Worker* worker, const Box* box) noexcept nogil:
    # Once a block has needed care, so will most of its task's others.
    cdef FilterPart part = part_of(worker)
    cdef Notes* notes = notes_of(worker)
    if worker.is_first_block:
        notes[0] = Notes(all_are_whole=True, needs_care=False, needs_plain_sum=False)
    if notes.needs_plain_sum:
        fill_x(worker, &part, box, x_cells(worker))
        fill_dy(worker, box)
        correlate_plainly(worker, &part, box, NULL)
    elif notes.needs_care or not add_if_balanced(worker, &part, box):
        notes.needs_care = True
        add_with_care(worker, &part, box)


cdef void collect_dw(Worker* worker, const Box* _box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef FilterPart part = part_of(worker)
    cdef Strided tile = half_array(plan, worker.local + plan.pack_at, 0)
    cdef Strided sums = array_in(&plan.block, worker.local + plan.sums.at)
    cdef Box taps
    taps.count[:] = [1, 1, 1, part.kernel[0], part.kernel[1], part.kernel[2]]
    transform(plan, FROM_SPECTRUM, tile.data, worker.local + fourier.spectrum_at, worker.shared, worker.local)
    if notes_of(worker).all_are_whole:
        fourier.simd.round_to_whole(tile.data, round_up(part.reach + 1, 64), 1)
    narrow_results(plan, worker.local)
    memset(sums.data, 0, plan.sums.size)  # the last part may be short
    lay_out(&sums, PLANAR, taps.count, 1)
    move(plan.simd, &tile, &sums, taps.count, PACK, WRITE)
