"""The implicit GEMM: a matrix product in which tables of offsets stand for the matrix of patches.

    C[c_rows[m]][n] = sum over k of A[a_rows[m] + terms[k].a] * B[terms[k].b][n]

A is a pack, whose padding is real memory, so one offset per tap serves every pixel. For a 2x2 kernel over one channel
of a 3x3 pack, with offsets counted in elements:

    pack   0 1 2      a_rows = 0 1 3 4      the corner of each output's window
           3 4 5      terms.a = 0 1 3 4     each tap, from that corner
           6 7 8      terms.b = 0 1 2 3     its row of the packed filter

For dw the same two lists change places: the taps are the rows, and the pixels are the terms. The tables hold bytes.
"""

from convgrad._cpu.kernels.simd cimport MAX_NR_VECTORS, SHORT_SUM_MR
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport output_step, tap_offset
from convgrad._cpu.tensor.prefetch cimport current_prefetch
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH

cdef enum:
    TILES_PER_CALL = 16  # at most, since the prefetches move on to their next stack only between calls


cdef void multiply(Worker* worker, const Microkernel* microkernel, const Gemm* whole, int64_t rows,
                   int64_t vectors) noexcept nogil:
    # One panel of `vectors` vectors, MR rows at a time. The microkernel's calls differ in height by at most 1, which
    # leaves no thin remainder. A `terms_per_run` of 0 stands for all terms.
    require(rows > 0 and 0 < vectors <= MAX_NR_VECTORS and microkernel.max_mr[vectors] > 0 and whole.count > 0)
    cdef Gemm gemm = whole[0]
    cdef int64_t tiles
    gemm.terms_per_run = whole.terms_per_run or gemm.count
    if microkernel.run_short and gemm.count <= min(gemm.terms_per_run, <int64_t>SHORT_SUM_TERMS):
        while rows >= SHORT_SUM_MR:
            tiles = min(rows // SHORT_SUM_MR, <int64_t>TILES_PER_CALL)
            gemm.next_block = current_prefetch(&worker.block_prefetch)
            microkernel.run_short(&gemm, tiles, <int>vectors)
            gemm.a_rows += tiles * SHORT_SUM_MR
            gemm.c_rows += tiles * SHORT_SUM_MR
            rows -= tiles * SHORT_SUM_MR
        if rows == 0:
            return
    cdef int64_t calls = ceil_div(rows, microkernel.max_mr[vectors])
    cdef int64_t shortest = rows // calls
    cdef int64_t taller_calls = rows - shortest * calls
    cdef int64_t index, height
    for index in range(calls):
        height = shortest + (index < taller_calls)
        gemm.next_block = current_prefetch(&worker.block_prefetch)
        gemm.next_panel = current_prefetch(&worker.panel_prefetch)
        microkernel.run(&gemm, <int>height, <int>vectors)
        gemm.a_rows += height
        gemm.c_rows += height


cdef void multiply_inner(Worker* worker, const Gemm* whole, int64_t rows, int64_t columns) noexcept nogil:
    # All of C, by the `inner` microkernel. That loads more of A than of B, so here it is MR rows of A that stay in L1,
    # while all rows of B go by.
    require(rows > 0 and columns > 0 and whole.count > 0)
    cdef const Microkernel* microkernel = worker.plan.simd.inner
    cdef Gemm gemm = whole[0]
    cdef int64_t height = balanced_size(rows, microkernel.max_mr[microkernel.usual_nr], 1)
    cdef int64_t width = balanced_size(columns, microkernel.usual_nr, 1)
    cdef int64_t row = 0
    cdef int64_t column
    while row < rows:
        gemm.a_rows, gemm.c_rows, column = whole.a_rows + row, whole.c_rows + row, 0
        while column < columns:
            gemm.b, gemm.c = whole.b + column * gemm.b_step, whole.c + column * worker.plan.simd.real_bytes
            gemm.next_block = current_prefetch(&worker.block_prefetch)
            microkernel.run(&gemm, <int>min(height, rows - row), <int>min(width, columns - column))
            column += width
        row += height


cdef int64_t list_pixels(int64_t* offsets, int64_t spacing, const Strided* array, const int64_t* count) noexcept nogil:
    # Writes each pixel's offset in the array to every spacing-th entry, and returns their number.
    cdef int64_t step = array.step[WIDTH]
    cdef int64_t width = count[WIDTH]
    cdef int64_t listed = 0
    cdef int64_t image, deep, down, across, row
    for image in range(count[BATCH]):
        for deep in range(count[DEPTH]):
            for down in range(count[HEIGHT]):
                row = image * array.step[BATCH] + deep * array.step[DEPTH] + down * array.step[HEIGHT]
                for across in range(width):
                    offsets[(listed + across) * spacing] = row + across * step
                listed += width
    return listed


cdef int64_t list_pixel_terms(Term* terms, const Strided* a, const Strided* b, const int64_t* count) noexcept nogil:
    # The terms of a sum over pixels, as for dw. Returns their number.
    cdef int64_t spacing = sizeof(Term) // sizeof(int64_t)
    list_pixels(&terms[0].a, spacing, a, count)
    return list_pixels(&terms[0].b, spacing, b, count)


cdef Strided output_array(const Pack* pack) noexcept nogil:
    # The pack, with steps from the corner of one output's window to the next's.
    cdef Strided array = pack.layout
    cdef int axis
    for axis in range(3):
        array.step[DEPTH + axis] = output_step(pack, axis)
    return array


cdef int64_t list_taps(Term* taps, const Pack* pack, const Box* box, const Phase* phase,
                       const Strided* filter) noexcept nogil:
    # Each tap of a phase, in C order, as its offsets in the pack (a) and in the filter (b). Returns their number.
    # The list starts as the innermost axis's, and is repeated for each tap of the next: last first, so as not to
    # overwrite it.
    cdef int64_t count = 1
    cdef int64_t index, tap, inner, a, b
    cdef int axis
    taps[0] = Term(0, 0)
    for axis in range(2, -1, -1):
        for index in range(phase.taps[axis] - 1, -1, -1):
            tap = phase.first_tap[axis] + index * pack.axis[axis].tap_spacing
            a, b = tap_offset(pack, axis, box.start[DEPTH + axis], tap), tap * filter.step[DEPTH + axis]
            for inner in range(count):
                taps[index * count + inner] = Term(taps[inner].a + a, taps[inner].b + b)
        count *= phase.taps[axis]
    return count


cdef void list_terms(Term* terms, int64_t first, int64_t count, const Term* taps, int64_t tap_count,
                     Term channel_step) noexcept nogil:
    # `count` terms, from the `first` on, of a sum over channels and within each over taps.
    require(tap_count > 0)
    cdef int64_t channel = first // tap_count
    cdef int64_t tap = first % tap_count
    cdef int64_t index, listed
    cdef Term start
    while count > 0:
        listed, start = min(tap_count - tap, count), Term(channel * channel_step.a, channel * channel_step.b)
        for index in range(listed):
            terms[index] = Term(start.a + taps[tap + index].a, start.b + taps[tap + index].b)
        terms, count, channel, tap = terms + listed, count - listed, channel + 1, 0


cdef void list_dw_rows(const Worker* worker, int64_t* a_rows, int64_t* c_rows) noexcept nogil:
    # The worker's rows of dw: their offsets in the pack of x, and in the sums.
    # Where the pack's channels are adjacent the list goes tap by tap, so that a microkernel's rows share a cache line.
    cdef const Plan* plan = worker.plan
    cdef int64_t channel_step = plan.pack.layout.step[CHANNEL]
    cdef bint goes_by_tap = channel_step == plan.sums.layout.itemsize
    cdef int64_t listed = 0
    cdef int64_t first, row, quotient, kernel, offset, place
    cdef int axis
    for first in range(min(plan.taps, worker.rows)):
        # The first row with this tap, as its tap along each axis and then its channel in the pack.
        quotient, offset = worker.first_row % plan.taps + first, 0
        for axis in range(2, -1, -1):
            kernel = plan.pack.axis[axis].conv.kernel
            offset += tap_offset(&plan.pack, axis, 0, quotient % kernel)
            quotient //= kernel
        row, offset = first, offset + quotient * channel_step
        while row < worker.rows:
            place = listed if goes_by_tap else row
            a_rows[place], c_rows[place] = offset, row * plan.sums.layout.step[WIDTH]
            listed, row, offset = listed + 1, row + plan.taps, offset + channel_step
