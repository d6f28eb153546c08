"""Drives the microkernel over a matrix product whose rows and terms are tables of offsets."""

from libc.string cimport memcmp, memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div
from convgrad._cpu.tensor.pack cimport fill_pack, output_step, tap_offset
from convgrad._cpu.tensor.prefetch cimport current_prefetch
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH, offset_of, real_kind, volume_of


cdef int64_t panel_size(const Plan* plan, int64_t outs, int64_t per_vector) noexcept nogil:
    return balanced_size(outs, plan.microkernel.vectors * per_vector, per_vector)


cdef void multiply_with(Worker* worker, const Microkernel* microkernel, const Gemm* whole, int64_t rows,
                        int64_t vectors) noexcept nogil:
    # The microkernel's calls differ in height by at most 1, which leaves no thin remainder.
    cdef Gemm gemm = whole[0]
    cdef int64_t calls = ceil_div(rows, microkernel.rows[vectors])
    cdef int64_t shortest = rows // calls
    cdef int64_t taller = rows - shortest * calls
    cdef int64_t index, height
    gemm.run = worker.plan.run or gemm.count
    for index in range(calls):
        height = shortest + (index < taller)
        gemm.ahead, gemm.soon = current_prefetch(&worker.block_prefetch), current_prefetch(&worker.panel_prefetch)
        microkernel.run(&gemm, <int>height, <int>vectors)
        gemm.a_rows += height
        gemm.c_rows += height


cdef bint needs_tables(Worker* worker, const int64_t* count) noexcept nogil:
    # Tables of pixels serve for as long as the blocks keep their size.
    cdef int64_t size[4]
    size[:] = [count[BATCH], count[DEPTH], count[HEIGHT], count[WIDTH]]
    if memcmp(size, worker.tabled, sizeof(size)) == 0:
        return False
    worker.tabled = size
    return True


cdef int64_t list_pixels(int64_t* offsets, int64_t spacing, const Strided* array, const int64_t* count) noexcept nogil:
    # Writes each pixel's offset to every spacing-th entry, and returns their number.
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


cdef Strided output_array(const Pack* pack) noexcept nogil:
    # The pack with steps from one output's cell to the next's.
    cdef Strided array = pack.layout
    cdef int axis
    for axis in range(3):
        array.step[DEPTH + axis] = output_step(pack, axis)
    return array


cdef int64_t list_taps(Term* taps, const Pack* pack, const Box* box, const Phase* phase,
                       const Strided* filter) noexcept nogil:
    # Each tap of a phase as its offsets in the pack (a) and in the filter (b). Returns their number.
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


cdef void list_terms(Term* terms, int64_t first, int64_t count, const Term* taps, int64_t tap_count, Term channel_step,
                     bint swapped) noexcept nogil:
    # A run of the terms of a sum over channels, and within each over taps.
    cdef int64_t channel = first // tap_count
    cdef int64_t tap = first % tap_count
    cdef int64_t index, a, b
    for index in range(count):
        a, b = channel * channel_step.a + taps[tap].a, channel * channel_step.b + taps[tap].b
        terms[index] = Term(b, a) if swapped else Term(a, b)
        tap += 1
        if tap == tap_count:
            channel, tap = channel + 1, 0


cdef void list_filter_rows(const Worker* worker, int64_t* a_rows, int64_t* c_rows) noexcept nogil:
    # The worker's rows of dw, in the pack and in the sums.
    # Where the pack's channels are adjacent the rows go tap by tap, so that a microkernel's rows share a line.
    cdef const Plan* plan = worker.plan
    cdef int64_t channel_step = plan.pack.layout.step[CHANNEL]
    cdef bint by_tap = channel_step == plan.sums.layout.itemsize
    cdef int64_t listed = 0
    cdef int64_t first, row, rest, kernel, offset, place
    cdef int axis
    for first in range(min(plan.taps, worker.rows)):
        rest, offset = worker.first_row % plan.taps + first, 0
        for axis in range(2, -1, -1):
            kernel = plan.pack.axis[axis].conv.kernel
            offset += tap_offset(&plan.pack, axis, 0, rest % kernel)
            rest //= kernel
        row, offset = first, offset + rest * channel_step
        while row < worker.rows:
            place = listed if by_tap else row
            a_rows[place], c_rows[place] = offset, row * plan.sums.layout.step[WIDTH]
            listed, row, offset = listed + 1, row + plan.taps, offset + channel_step


cdef bint is_pointwise(const Plan* plan) noexcept nogil:
    # One tap, which never reads padding.
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.kernel > 1 or conv.before or (conv.output - 1) * conv.stride >= conv.input:
            return False
    return True


cdef bint can_read_in_place(const Plan* plan, const Source* source) noexcept nogil:
    return source.array.kind == real_kind(plan.simd) and not (source.norm or source.border)


cdef void view_source_as_pack(Pack* pack, const Source* source) noexcept nogil:
    # Makes a pack of one tap a view of its source.
    cdef int axis
    pack.layout, pack.size = source.array, 0
    for axis in range(3):
        pack.layout.step[DEPTH + axis] *= pack.axis[axis].spacing


cdef const char* pack_in_place(const Pack* pack, const Source* source, const Box* box) noexcept nogil:
    cdef Box corner = box[0]
    cdef int64_t stride
    cdef int axis
    for axis in range(DEPTH, AXES):
        stride = pack.axis[axis - DEPTH].conv.stride
        corner.start[axis] = ceil_div(box.start[axis], stride) if pack.backward else box.start[axis] * stride
    return source.array.data + offset_of(&source.array, corner.start)


cdef Box partner_of(const Box* box, int axis, int64_t total) noexcept nogil:
    # The bfloat16 microkernel pairs index i of the axis that it sums over with i + ceil(total / 2).
    cdef Box partner = box[0]
    partner.start[axis] += ceil_div(total, 2)
    partner.count[axis] = min(box.count[axis], total - partner.start[axis])
    return partner


cdef void pack_pairs(const Plan* plan, const Pack* pack, const Source* source, const Box* box, const Box* partner,
                     char* buffer, char* spare, PackState* filled) noexcept nogil:
    # `filled` has an entry for each buffer. What has no partner is paired with 0.
    fill_pack(plan.simd, pack, source, box, buffer, &filled[0])
    if memcmp(box.count, partner.count, sizeof(box.count)):
        memset(spare, 0, pack.size)
        filled[1].known = False
    if volume_of(partner.count) > 0:
        fill_pack(plan.simd, pack, source, partner, spare, &filled[1])
    plan.microkernel.pair(buffer, spare, pack.size // sizeof(float))
