"""Totals in extended precision, for the adjoint of a border so wide that a cell gets thousands of terms."""

from convgrad.capi cimport CONVGRAD_PAD_EDGE
from convgrad._core.problem cimport FLOAT32, OPAQUE
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.loops cimport Loop, Loops, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.strided cimport AXES, get_real, read_scalar, set_real

ctypedef long double Total

cdef enum:
    MAX_PLAIN_TERMS = 1024  # that one running sum of reals adds within the documented bounds


cdef bint needs_totals(const Geometry* geometry, double terms_per_position) noexcept nogil:
    cdef double terms = terms_per_position
    cdef int64_t size, before, padding
    cdef int axis
    for axis in range(3 if geometry.border.mode else 0):
        size, before = geometry.border.size[axis], geometry.border.before[axis]
        padding = geometry.axis[axis].input - size
        if geometry.border.mode == CONVGRAD_PAD_EDGE and size > 1:
            terms *= 1 + max(before, padding - before)
        else:
            terms *= 1 + ceil_div(padding, max(size - 1, 1))
    return geometry.border.mode and terms > MAX_PLAIN_TERMS


cdef Strided totals_like(const Strided* reals) noexcept nogil:
    # The same layout, with a total in the place of each real.
    cdef Strided totals = reals[0]
    cdef int axis
    totals.kind, totals.itemsize = OPAQUE, sizeof(Total)
    for axis in range(AXES):
        totals.step[axis] = reals.step[axis] // reals.itemsize * totals.itemsize
    return totals


cdef Loop begin_walk(Loops* loops, const Strided* values, const Strided* totals, const int64_t* count) noexcept nogil:
    # Returns the innermost loop, and leaves the others in `loops`.
    cdef int axis
    begin_loops(loops)
    for axis in range(AXES):
        add_loop(loops, count[axis], values.step[axis], totals.step[axis])
    merge_loops(loops)
    return take_loop(loops, 0)


cdef void add_to_totals(const Strided* terms, const Strided* totals, const int64_t* count) noexcept nogil:
    # `terms` is of any float kind, and no count is 0.
    cdef Loops loops
    cdef Loop row = begin_walk(&loops, terms, totals, count)
    cdef int64_t index
    cdef char* term
    while True:
        for index in range(row.count):
            term = terms.data + loops.offset[0] + index * row.step[0]
            (<Total*>(totals.data + loops.offset[1] + index * row.step[1]))[0] += (
                (<float*>term)[0] if terms.kind == FLOAT32 else read_scalar(term, terms.kind))
        if not advance(&loops):
            return


cdef void add_from_totals(const Simd* simd, const Strided* totals, const Strided* sums,
                          const int64_t* count) noexcept nogil:
    # `sums` holds reals, and no count is 0.
    cdef Loops loops
    cdef Loop row = begin_walk(&loops, sums, totals, count)
    cdef int64_t index
    cdef char* sum
    while True:
        for index in range(row.count):
            sum = sums.data + loops.offset[0] + index * row.step[0]
            set_real(simd, sum, 0,
                     get_real(simd, sum, 0) + (<Total*>(totals.data + loops.offset[1] + index * row.step[1]))[0])
        if not advance(&loops):
            return
