"""A GEMM of reals whose products are made in 16-bit integers, for algorithm="fast".

The terms are divided into runs of up to 256. Within a run, each row of A and each column of B is a step times a line of
integers (kernels/quantize.h), and the microkernel sums their products exactly:

    C[m][n] = sum over runs of row_step[m] * column_step[n] * (sum over k of a[m][k] * b[k][n])

    for each turn of rows:
        quantise them, which then stay in L2
        for each panel of columns:
            quantise it, which then stays in L1
            multiply

An entry depends on its own row and column alone, so the bits do not follow the blocks or the threads. A line with a
value that is not finite, or is near the limits of float32, cannot be scaled. Its entries are summed as reals, or
for dw the whole pass is.
"""

from libc.math cimport isnan
from libc.string cimport memcpy

from convgrad._cpu.conv.factors cimport list_columns, list_factor_terms, plan_factors, some_lines, some_terms
from convgrad._cpu.conv.gemm cimport multiply
from convgrad._cpu.conv.plan cimport Integers
from convgrad._cpu.kernels.simd cimport (
    ADD, MAX_QUANTIZED_TERMS, QUANTIZING_BYTES, STREAM, WRITE, Factor, Quantizing, Simd, Term,
)
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, ceil_div, padded_pitch
from convgrad._cpu.runtime.processor cimport cache_size, integer_microkernel
from convgrad._cpu.runtime.team cimport raise_flag, read_flag
from convgrad._cpu.tensor.prefetch cimport prefetch_range
from convgrad._cpu.tensor.strided cimport vector_bytes

cdef enum:
    WORD_BYTES = 4  # of a pair of integers, or of a step
    TILE_ROWS = 8  # that are multiplied at a time, if some line could not be scaled


cdef inline int64_t terms_per_run(const Simd* simd, int64_t terms) noexcept nogil:
    return balanced_size(terms, MAX_QUANTIZED_TERMS, 2 * simd.lanes)


cdef inline int64_t words_for(int64_t terms) noexcept nogil:
    # The pairs of a line, and a step for each run.
    return ceil_div(terms, 2) + ceil_div(terms, MAX_QUANTIZED_TERMS)


cdef inline int64_t panel_pitch(const Simd* simd) noexcept nogil:
    return integer_microkernel().usual_nr * vector_bytes(simd)


