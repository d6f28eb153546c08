"""y, or with the filter flipped dx:  result[o] = the sum over taps of w[tap] * tile[o + tap], by overlap and save.

A transform's error follows the largest magnitude in its tiles, but an output may answer only to its window. So the
tiles are filtered level by level. The first serves the outputs that read a cell within RATIO of the peak. No other
output reads such a cell, so those cells are then taken for 0, and the rest have a lower peak. Outputs that are left at
the end read only zeros. Most tiles have one level.
"""

from libc.math cimport INFINITY, NAN, frexp, isnan, ldexp
from libc.stdint cimport uint64_t
from libc.string cimport memset

from convgrad._cpu.conv.folding cimport store_block
from convgrad._cpu.conv.fourier.marks cimport mark_run, spread_back
from convgrad._cpu.conv.fourier.state cimport Fourier, cell_count, fourier_of
from convgrad._cpu.conv.fourier.tiles cimport fill_tiles, half_of, transform
from convgrad._cpu.kernels.leaves cimport FILTER_ROWS, TO_SPECTRUM, WRITE
from convgrad._cpu.runtime.integers cimport clamp
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, DEPTH, GROUP, HEIGHT, OUT, PACK, WIDTH, Strided, array_at, array_in, move, pixels_of,
)

cdef enum:
    # The worst error found is 1.1e-6 of the peak times the weights' magnitudes, and 4e-15 in float64.
    RATIO = 64
    MODERATE_EXPONENT = 24

# One channel of a block on its way.
cdef struct Making:
    Worker* worker
    const Box* box
    bint has_block  # which holds a sum so far; otherwise it holds nothing, and is not cleared
    bint wants_more  # of the input channel at hand


cdef int exponent_of(const Plan* plan, double peak) noexcept nogil:
    # Values are divided by this power of 2, so that the transforms neither overflow nor underflow.
    cdef int most = 100 if plan.leaves.real_bytes == 4 else 990
    cdef int exponent
    frexp(peak, &exponent)
    return 0 if -MODERATE_EXPONENT <= exponent <= MODERATE_EXPONENT else clamp(exponent, -most, most)


