"""Decides for each GEMM of a pass whether to skip zeros, as a ReLU leaves them in x and dy, and in which factor.

sparse_gemm.pyx gives the same bits as gemm.pyx, so the choice is free to follow the values. Dense ones should cost next
to nothing, so there are three steps, each dearer than the last: a sample of each factor, an estimate of the time, and a
count of the chosen factor's zeros.
"""

from libc.stdint cimport uint32_t, uint64_t

from convgrad._cpu.conv.factors cimport list_columns, list_factor_terms, plan_factors
from convgrad._cpu.conv.gemm cimport SHORT_SUM_TERMS
from convgrad._cpu.conv.plan cimport Skipping
from convgrad._cpu.conv.sparse_gemm cimport (
    LATENCY_VECTORS, TURN_LINES, Product, mark_factor, multiply_marked, panel_count, plan_sparse_gemm, stretch_terms,
)
from convgrad._cpu.kernels.simd cimport Factor, streak_length
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, round_up
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.strided cimport get_real


cdef extern from * nogil:
    """
    static _Thread_local int last_factors;
    """
    int last_factors  # a bit for each Choice that this thread has made

cdef enum Choice:
    SKIP_IN_A
    SKIP_IN_B
    SKIP_NOTHING
    BY_ESTIMATE

cdef enum:
    MIN_VECTORS = 4  # of the other factor's lines; fewer sums wait for each other longer than a dense GEMM takes
    MIN_LINES = 16  # of the sparse factor, to pay for packing the other
    MIN_FMAS = 1 << 15  # in a GEMM, to pay for the samples
    FMAS_PER_SAMPLE = 1024
    MAX_SAMPLES = 128
    FIRST_SAMPLES = 12  # a factor with no zero among so many values counts as dense
    TERM_WORDS = 2  # from an offset in a Term to the same in the next

# The fractional parts of 1 / p and 1 / p**2, for the plastic number p, in 32 bits. The multiples of this pair cover a
# rectangle evenly, and fall into step with no row or channel.
cdef uint32_t LINE_FRACTION = 0xc13fa9a9, TERM_FRACTION = 0x91e10da6

cdef struct SparseCycles:
    double marking
    double fixed  # for all else that does not depend on the number of zeros
    double per_nonzero

cdef Choice forced = BY_ESTIMATE


# ---- Planning

cdef bint suits_skipping(const Plan* plan, const Microkernel* microkernel, int64_t columns,
                         int64_t terms) noexcept nogil:
    # A short sum has a microkernel of its own, which does not settle the sign of 0.
    return microkernel == plan.simd.broadcast and columns >= MIN_VECTORS * plan.simd.lanes and terms > SHORT_SUM_TERMS


cdef inline bint could_gain(const Plan* plan, int64_t sparse_lines, int64_t other_lines, int64_t terms) noexcept nogil:
    return (sparse_lines >= MIN_LINES and suits_skipping(plan, plan.simd.broadcast, other_lines, terms)
            and sparse_lines * other_lines * terms >= MIN_FMAS * plan.simd.lanes)


cdef void plan_skipping(Plan* plan, const Microkernel* microkernel, GemmSize size, int64_t panel_bytes) noexcept nogil:
    cdef Skipping* skipping = &plan.skipping
    cdef int64_t columns = round_up(size.columns, plan.simd.lanes)
    if microkernel != plan.simd.broadcast or not (could_gain(plan, size.rows, columns, size.terms)
                                                  or could_gain(plan, columns, size.rows, size.terms)):
        return
    skipping.max_lines, skipping.max_terms = max(size.rows, columns), size.terms
    plan_factors(plan, size, panel_bytes)
    plan_sparse_gemm(plan)


# ---- The sample