cdef void plan_integer_gemm(Plan* plan, GemmSize size, int64_t panel_bytes, bint has_adjacent_terms) noexcept nogil:
    cdef Integers* integers = &plan.integers
    cdef int64_t words = words_for(size.terms)
    integers.has_adjacent_terms = has_adjacent_terms
    integers.row_pitch = padded_pitch(words * WORD_BYTES + vector_bytes(plan.simd))
    integers.turn_rows = balanced_size(
        size.rows, <int64_t>(plan.tuning.integer_rows_l2 * cache_size(2)) // integers.row_pitch, plan.simd.lanes)
    plan_factors(plan, size, panel_bytes)
    integers.rows_at = add_buffer(&plan.local_bytes, integers.turn_rows * integers.row_pitch)
    integers.panel_at = add_buffer(&plan.local_bytes, words * panel_pitch(plan.simd))
    integers.work_at = add_buffer(&plan.local_bytes, QUANTIZING_BYTES)
    integers.a_rows_at = add_buffer(&plan.local_bytes, integers.turn_rows * sizeof(int64_t))
    integers.terms_at = add_buffer(&plan.local_bytes, words * sizeof(Term))


cdef Gemm gemm_of_integers(Worker* worker, const Gemm* reals, int64_t rows) noexcept nogil:
    # The GEMM of the quantised rows and panel, with no place in C yet.
    cdef const Plan* plan = worker.plan
    cdef int64_t* a_rows = <int64_t*>(worker.local + plan.integers.a_rows_at)
    cdef Term* terms = <Term*>(worker.local + plan.integers.terms_at)
    cdef int64_t row_pitch = plan.integers.row_pitch, pitch = panel_pitch(plan.simd)
    cdef int64_t index
    cdef Gemm gemm = reals[0]
    gemm.a, gemm.a_rows, gemm.b = worker.local + plan.integers.rows_at, a_rows, worker.local + plan.integers.panel_at
    gemm.terms, gemm.count = terms, words_for(reals.count)
    gemm.terms_per_run = words_for(terms_per_run(plan.simd, reals.count))
    if gemm.mode == STREAM and gemm.count > gemm.terms_per_run:  # a later run reads C back
        gemm.mode = WRITE
    for index in range(min(rows, plan.integers.turn_rows)):
        a_rows[index] = index * row_pitch
    for index in range(gemm.count):
        terms[index] = Term(index * WORD_BYTES, index * pitch)
    return gemm


cdef double quantize(const Worker* worker, const Factor* factor, bint is_a) noexcept nogil:
    # A turn of rows, or a panel of columns, run by run. Returns the sum of the squared steps, and so NaN if some line
    # could not be scaled.
    cdef const Plan* plan = worker.plan
    cdef const Simd* simd = plan.simd
    cdef Quantizing job
    job.to = worker.local + (plan.integers.rows_at if is_a else plan.integers.panel_at)
    job.pitch, job.work = plan.integers.row_pitch if is_a else panel_pitch(simd), worker.local + plan.integers.work_at
    job.coarsens_tiny_lines = plan.for_dw  # whose bound is on the norm alone. GELU's gradient leaves such lines.
    cdef int64_t terms = terms_per_run(simd, factor.term_count)
    cdef double steps = 0
    cdef int64_t index
    cdef Factor run
    for index in range(ceil_div(factor.term_count, terms)):
        run = some_terms(factor, index * terms, terms)
        steps += (simd.quantize_rows if is_a else simd.quantize_columns)(&job, &run)
        job.to += words_for(terms) * (<int64_t>WORD_BYTES if is_a else job.pitch)
    return steps


cdef void prefetch_panel(Worker* worker, const Factor* b, int64_t first, int64_t rows) noexcept nogil:
    # The panel of a large packed filter that begins at this column, if its terms lie in one stretch.
    cdef const Plan* plan = worker.plan
    cdef int64_t size = b.term_count * plan.panel * plan.simd.real_bytes
    cdef bint is_far = plan.factors.panel_bytes and plan.shared_bytes > plan.tuning.far_filter_l2 * cache_size(2)
    if is_far and first < b.line_count and 0 < b.terms[b.term_count - 1] - b.terms[0] < size:
        prefetch_range(&worker.panel_prefetch, b.data + b.lines[first] + b.terms[0], size,
                       rows * integer_microkernel().usual_nr * b.term_count)


cdef void multiply_tile_twice(Worker* worker, const Gemm* integers, const Gemm* reals, int64_t rows) noexcept nogil:
    # A few rows by one vector, on two copies of C. The integers make a NaN of each entry of a line that could not be
    # scaled, and there the sum of reals is taken. The other entries get the bits that they would have had anyway.
    cdef const Simd* simd = worker.plan.simd
    cdef int64_t vector = vector_bytes(simd)
    cdef int64_t copy_rows[TILE_ROWS]
    cdef int64_t row
    cdef Gemm rounded = integers[0], plain = reals[0]
    rounded.c = worker.local + worker.plan.integers.work_at
    plain.c = rounded.c + rows * vector
    rounded.c_rows = plain.c_rows = &copy_rows[0]
    rounded.mode = plain.mode = ADD if reals.mode == ADD else WRITE
    for row in range(rows):
        copy_rows[row] = row * vector
        if reals.mode == ADD:
            memcpy(rounded.c + copy_rows[row], reals.c + reals.c_rows[row], vector)
            memcpy(plain.c + copy_rows[row], reals.c + reals.c_rows[row], vector)
    multiply(worker, integer_microkernel(), &rounded, rows, 1)
    if not simd.all_finite(rounded.c, rows * simd.lanes):
        multiply(worker, simd.broadcast, &plain, rows, 1)
        simd.replace_non_finite(rounded.c, plain.c, rows * simd.lanes)
    for row in range(rows):
        memcpy(reals.c + reals.c_rows[row], rounded.c + copy_rows[row], vector)


cdef void multiply_with_unscaled_lines(Worker* worker, const Gemm* integers, const Gemm* reals, const Factor* turn,
                                       const Factor* panel) noexcept nogil:
    cdef const Simd* simd = worker.plan.simd
    cdef Gemm rounded = integers[0], plain = reals[0]
    cdef int64_t vector, tile, first
    for vector in range(ceil_div(panel.line_count, simd.lanes)):
        rounded.b, plain.b = integers.b + vector * vector_bytes(simd), reals.b + panel.lines[vector * simd.lanes]
        plain.c = integers.c + vector * vector_bytes(simd)
        for tile in range(ceil_div(turn.line_count, TILE_ROWS)):
            first = tile * TILE_ROWS
            rounded.a_rows, plain.a_rows = integers.a_rows + first, turn.lines + first
            plain.c_rows = integers.c_rows + first
            multiply_tile_twice(worker, &rounded, &plain, min(turn.line_count - first, <int64_t>TILE_ROWS))


cdef void multiply_turn(Worker* worker, Gemm* integers, const Gemm* reals, const Factor* turn,
                        const Factor* b) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef int64_t width = panel_pitch(plan.simd) // WORD_BYTES
    cdef double row_steps = quantize(worker, turn, True)
    cdef double steps
    cdef int64_t index
    cdef Factor panel
    for index in range(ceil_div(b.line_count, width)):
        panel = some_lines(b, index * width, width)
        steps = row_steps * quantize(worker, &panel, False)
        worker.squared_steps += steps
        integers.c = reals.c + index * width * plan.simd.real_bytes
        prefetch_panel(worker, b, (index + 1) * width, turn.line_count)
        if not isnan(steps):
            multiply(worker, integer_microkernel(), integers, turn.line_count,
                     ceil_div(panel.line_count, plan.simd.lanes))
        elif plan.for_dw:  # which is then summed again as a whole; see integer_check.pyx
            raise_flag(worker.needs_fallback)
        else:
            multiply_with_unscaled_lines(worker, integers, reals, turn, &panel)


cdef void multiply_as_integers(Worker* worker, const Gemm* gemm, int64_t rows, int64_t columns) noexcept nogil:
    cdef const Plan* plan = worker.plan
    if columns == 0 or (plan.for_dw and read_flag(worker.needs_fallback)):
        return
    cdef Factor a = Factor(gemm.a, gemm.a_rows, rows, NULL, gemm.count, plan.integers.has_adjacent_terms)
    cdef Factor b = Factor(gemm.b, list_columns(worker, columns), columns, NULL, gemm.count, False)
    cdef Gemm integers = gemm_of_integers(worker, gemm, rows)
    cdef int64_t turn_rows = balanced_size(rows, plan.integers.turn_rows, plan.simd.lanes)
    cdef int64_t index
    cdef Factor turn
    list_factor_terms(worker, gemm, &a, &b)
    for index in range(ceil_div(rows, turn_rows)):
        turn = some_lines(&a, index * turn_rows, turn_rows)
        integers.c_rows = gemm.c_rows + index * turn_rows
        multiply_turn(worker, &integers, gemm, &turn, &b)
