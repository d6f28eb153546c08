"""The variant for few output channels, and for planar 1x1 layers: a vector holds adjacent pixels of the pack.

    C[out][cell] += A[out][in][tap] * B[in][cell + tap]        MR output channels by NR cells

The filter is now the operand that is broadcast. The vectors run along the pack's flattened planes, through the halo at
the end of each row, so each phase is summed at the pack's pitch. The cells marked `.` are thrown away:

    pack, 3 taps wide   a b c d e | f g h i j |
    sums                0 1 2 . . | 3 4 5 . . |

One or two output channels would leave the microkernel a load for every product. The innermost taps then become rows
too, all reading the same cells, and a second step shifts those rows and adds them up:

    partial[out][inner tap][cell] = sum over in, outer tap of w[out][in][tap] * pack[in][cell + outer tap]
    sums[out][cell] = sum over inner tap of partial[out][inner tap][cell + inner tap]
"""

from libc.math cimport ceil
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.direct.packs cimport OVERREAD_BYTES
from convgrad._cpu.conv.direct.state cimport (
    VARIANT_STATE_WORDS, Cost, Direct, PackedPhase, direct_of, lay_out_taps, slice_length,
)
from convgrad._cpu.conv.direct.terms cimport (
    add_terms, block_sums, choose_pack_ins, first_panel_of, longest_run, pack_ins_for,
)
from convgrad._cpu.conv.factors cimport GemmSize
from convgrad._cpu.conv.gemm cimport gemm_of, list_taps, multiply
from convgrad._cpu.conv.in_place cimport is_pointwise, reads_in_place
from convgrad._cpu.conv.integer_gemm cimport multiply_as_integers, plan_integer_gemm
from convgrad._cpu.conv.move_costs cimport Packing, in_place_cycles, other_image_cycles, pack_cycles, run_cycles
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, Plan, Worker, uses_integers
from convgrad._cpu.conv.roofline cimport (
    phase_length, phases_of, pixel_tap_pairs, result_pixels, summed_pixels, taps_per_phase, terms_per_result,
    weight_count,
)
from convgrad._cpu.conv.skipping cimport plan_skipping, try_skipping
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Gemm, Microkernel, Simd, Term
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport (
    CACHE_LINE, add_buffer, balanced_size, ceil_div, lane_utilization, padded_pitch,
)
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.blocking cimport Blocking
from convgrad._cpu.tensor.pack cimport Phase, find_phase, leaves_gaps, phase_array, phase_count
from convgrad._cpu.tensor.prefetch cimport current_prefetch
from convgrad._cpu.tensor.strided cimport (
    BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, OUT, PLANAR, UNPACK, WIDTH, Box, Strided, array_in, is_planar, move,
    pixels_of, real_array, set_real, vector_bytes,
)

cdef enum:
    MAX_PHASES = 1024  # of dx, as each has a few cache lines of sums
    CROWDED_PLANE_STEP = 8192  # bytes; planes a multiple of this apart share a few of L2's sets, which packing avoids
    LONG_ROW_BYTES = 8 * CACHE_LINE  # of the filter, from which its rows are padded apart
    LAST_CALLS = 4  # of the microkernel along a span, among which the remaining vectors are shared evenly

# When taps become rows. These were found by measurement.
cdef enum:
    FEW_OUTS = 2
    MAX_ROW_AXES = 2
    MAX_TAPS_PER_ROW_AXIS = 16
    MAX_BACKWARD_STRIDE = 4  # going forward, the taps of a stride read cells that are not adjacent
    MIN_TERMS_LEFT = 24  # in each sum, for it to be worth a second step

cdef struct PixelLanes:
    int row_axes  # the innermost spatial axes whose taps are rows; `rows_per_out` is the number of those taps
    Strided sums  # the layout of one phase's: that of the pack, with output channels
    int64_t phase_bytes  # from one phase's sums to the next's
    int64_t partials_at  # [out][inner tap][cell]
    int64_t shifts_at  # a Term for each inner tap: where its row of the partials starts, once it is shifted

if sizeof(PixelLanes) > VARIANT_STATE_WORDS * sizeof(int64_t):
    raise ImportError("PixelLanes is larger than a variant's state")


cdef inline PixelLanes* state_of(const Plan* plan) noexcept nogil:
    return <PixelLanes*>direct_of(plan).variant_state


# ---- Planning

cdef bint accepts(const Plan* plan) noexcept nogil:
    return not plan.for_dw and not (plan.pack.backward and phases_of(&plan.job.geometry) > MAX_PHASES)