cdef double sample_nonzeros(const Plan* plan, const Factor* factor, const int64_t* terms,
                            int64_t other_lines) noexcept nogil:
    # The share of a factor's values that are not 0, or 1 if skipping could not gain. `terms` points into the Terms.
    if not could_gain(plan, factor.line_count, other_lines, factor.term_count):
        return 1
    cdef int64_t products = factor.line_count * other_lines * factor.term_count
    cdef int64_t samples = min(products // (plan.simd.lanes * FMAS_PER_SAMPLE), <int64_t>MAX_SAMPLES)
    cdef uint32_t along_lines = 0, along_terms = 0
    cdef int64_t nonzeros = 0
    cdef int64_t sample, line, term
    for sample in range(samples):
        if sample == FIRST_SAMPLES and nonzeros == FIRST_SAMPLES:
            return 1
        along_lines, along_terms = along_lines + LINE_FRACTION, along_terms + TERM_FRACTION
        line, term = along_lines * <uint64_t>factor.line_count >> 32, along_terms * <uint64_t>factor.term_count >> 32
        nonzeros += get_real(plan.simd, factor.data + factor.lines[line] + terms[term * TERM_WORDS], 0) != 0
    return <double>nonzeros / samples


# ---- The estimate

cdef double reading_cycles(const Plan* plan, const int64_t* offsets, int64_t count) noexcept nogil:
    # For each value, if vectors are filled along this table. Its first streaks stand for all.
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t first = 0, loads = 0
    cdef int64_t length, step
    while first < min(count, 2 * plan.simd.lanes):
        length = streak_length(offsets + first, min(count - first, plan.simd.lanes))
        step = offsets[first + 1] - offsets[first] if length > 1 else size
        loads += 1 if step == size else 2 if step == 2 * size else 2 + length
        first += length
    return loads * plan.tuning.sparse_read_cycles / first


cdef double choose_direction(const Plan* plan, Factor* factor, double transposing_cycles) noexcept nogil:
    # Decides how the kernels read a factor, and returns the cycles for that. Along its terms, each value may also have
    # to be transposed.
    cdef double along_lines = reading_cycles(plan, factor.lines, factor.line_count)
    cdef double along_terms = reading_cycles(plan, factor.terms, factor.term_count) + transposing_cycles
    factor.is_read_along_terms = along_terms < along_lines
    return min(along_terms, along_lines) * factor.line_count * factor.term_count


cdef SparseCycles estimate(const Plan* plan, Product* product) noexcept nogil:
    # Also chooses the direction in which each factor is read.
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t lines = product.sparse.line_count, other_lines = product.other.line_count
    cdef double transposing_cycles = tuning.sparse_transpose_cycles / plan.simd.lanes  # for one value
    cdef double panels = panel_count(plan, product)
    cdef double vectors = ceil_div(other_lines, plan.simd.lanes)
    cdef double stretches = ceil_div(product.sparse.term_count, stretch_terms(plan, product))
    cdef SparseCycles cycles
    cycles.marking = choose_direction(plan, &product.sparse, 0)
    cycles.fixed = (choose_direction(plan, &product.other, transposing_cycles) * ceil_div(lines, TURN_LINES)
                    + lines * stretches * (panels * tuning.sparse_line_cycles + vectors * tuning.sparse_read_cycles)
                    + product.is_transposed * transposing_cycles * lines * other_lines)
    # A load for each vector of a panel, and one for the value, unless the sums have to wait for each other.
    cycles.per_nonzero = max(vectors + panels, panels * LATENCY_VECTORS) * tuning.sparse_load_cycles
    return cycles


# ---- The choice

cdef Choice choose(Worker* worker, const Gemm* gemm, Product* products) noexcept nogil:
    # Among `products`, which go by Choice. It leaves the marks of the chosen one.
    cdef const Plan* plan = worker.plan
    cdef Factor* a = &products[<int>SKIP_IN_A].sparse
    cdef Factor* b = &products[<int>SKIP_IN_B].sparse
    cdef double[2] shares = [sample_nonzeros(plan, a, &gemm.terms[0].a, b.line_count),
                             sample_nonzeros(plan, b, &gemm.terms[0].b, a.line_count)]
    if min(shares[0], shares[1]) > plan.tuning.sparse_max_share and forced == BY_ESTIMATE:
        return SKIP_NOTHING

    list_factor_terms(worker, gemm, a, b)
    products[<int>SKIP_IN_A].other, products[<int>SKIP_IN_B].other = b[0], a[0]
    if forced != BY_ESTIMATE:
        estimate(plan, &products[<int>forced])
        mark_factor(worker, &products[<int>forced])
        return forced
    cdef double dense_cycles = <double>a.line_count * b.line_count * gemm.count / (plan.simd.lanes * FMAS_PER_CYCLE)
    cdef double best_total = dense_cycles, total
    cdef Choice best = SKIP_NOTHING
    cdef SparseCycles cycles[2]
    cdef int index
    for index in range(2):
        if shares[index] <= plan.tuning.sparse_max_share:
            cycles[index] = estimate(plan, &products[index])
            total = (cycles[index].marking + cycles[index].fixed
                     + cycles[index].per_nonzero * shares[index] * products[index].sparse.line_count * gemm.count)
            if total < best_total:
                best, best_total = <Choice>index, total
    if best == SKIP_NOTHING:
        return best

    total = cycles[<int>best].fixed + cycles[<int>best].per_nonzero * mark_factor(worker, &products[<int>best])
    return best if total < dense_cycles else SKIP_NOTHING


cdef bint try_skipping(Worker* worker, const Gemm* gemm, int64_t rows, int64_t vectors) noexcept nogil:
    global last_factors
    cdef const Skipping* skipping = &worker.plan.skipping
    cdef int64_t columns = vectors * worker.plan.simd.lanes
    if skipping.max_lines == 0 or gemm.count <= SHORT_SUM_TERMS or vectors == 0 or forced == SKIP_NOTHING:
        return False
    require(max(rows, columns) <= skipping.max_lines and gemm.count <= skipping.max_terms)
    cdef Product products[2]
    products[0].sparse = Factor(gemm.a, gemm.a_rows, rows, NULL, gemm.count, False)
    products[1].sparse = Factor(gemm.b, list_columns(worker, columns), columns, NULL, gemm.count, False)
    products[0].is_transposed, products[1].is_transposed = False, True
    cdef Choice choice = choose(worker, gemm, products)
    if choice == SKIP_NOTHING:
        return False
    multiply_marked(worker, &products[<int>choice], gemm)
    last_factors |= 1 << choice
    return True


def force(factor):
    """For tests and benchmarks: wherever a pass may skip zeros, the whole process skips those of "a", "b" or "neither"
    factor, until None. No call may be running."""
    global forced
    forced = {"a": SKIP_IN_A, "b": SKIP_IN_B, "neither": SKIP_NOTHING, None: BY_ESTIMATE}[factor]


def last_skipped():
    """For tests: the factors whose zeros this thread has skipped since it last asked."""
    global last_factors
    skipped, last_factors = last_factors, 0
    return {name for index, name in enumerate("ab") if skipped >> index & 1}