cdef void transform_filter(const Plan* plan, int64_t piece, char* shared, char* own) noexcept nogil:
    # Pieces are [group][out][in]. The exponent of a filter that is not finite is NaN.
    cdef const Fourier* fourier = fourier_of(plan)
    cdef Strided tile = array_in(&plan.pack.layout, own + plan.at.pack)
    cdef Box filter
    cdef int axis, spoilt
    filter.start[:] = [piece // plan.ins % plan.outs, piece // plan.ins // plan.outs, piece % plan.ins, 0, 0, 0]
    filter.count[OUT] = filter.count[GROUP] = filter.count[CHANNEL] = 1
    for axis in range(DEPTH, AXES):
        filter.count[axis] = plan.job.geometry.axis[axis - DEPTH].kernel
        filter.start[axis] = filter.count[axis] - 1 if plan.pack.backward else 0
    cdef Strided w = array_at(&plan.w, filter.start)
    for axis in range(DEPTH, AXES):
        w.step[axis] *= -1 if plan.pack.backward else 1
    memset(tile.data, 0, 2 * fourier.half_bytes)
    move(plan.leaves, &w, &tile, filter.count, PACK, WRITE)
    cdef int64_t cells = min(filter.count[DEPTH] * tile.step[DEPTH] // tile.itemsize, cell_count(plan)) // 64 * 64
    cdef int exponent = exponent_of(plan, plan.leaves.peak_below(tile.data, cells, INFINITY, &spoilt))
    (<double*>(shared + fourier.exponents_at))[piece] = NAN if spoilt else exponent
    if exponent:
        plan.leaves.scale_below(tile.data, cells, INFINITY, ldexp(1, -exponent))
    transform(plan, TO_SPECTRUM, shared + fourier.spectra_at + piece * fourier.spectrum_bytes, shared, own)


cdef void for_rows(Making* making, const double* factors) noexcept nogil:
    # Adds the marked results to the block, times two factors. Without those, it marks every result as wanted.
    cdef const Plan* plan = making.worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef const int64_t* step = plan.pack.layout.step
    cdef char* own = making.worker.own
    cdef int64_t deep, down, first
    cdef char* sums
    cdef Box part
    cdef int half
    if factors and not making.has_block:
        memset(own + plan.at.block, 0, plan.block_bytes)
        making.has_block = True
    for half in range(2):
        part = half_of(plan, making.box, half)
        sums = own + plan.at.block + (
            part.start[fourier.pair_axis] - making.box.start[fourier.pair_axis]) * plan.block.step[fourier.pair_axis]
        for deep in range(part.count[DEPTH] if pixels_of(part.count) else 0):
            for down in range(part.count[HEIGHT]):
                first = (half * fourier.half_bytes + deep * step[DEPTH] + down * step[HEIGHT]) // step[WIDTH]
                if factors:
                    plan.leaves.add_marked(sums + deep * plan.block.step[DEPTH] + down * plan.block.step[HEIGHT],
                                           own + plan.at.pack, <uint64_t*>(own + fourier.marks_at), first,
                                           part.count[WIDTH], factors)
                else:
                    mark_run(<uint64_t*>(own + fourier.wanted_at), first, part.count[WIDTH])


cdef bint claim(Making* making, double least) noexcept nogil:
    # Marks the wanted results that read a magnitude of `least` or more, and returns whether there are any.
    cdef const Plan* plan = making.worker.plan
    cdef char* own = making.worker.own
    cdef uint64_t* marks = <uint64_t*>(own + fourier_of(plan).marks_at)
    cdef uint64_t* wanted = <uint64_t*>(own + fourier_of(plan).wanted_at)
    cdef int64_t words = cell_count(plan) // 64
    cdef uint64_t claimed = 0, left = 0
    cdef int64_t word
    cdef int axis
    plan.leaves.mark_from(marks, own + plan.at.pack, cell_count(plan), least)
    for axis in range(3):
        spread_back(marks, words, plan.job.geometry.axis[axis].kernel,
                    plan.pack.layout.step[DEPTH + axis] // plan.leaves.real_bytes)
    for word in range(words):
        marks[word] &= wanted[word]
        wanted[word] ^= marks[word]
        claimed, left = claimed | marks[word], left | wanted[word]
    making.wants_more = left != 0
    return claimed != 0


cdef bint add_channel(Making* making, int64_t channel) noexcept nogil:
    # Adds what one input channel gives. Returns True if that is the whole result, and is left in the tiles instead.
    cdef Worker* worker = making.worker
    cdef const Plan* plan = worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef char* tiles = worker.own + plan.at.pack
    cdef Box read = making.box[0]
    cdef int64_t filter = (read.start[GROUP] * plan.outs + read.start[CHANNEL]) * plan.ins + channel
    cdef double filter_exponent = (<double*>(worker.shared + fourier.exponents_at))[filter]
    cdef double smallest = ldexp(1, -149 if plan.leaves.real_bytes == 4 else -1074)
    cdef double limit = INFINITY
    cdef double least
    cdef int exponent, exceeded
    read.start[CHANNEL] = channel
    fill_tiles(plan, &plan.pack, plan.source, &read, worker.own, worker.filled)
    memset(worker.own + fourier.wanted_at, 0, cell_count(plan) // 8)
    for_rows(making, NULL)
    making.wants_more = True
    cdef double peak = plan.leaves.peak_below(tiles, cell_count(plan), limit, &exceeded)
    if (exceeded or isnan(filter_exponent)) and claim(making, 0 if isnan(filter_exponent) else limit):
        for_rows(making, [NAN, NAN])
    while making.wants_more and peak > 0 and keep_going(worker.team, worker.thread):
        least, exponent = max(peak / RATIO, smallest), exponent_of(plan, peak)
        if claim(making, least):
            if exceeded or exponent:
                plan.leaves.scale_below(tiles, cell_count(plan), limit, ldexp(1, -exponent))
            transform(plan, FILTER_ROWS, worker.shared + fourier.spectra_at + filter * fourier.spectrum_bytes,
                      worker.shared, worker.own)
            exponent += <int>filter_exponent
            if not (making.wants_more or making.has_block or exponent or plan.ins > 1 or plan.job.sink.border):
                return True
            for_rows(making, [ldexp(1, exponent // 2), ldexp(1, exponent - exponent // 2)])
            if not making.wants_more:
                break
            fill_tiles(plan, &plan.pack, plan.source, &read, worker.own, worker.filled)
        limit = least
        peak = plan.leaves.peak_below(tiles, cell_count(plan), limit, &exceeded)
    return False


cdef void make_channel(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Making making = Making(worker, box, False, False)
    cdef Strided results = array_in(&plan.block, worker.own + plan.at.block)
    cdef int64_t channel
    cdef Box part
    cdef int half
    for channel in range(plan.ins):
        if not keep_going(worker.team, worker.thread):
            return
        if add_channel(&making, channel):
            for half in range(2):
                part = half_of(plan, box, half)
                results = array_in(&plan.pack.layout, worker.own + plan.at.pack + half * fourier_of(plan).half_bytes)
                if pixels_of(part.count):
                    store_block(worker, &part, &results)
            return
    if not making.has_block:
        memset(results.data, 0, plan.block_bytes)
    store_block(worker, box, &results)


cdef void fourier_block(Worker* worker, const Box* box) noexcept nogil:
    cdef Box single = box[0]
    cdef int64_t index
    single.count[GROUP] = single.count[CHANNEL] = 1
    for index in range(box.count[GROUP] * box.count[CHANNEL]):
        single.start[GROUP] = box.start[GROUP] + index // box.count[CHANNEL]
        single.start[CHANNEL] = box.start[CHANNEL] + index % box.count[CHANNEL]
        make_channel(worker, &single)
