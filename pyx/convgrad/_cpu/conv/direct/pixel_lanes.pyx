"""The direct product with pixels in the lanes: the microkernel's rows are output channels, and its vectors run
along the pack's flattened planes. Each phase is summed at the pack's pitch, as [out][cell].

One or two output channels would leave the microkernel a load for every product. The innermost taps then become
rows too, all reading the same cells, and a second step shifts those rows and adds them up:

    partial[out][inner tap][cell] = sum over in, outer tap of w[out][in][tap] * pack[in][cell + outer tap]
    phase[out][cell] = sum over inner tap of partial[out][inner tap][cell + inner tap]
"""

from convgrad._cpu.conv.direct.state cimport Direct, direct_of
from convgrad._cpu.conv.gemm cimport multiply
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport STREAM, WRITE, Microkernel, Simd
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div
from convgrad._cpu.tensor.pack cimport find_phase, leaves_gaps, phase_array, phase_count
from convgrad._cpu.tensor.prefetch cimport current_prefetch
from convgrad._cpu.tensor.strided cimport (
    BATCH, CHANNEL, DEPTH, HEIGHT, OUT, UNPACK, WIDTH, array_in, move, set_real, vector_bytes,
)


cdef inline int64_t inner_taps(const Plan* plan, const Phase* phase) noexcept nogil:
    return (phase.taps[2] if direct_of(plan).row_axes > 0 else 1) * (phase.taps[1] if direct_of(plan).row_axes > 1
                                                                     else 1)


