"""Whether strided views share memory.

Both questions come down to one: can a sum of `weight * n`, each n within 0..most, equal a target?
That is NP-hard in general, but views cut from one buffer leave two or three choices per term.
"""

from libc.stdint cimport int64_t, intptr_t

from convgrad._core.problem cimport MAX_RANK


cdef enum:
    MAX_TERMS = 2 * MAX_RANK + 2
    WORK_LIMIT = 1 << 24

cdef struct Term:
    int64_t weight
    int64_t most

cdef struct Equation:
    int count
    Term term[MAX_TERMS]  # lightest first
    int64_t reach[MAX_TERMS]  # the largest sum of terms 0..i
    int64_t divisor[MAX_TERMS]  # divides every sum of terms 0..i
    int64_t work_left


cdef inline int64_t magnitude(int64_t value) noexcept nogil:
    return -value if value < 0 else value


cdef int64_t gcd(int64_t a, int64_t b) noexcept nogil:
    while b != 0:
        a, b = b, a % b
    return a


cdef void add_term(Equation* equation, int64_t weight, int64_t most) noexcept nogil:
    cdef int slot = equation.count
    if weight == 0 or most == 0:
        return
    while slot > 0 and equation.term[slot - 1].weight > weight:
        equation.term[slot] = equation.term[slot - 1]
        slot -= 1
    equation.term[slot] = Term(weight, most)
    equation.count += 1


cdef void merge_gapless_terms(Equation* equation) noexcept nogil:
    """A term whose gaps are exactly filled by a lighter one only extends that one."""
    cdef int kept = 0, index
    cdef Term heavy
    cdef Term* light
    for index in range(1, equation.count):
        heavy = equation.term[index]
        light = &equation.term[kept]
        if heavy.weight % light.weight == 0 and heavy.weight // light.weight <= light.most + 1:
            light.most += heavy.weight // light.weight * heavy.most
        else:
            kept += 1
            equation.term[kept] = heavy
    equation.count = kept + 1


cdef Overlap search(Equation* equation, int top, int64_t target) noexcept nogil:
    """Looks for a solution in terms 0..top, trying only choices that the lighter terms can complete."""
    cdef Term term = equation.term[top]
    cdef int64_t choice, lowest, jump
    cdef Overlap found
    if target > equation.reach[top] or target % equation.divisor[top] != 0:
        return APART
    if top == 0:
        return SHARED
    lowest = (max(target - equation.reach[top - 1], 0) + term.weight - 1) // term.weight
    choice = min(term.most, target // term.weight)
    jump = 1
    while choice >= lowest:
        equation.work_left -= 1
        if equation.work_left < 0:
            return UNDECIDED
        if (target - choice * term.weight) % equation.divisor[top - 1] == 0:
            found = search(equation, top - 1, target - choice * term.weight)
            if found != APART:
                return found
            jump = equation.divisor[top - 1] // equation.divisor[top]
        choice -= jump
    return APART


cdef Overlap solve(Equation* equation, int64_t target) noexcept nogil:
    cdef int64_t reach = 0, divisor = 0
    cdef int index
    if target <= 0 or equation.count == 0:
        return SHARED if target == 0 else APART
    merge_gapless_terms(equation)
    for index in range(equation.count):
        reach += equation.term[index].weight * equation.term[index].most
        divisor = gcd(equation.term[index].weight, divisor)
        equation.reach[index] = reach
        equation.divisor[index] = divisor
    # What the heavy terms leave over must be within reach of the light ones. This settles
    # interleaved views at once, however large they are.
    divisor = 0
    for index in range(equation.count - 1, 0, -1):
        divisor = gcd(equation.term[index].weight, divisor)
        if target % divisor > equation.reach[index - 1]:
            return APART
    equation.work_left = WORK_LIMIT
    return search(equation, equation.count - 1, target)


cdef Overlap overlap_between(const View* first, const View* second) noexcept nogil:
    # Counts up from the first view's lowest byte and down from the second's highest until they meet.
    cdef Equation equation
    cdef int64_t distance = <intptr_t>second.data - <intptr_t>first.data
    # Every step is a multiple of `unit`, so it can stand in for the byte.
    cdef int64_t unit = gcd(gcd(first.itemsize, second.itemsize), magnitude(distance))
    cdef int axis
    equation.count = 0
    add_term(&equation, unit, (first.itemsize + second.itemsize) // unit - 2)
    distance += second.itemsize - unit
    for axis in range(first.rank):
        add_term(&equation, magnitude(first.step[axis]), first.shape[axis] - 1)
        distance -= min(first.step[axis], 0) * (first.shape[axis] - 1)
    for axis in range(second.rank):
        add_term(&equation, magnitude(second.step[axis]), second.shape[axis] - 1)
        distance += max(second.step[axis], 0) * (second.shape[axis] - 1)
    return solve(&equation, distance)


cdef Overlap overlap_within(const View* view) noexcept nogil:
    # Two indices collide if a move forward along the heaviest axis where they differ is undone by
    # moves either way along lighter ones. Shifting each range to start at 0 gives the equation.
    cdef Equation axes, equation
    cdef int64_t reach = 0
    cdef int axis, lighter
    cdef Overlap found
    axes.count = 0
    for axis in range(view.rank):
        if view.shape[axis] > 1 and view.step[axis] == 0:
            return SHARED
        add_term(&axes, magnitude(view.step[axis]), view.shape[axis] - 1)
    for axis in range(axes.count):
        if axes.term[axis].weight <= reach:
            equation.count = 0
            add_term(&equation, axes.term[axis].weight, axes.term[axis].most - 1)
            for lighter in range(axis):
                add_term(&equation, axes.term[lighter].weight, 2 * axes.term[lighter].most)
            found = solve(&equation, reach - axes.term[axis].weight)
            if found != APART:
                return found
        reach += axes.term[axis].weight * axes.term[axis].most
    return APART
