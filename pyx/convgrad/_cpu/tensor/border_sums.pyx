"""Sums in extended precision, for the gradient through a very wide border.

Every position of padding adds its gradient to the cell that it repeats. A cell that so gets thousands of terms would
lose accuracy in a running sum of reals. Its terms go to a total in `long double`, which is added to its sum at the end.
"""

from convgrad.capi cimport CONVGRAD_PAD_EDGE
from convgrad._core.problem cimport FLOAT32, OPAQUE
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.loops cimport Loop, Loops, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.strided cimport AXES, get_real, read_scalar, set_real

ctypedef long double Total

cdef enum:
    MAX_PLAIN_TERMS = 1024  # the most that a running sum of reals can take within the documented bounds on error


cdef bint needs_totals(const Geometry* geometry, double terms_per_position) noexcept nogil:
    # Whether some cell may get too many terms, if each position of the padded image has `terms_per_position`. At an
    # edge, one cell gets all the padding of its side. In the other modes each copy of the image gives a cell one more.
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
    # Sets up loops over the values, as operand 0, and the totals. Returns the innermost; the rest stay in `loops`.
    cdef int axis
    begin_loops(loops)
    for axis in range(AXES):
        add_loop(loops, count[axis], values.step[axis], totals.step[axis])
    merge_loops(loops)
    return take_loop(loops, 0)


cdef void add_to_totals(const Strided* terms, const Strided* totals, const int64_t* count) noexcept nogil:
    # totals += terms, over a box of `count`, which is not empty. `terms` is of any float kind.
    cdef Loops loops
    cdef Loop row = begin_walk(&loops, terms, totals, count)
    cdef int64_t index
    cdef char* term
    cdef Total* total
    while True:
        for index in range(row.count):
            term = terms.data + loops.offset[0] + index * row.step[0]
            total = <Total*>(totals.data + loops.offset[1] + index * row.step[1])
            total[0] += (<float*>term)[0] if terms.kind == FLOAT32 else read_scalar(term, terms.kind)
        if not advance(&loops):
            return


cdef void add_from_totals(const Simd* simd, const Strided* totals, const Strided* sums,
                          const int64_t* count) noexcept nogil:
    # sums += totals, likewise. `sums` holds reals.
    cdef Loops loops
    cdef Loop row = begin_walk(&loops, sums, totals, count)
    cdef int64_t index
    cdef char* sum
    cdef Total* total
    while True:
        for index in range(row.count):
            sum = sums.data + loops.offset[0] + index * row.step[0]
            total = <Total*>(totals.data + loops.offset[1] + index * row.step[1])
            set_real(simd, sum, 0, get_real(simd, sum, 0) + total[0])
        if not advance(&loops):
            return