cdef int64_t list_pixel_rows(Worker* worker, const Strided* result, const Phase* phase, Term* taps,
                             int64_t tap_count) noexcept nogil:
    # Fills the row tables. Leaves in `taps` those that are still terms of the sum, and returns their number.
    cdef const Plan* plan = worker.plan
    cdef int64_t* a_rows = <int64_t*>(worker.local + plan.at.a_rows)
    cdef int64_t* c_rows = <int64_t*>(worker.local + plan.at.c_rows)
    cdef Term* shifts = <Term*>(worker.local + direct_of(plan).shifts_at)
    cdef int64_t inner = inner_taps(plan, phase)
    cdef int64_t nearest = min(taps[0].a, taps[inner - 1].a) - taps[0].a
    cdef int64_t out, tap
    for out in range(phase.box.count[CHANNEL]):
        for tap in range(inner):
            a_rows[out * inner + tap] = out * direct_of(plan).filter.step[OUT] + taps[tap].b - taps[0].b
            c_rows[out * inner + tap] = (out * inner + tap) * result.step[CHANNEL]
    for tap in range(inner):
        shifts[tap] = Term(0, c_rows[tap] + taps[tap].a - taps[0].a - nearest)
    for tap in range(tap_count // inner):
        taps[tap] = Term(taps[tap * inner].a + nearest, taps[tap * inner].b)
    return tap_count // inner


cdef void multiply_span(Worker* worker, const Gemm* gemm, int64_t rows, int64_t vectors) noexcept nogil:
    cdef const Simd* simd = worker.plan.simd
    cdef const Microkernel* microkernel = worker.plan.microkernel
    cdef int64_t widest = microkernel.vectors
    cdef int64_t width
    cdef Gemm part = gemm[0]
    if microkernel.rows[widest] < rows <= microkernel.rows[widest - 1]:
        widest -= 1
    while vectors > 0:
        width = widest if vectors > 4 * widest else balanced_size(vectors, widest, 1)
        multiply(worker, &part, rows, width)
        part.b += width * vector_bytes(simd)
        part.c += width * vector_bytes(simd)
        vectors -= width


cdef void add_shifted(Worker* worker, const Gemm* gemm, int64_t outs, int64_t inner, int64_t vectors) noexcept nogil:
    # A product of one row of ones adds up its terms.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef const Simd* simd = plan.simd
    cdef int64_t pitch = direct.phases.step[CHANNEL]
    cdef int64_t no_offset = 0
    cdef double one
    cdef Gemm adder = Gemm(<char*>&one, &no_offset, NULL, NULL, &no_offset, <Term*>(worker.local + direct.shifts_at),
                           inner, gemm.mode, current_prefetch(&worker.block_prefetch), current_prefetch(&worker.panel_prefetch), inner)
    cdef int64_t out, first
    set_real(simd, <char*>&one, 0, 1)
    for out in range(outs):
        first = 0
        while first < vectors:
            adder.b = worker.local + direct.partials_at + out * inner * pitch + first * vector_bytes(simd)
            adder.c = gemm.c + out * pitch + first * vector_bytes(simd)
            simd.broadcast.run(&adder, 1, <int>min(simd.broadcast.vectors, vectors - first))
            first += simd.broadcast.vectors


cdef void sum_span(Worker* worker, const Gemm* gemm, const Phase* phase, int64_t first, int64_t end) noexcept nogil:
    # Vectors `first` to `end` of the flattened planes.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t vector = vector_bytes(plan.simd)
    cdef int64_t outs = phase.box.count[CHANNEL]
    cdef int64_t inner = inner_taps(plan, phase)
    cdef const Term* shifts = <Term*>(worker.local + direct.shifts_at)
    cdef Gemm whole = gemm[0]
    whole.b += first * vector
    whole.c += first * vector
    if direct.row_axes == 0:
        multiply_span(worker, &whole, outs, end - first)
        return
    cdef int64_t reach = max(shifts[0].b, shifts[inner - 1].b - gemm.c_rows[inner - 1])
    cdef Gemm partial = whole
    partial.c, partial.mode = worker.local + direct.partials_at, WRITE
    multiply_span(worker, &partial, outs * inner, end - first + ceil_div(reach, vector))
    add_shifted(worker, &whole, outs, inner, end - first)


cdef void multiply_pixels(Worker* worker, const Gemm* gemm, const Strided* result, const Phase* phase) noexcept nogil:
    # Takes each vector that holds a cell of the phase once, skipping the halo between the planes.
    cdef const Strided* cells = &direct_of(worker.plan).phases
    cdef const int64_t* count = phase.box.count
    cdef int64_t vector = vector_bytes(worker.plan.simd)
    cdef int64_t plane_bytes = (count[HEIGHT] - 1) * cells.step[HEIGHT] + count[WIDTH] * cells.itemsize
    cdef int64_t first = 0
    cdef int64_t end = 0
    cdef int64_t image, deep, start
    cdef Gemm aimed = gemm[0]
    aimed.c = result.data
    for image in range(count[BATCH]):
        for deep in range(count[DEPTH]):
            start = image * cells.step[BATCH] + deep * cells.step[DEPTH]
            if start // vector > end:
                sum_span(worker, &aimed, phase, first, end)
                first = start // vector
            end = ceil_div(start + plane_bytes, vector)
    sum_span(worker, &aimed, phase, first, end)


cdef Strided weave_phases(Worker* worker, const Box* box) noexcept nogil:
    # Gathers the phases of pixel lanes into one dense block, unless the only phase is one already.
    cdef const Plan* plan = worker.plan
    cdef Strided block = array_in(&plan.block, worker.local + plan.at.block)
    cdef Strided sums = array_in(&direct_of(plan).phases, worker.local + plan.sums.at)
    cdef Strided target
    cdef Phase phase
    cdef int64_t index
    if phase_count(&plan.pack) == 1 and not leaves_gaps(&plan.pack) and (
            sums.step[HEIGHT] == block.step[HEIGHT] or plan.mode != STREAM):
        return sums
    for index in range(phase_count(&plan.pack)):
        if find_phase(&plan.pack, box, index, &phase):
            target = phase_array(&block, &phase)
            move(plan.simd, &target, &sums, phase.box.count, UNPACK, WRITE)
        sums.data += direct_of(plan).phase_bytes
    return block