cdef double useful_lanes(const Plan* plan) noexcept nogil:
    # The share of the lanes that hold a pixel of the result, and not the halo or the end of a plane.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double width = phase_length(&axes[2], plan.pack.backward)
    cdef double halo = <double>(axes[2].kernel - 1) * axes[2].dilation / axes[2].stride
    if plan.taps == 1:
        return lane_utilization(summed_pixels(plan, plan.pack.backward), plan.simd.lanes)
    if halo >= width * (2 * axes[2].kernel - 1):  # the pack then has a segment for each tap
        halo = 0
    cdef double plane_cells = phase_length(&axes[1], plan.pack.backward) * (width + halo) - halo
    return width / (width + halo) * lane_utilization(ceil(plane_cells), plan.simd.lanes)


cdef double move_cycles(const Plan* plan) noexcept nogil:
    cdef const Tuning* tuning = plan.tuning
    cdef const Axis* across = &plan.job.geometry.axis[2]
    cdef bint backward = plan.pack.backward
    cdef double summed = summed_pixels(plan, backward)
    cdef double cycles = other_image_cycles(plan, PLANAR, 1)
    cycles += weight_count(plan) * (tuning.weight_transpose_cycles if backward else tuning.weight_copy_cycles)
    if (is_pointwise(plan) and is_planar(&plan.source.array) and across.stride == 1
            and across.input % plan.simd.lanes == 0):
        cycles += in_place_cycles(plan)
    else:
        cycles += pack_cycles(plan, Packing(
            backward=backward, order=PLANAR, unit_steps=True, groups=1,
            outs=min(plan.outs, tuning.pixel_chunk_channels),
            channels=pack_ins_for(plan, plan.ins, tuning.pixel_pack_channels, taps_per_phase(plan), 1),
            l2_share=tuning.direct_block_l2))
    if backward and (phases_of(&plan.job.geometry) > 1 or summed < result_pixels(plan)):  # the phases are interleaved
        cycles += summed * plan.outs * run_cycles(plan, phase_length(across, True), across.stride == 1)
    return cycles


cdef Cost estimate(const Plan* plan) noexcept nogil:
    cdef const Microkernel* microkernel = plan.simd.broadcast
    cdef double vectors_per_pixel = 1 / (plan.simd.lanes * useful_lanes(plan))
    cdef double loads = pixel_tap_pairs(plan, plan.pack.backward) * plan.ins * vectors_per_pixel
    cdef double starts = (summed_pixels(plan, plan.pack.backward) * vectors_per_pixel
                          * ceil(terms_per_result(plan) / MAX_RUN_TERMS))
    cdef double tiles = ceil_div(plan.outs, microkernel.max_mr[microkernel.usual_nr])  # each of which loads the pack
    cdef double straddling = plan.tuning.straddling_cycles * FMAS_PER_CYCLE if plan.taps > 1 else 0
    return Cost(loads * (plan.outs + tiles * straddling),
                starts * tiles * plan.tuning.pixel_start_cycles + move_cycles(plan))


cdef void configure(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.order = direct.pack_order = PLANAR
    direct.outs_per_vector = 1


cdef void choose_row_axes(Plan* plan) noexcept nogil:
    # Makes rows of the innermost taps, axis by axis, as long as that leaves the microkernel's sums long.
    cdef Direct* direct = direct_of(plan)
    cdef PixelLanes* state = state_of(plan)
    cdef int64_t terms = slice_length(plan) * taps_per_phase(plan)
    cdef const Axis* conv
    cdef int64_t taps
    while plan.outs <= FEW_OUTS and not uses_integers(plan) and state.row_axes < MAX_ROW_AXES:
        conv = &plan.job.geometry.axis[2 - state.row_axes]
        taps = ceil_div(conv.kernel, conv.stride)
        if conv.dilation > 1 or conv.stride > (MAX_BACKWARD_STRIDE if plan.pack.backward else 1):
            return
        if not 1 < taps <= MAX_TAPS_PER_ROW_AXIS or terms < MIN_TERMS_LEFT * direct.rows_per_out * taps:
            return
        direct.rows_per_out *= taps
        state.row_axes += 1
        plan.remark = "taps as rows"


cdef void plan_terms(Plan* plan, int64_t* alignment) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef const Tuning* tuning = plan.tuning
    # Every output channel reads a panel of the pack again, so that is kept small enough for L1, unless it nearly is.
    cdef bint is_large = slice_length(plan) > 2 * tuning.pixel_pack_channels or plan.job.geometry.axis[2].stride > 1
    direct.sums_tap_by_tap = uses_integers(plan) and plan.taps > 1  # so that a phase's weights lie side by side
    choose_row_axes(plan)
    choose_pack_ins(plan, tuning.pixel_pack_channels if is_large else tuning.direct_pack_channels)
    direct.max_chunk_outs = tuning.pixel_chunk_channels
    if plan.taps == 1:
        alignment[2] *= plan.simd.lanes * direct.gemm.microkernel.usual_nr


cdef void lay_out_filter(Plan* plan) noexcept nogil:
    # [out][in][tap]: one row for each of the microkernel's. A chunk is one panel.
    cdef Direct* direct = direct_of(plan)
    plan.panel = plan.chunk_outs
    direct.filter = real_array(plan.simd, NULL)
    cdef int64_t row_bytes = lay_out_taps(plan, &direct.filter, plan.simd.real_bytes)
    direct.filter.step[OUT] = padded_pitch(row_bytes) if row_bytes > LONG_ROW_BYTES else row_bytes
    direct.panel_bytes = direct.filter.step[OUT] * plan.panel


cdef bint is_one_row(const Plan* plan, const Strided* array) noexcept nogil:
    # Whether a block's pixels lie side by side in the array.
    return (array.step[WIDTH] == array.itemsize and pixels_of(plan.blocks.extent) == plan.blocks.extent[WIDTH]
            and plan.job.geometry.axis[2].stride == 1)


cdef inline bint has_whole_vectors(const Plan* plan) noexcept nogil:
    return plan.blocks.size[WIDTH] % plan.simd.lanes == 0


cdef bint can_read(const Plan* plan, const Strided* source) noexcept nogil:
    return is_one_row(plan, source) and has_whole_vectors(plan) and source.step[CHANNEL] % CROWDED_PLANE_STEP != 0


cdef bint can_write(const Plan* plan, const Strided* output) noexcept nogil:
    # A last vector that is not full is moved back, and writes some pixels again. The block needs room for that.
    cdef const Blocking* blocks = &plan.blocks
    cdef bint has_long_blocks = blocks.extent[WIDTH] > (
        plan.simd.lanes if blocks.parts[WIDTH] == 1 else 2 * blocks.alignment[WIDTH])
    return (is_pointwise(plan) and is_one_row(plan, output)
            and (has_whole_vectors(plan) or (has_long_blocks and plan.mode != ADD)))


cdef int64_t lay_out_sums(Plan* plan, const int64_t* extent) noexcept nogil:
    # [phase][out][cell]
    cdef const Direct* direct = direct_of(plan)
    cdef PixelLanes* state = state_of(plan)
    cdef Strided* sums = &state.sums
    cdef int64_t rows = plan.chunk_outs * direct.rows_per_out
    cdef int axis
    sums[0] = plan.block if reads_in_place(&plan.pack) else plan.pack.layout
    cdef int64_t channel_bytes = sums.step[BATCH] * extent[BATCH]
    for axis in range(3 - state.row_axes):  # the last halo is needed only where taps are rows
        channel_bytes -= plan.pack.axis[axis].halo * sums.step[DEPTH + axis]
    sums.step[CHANNEL] = padded_pitch(channel_bytes + OVERREAD_BYTES)
    sums.step[GROUP] = state.phase_bytes = sums.step[CHANNEL] * plan.chunk_outs
    plan.sums.size = state.phase_bytes * phase_count(&plan.pack)
    plan.sums.at = add_buffer(&plan.local_bytes, plan.sums.size)
    state.partials_at = add_buffer(&plan.local_bytes, rows * sums.step[CHANNEL] if state.row_axes else 0)
    state.shifts_at = add_buffer(&plan.local_bytes, direct.rows_per_out * sizeof(Term))
    cdef GemmSize size = GemmSize(rows, sums.step[CHANNEL] // sums.itemsize, longest_run(plan))
    if uses_integers(plan):
        plan_integer_gemm(plan, size, 0, True)
    elif state.row_axes == 0:
        plan_skipping(plan, direct.gemm.microkernel, size, 0)
    return rows


# ---- Running

cdef void pack_rows(const Plan* plan, const Box* box, const Strided* packed, char* local) noexcept nogil:
    cdef const Direct* direct = direct_of(plan)
    direct.config.pack_weights(plan, box, packed, box.count[OUT], local + direct.spare_weights_at)


cdef inline int64_t inner_taps(const Plan* plan, const Phase* phase) noexcept nogil:
    # The phase's taps that are rows.
    cdef int64_t taps = 1
    cdef int axis
    for axis in range(3 - state_of(plan).row_axes, 3):
        taps *= phase.taps[axis]
    return taps


cdef int64_t list_rows(Worker* worker, const Strided* sums, const Phase* phase, int64_t tap_count) noexcept nogil:
    # Fills the tables of rows and of shifts from that of taps. It leaves there the outer taps, which are still terms of
    # the sum, with the filter as A and the pack as B, and returns their number.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t* a_rows = <int64_t*>(worker.local + direct.gemm.a_rows_at)
    cdef int64_t* c_rows = <int64_t*>(worker.local + direct.gemm.c_rows_at)
    cdef Term* taps = <Term*>(worker.local + direct.gemm.taps_at)
    cdef Term* shifts = <Term*>(worker.local + state_of(plan).shifts_at)
    cdef int64_t inner = inner_taps(plan, phase)
    # All inner taps read the cells of the one that reads lowest in the pack. Going backward that is the last.
    cdef int64_t to_lowest = min(taps[0].a, taps[inner - 1].a) - taps[0].a
    cdef int64_t out, tap
    for out in range(phase.box.count[CHANNEL]):
        for tap in range(inner):
            a_rows[out * inner + tap] = out * direct.filter.step[OUT] + taps[tap].b - taps[0].b
            c_rows[out * inner + tap] = (out * inner + tap) * sums.step[CHANNEL]
    for tap in range(inner):
        shifts[tap] = Term(0, c_rows[tap] + taps[tap].a - taps[0].a - to_lowest)
    for tap in range(tap_count // inner):
        taps[tap] = Term(taps[tap * inner].b, taps[tap * inner].a + to_lowest)
    return tap_count // inner


cdef void multiply_span(Worker* worker, const Gemm* first, int64_t rows, int64_t vectors) noexcept nogil:
    # All rows by a span of adjacent vectors, NR cells at a time.
    cdef const Microkernel* microkernel = direct_of(worker.plan).gemm.microkernel
    cdef int64_t vector = vector_bytes(worker.plan.simd)
    cdef int64_t widest = microkernel.usual_nr
    cdef int64_t width
    cdef Gemm gemm = first[0]
    if uses_integers(worker.plan):
        multiply_as_integers(worker, &gemm, rows, vectors * worker.plan.simd.lanes)
        return
    if try_skipping(worker, &gemm, rows, vectors):
        return
    if microkernel.max_mr[widest] < rows <= microkernel.max_mr[widest - 1]:  # a narrower tile takes all rows at once
        widest -= 1
    while vectors > 0:
        width = widest if vectors > LAST_CALLS * widest else balanced_size(vectors, widest, 1)
        multiply(worker, microkernel, &gemm, rows, width)
        gemm.b += width * vector
        gemm.c += width * vector
        vectors -= width


cdef void add_shifted(Worker* worker, const Gemm* gemm, int64_t outs, int64_t inner, int64_t vectors) noexcept nogil:
    # The second step. It is a GEMM too: one row of ones adds up its terms, which are the shifted rows of the partials.
    cdef const PixelLanes* state = state_of(worker.plan)
    cdef const Simd* simd = worker.plan.simd
    cdef int64_t pitch = state.sums.step[CHANNEL]
    cdef int64_t no_offset = 0
    cdef double one  # room for a real of either size
    cdef Gemm adder = Gemm(<char*>&one, &no_offset, NULL, NULL, &no_offset, <Term*>(worker.local + state.shifts_at),
                           inner, gemm.mode, current_prefetch(&worker.block_prefetch),
                           current_prefetch(&worker.panel_prefetch), inner, 0, 0)
    cdef int64_t out, first
    set_real(simd, <char*>&one, 0, 1)
    for out in range(outs):
        first = 0
        while first < vectors:
            adder.b = worker.local + state.partials_at + out * inner * pitch + first * vector_bytes(simd)
            adder.c = gemm.c + out * pitch + first * vector_bytes(simd)
            simd.broadcast.run(&adder, 1, <int>min(simd.broadcast.usual_nr, vectors - first))
            first += simd.broadcast.usual_nr


cdef void sum_span(Worker* worker, const Gemm* at_start, const Phase* phase, int64_t first, int64_t end) noexcept nogil:
    # Vectors `first` to `end` of the flattened planes.
    cdef const Plan* plan = worker.plan
    cdef const PixelLanes* state = state_of(plan)
    cdef int64_t vector = vector_bytes(plan.simd)
    cdef int64_t outs = phase.box.count[CHANNEL]
    cdef Gemm gemm = at_start[0]
    gemm.b += first * vector
    gemm.c += first * vector
    if state.row_axes == 0:
        multiply_span(worker, &gemm, outs, end - first)
        return
    cdef int64_t inner = inner_taps(plan, phase)
    cdef const Term* shifts = <Term*>(worker.local + state.shifts_at)
    cdef int64_t longest_shift = max(shifts[0].b, shifts[inner - 1].b - gemm.c_rows[inner - 1])
    cdef Gemm partial = gemm
    partial.c, partial.mode = worker.local + state.partials_at, WRITE
    multiply_span(worker, &partial, outs * inner, end - first + ceil_div(longest_shift, vector))
    add_shifted(worker, &gemm, outs, inner, end - first)


cdef void multiply_planes(Worker* worker, const Gemm* run, const Strided* sums, const Phase* phase) noexcept nogil:
    # Takes each vector that holds a cell of the phase once. Planes that touch make one span, and any wider halo between
    # them is skipped.
    cdef const Strided* cells = &state_of(worker.plan).sums
    cdef const int64_t* count = phase.box.count
    cdef int64_t vector = vector_bytes(worker.plan.simd)
    cdef int64_t plane_bytes = (count[HEIGHT] - 1) * cells.step[HEIGHT] + count[WIDTH] * cells.itemsize
    cdef int64_t first = 0, end = 0  # the vectors of the span so far
    cdef int64_t image, deep, plane_start
    cdef Gemm gemm = run[0]
    gemm.c = sums.data
    for image in range(count[BATCH]):
        for deep in range(count[DEPTH]):
            plane_start = image * cells.step[BATCH] + deep * cells.step[DEPTH]
            if plane_start // vector > end:
                sum_span(worker, &gemm, phase, first, end)
                first = plane_start // vector
            end = ceil_div(plane_start + plane_bytes, vector)
    sum_span(worker, &gemm, phase, first, end)


cdef void multiply_row_in_place(Worker* worker, const Gemm* run, const Strided* output,
                                const Phase* phase) noexcept nogil:
    cdef int64_t lanes = worker.plan.simd.lanes
    cdef int64_t pixels = phase.box.count[WIDTH]
    cdef Gemm gemm = run[0]
    require(pixels >= lanes)
    gemm.c = output.data
    multiply_span(worker, &gemm, phase.box.count[CHANNEL], pixels // lanes)
    if pixels % lanes:
        gemm.b += (pixels - lanes) * output.itemsize
        gemm.c += (pixels - lanes) * output.itemsize
        multiply_span(worker, &gemm, phase.box.count[CHANNEL], 1)


cdef inline Strided sums_of_phase(const Worker* worker, int64_t index) noexcept nogil:
    cdef const PixelLanes* state = state_of(worker.plan)
    return array_in(&state.sums, worker.local + worker.plan.sums.at + index * state.phase_bytes)


cdef void add_phase(Worker* worker, const PackedPhase* packed) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef Strided sums = (block_sums(worker, packed.block) if direct.writes_in_place
                         else sums_of_phase(worker, packed.index))
    cdef Gemm gemm = gemm_of(worker, &direct.gemm)
    cdef int64_t taps = list_taps(<Term*>(worker.local + direct.gemm.taps_at), &plan.pack, packed.block, &packed.phase,
                                  &direct.filter)
    taps = list_rows(worker, &sums, &packed.phase, taps)
    gemm.a, gemm.b = first_panel_of(worker, packed), packed.pack
    add_terms(worker, packed, &gemm, taps, Term(direct.filter.step[CHANNEL], plan.pack.layout.step[CHANNEL]),
              multiply_row_in_place if direct.writes_in_place else multiply_planes, &sums, &packed.phase)


cdef Strided interleave_phases(Worker* worker, const Box* box) noexcept nogil:
    # A single phase is a block already, at the pack's pitch.
    cdef const Plan* plan = worker.plan
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef Strided sums, target
    cdef Phase phase
    cdef int64_t index
    if phase_count(&plan.pack) == 1 and not leaves_gaps(&plan.pack):
        return sums_of_phase(worker, 0)
    for index in range(phase_count(&plan.pack)):
        if find_phase(&plan.pack, box, index, &phase):
            sums, target = sums_of_phase(worker, index), phase_array(&block, &phase)
            move(plan.simd, &target, &sums, phase.box.count, UNPACK, WRITE)
    return block


PIXEL_LANES = Variant(
    name=b"pixel lanes", lane_axis=WIDTH, sums_lanes=False, accepts=accepts, estimate=estimate, configure=configure,
    plan_terms=plan_terms, lay_out_filter=lay_out_filter, can_read=can_read, can_write=can_write,
    lay_out_sums=lay_out_sums, pack_filter=pack_rows, add_phase=add_phase, gather_block=interleave_phases,
)
