# A loop nest over several strided operands at once, like NumPy's nditer. The usual use gives the innermost loop to a
# SIMD kernel, and steps through the others:
#
#     begin_loops(&loops)
#     add_loop(&loops, count, step, other_step)       for each axis, in any order
#     merge_loops(&loops)
#     inner = take_loop(&loops, 0)
#     while True:
#         kernel(first + loops.offset[0], second + loops.offset[1], inner.count)
#         if not advance(&loops):
#             break
from libc.stdint cimport int64_t
from libc.stdlib cimport llabs

from convgrad._cpu.runtime.checks cimport require


cdef enum:
    OPERANDS = 5  # at most
    MAX_LOOPS = 16  # enough for any 2 ** 16 elements, as each loop has 2 or more; and small enough for a worker's stack

cdef struct Loop:
    int64_t count  # of iterations
    int64_t index  # of the current one
    int64_t step[OPERANDS]  # for each operand, in the caller's unit, which is usually bytes

cdef struct Loops:
    int rank  # the number of loops
    int64_t offset[OPERANDS]  # of the current iteration from the first, in the unit of each operand's steps
    Loop nest[MAX_LOOPS + 1]  # innermost first; add_loop returns a place even for a loop that it drops


cdef inline size_t memory_order_key(int64_t step) noexcept nogil:
    # Sorts steps by magnitude, except that a broadcast axis's 0 wraps round to the largest.
    return <size_t>(llabs(step) - 1)


cdef inline void begin_loops(Loops* loops) noexcept nogil:
    cdef int operand
    loops.rank = 0
    for operand in range(OPERANDS):
        loops.offset[operand] = 0


cdef inline Loop* add_loop(Loops* loops, int64_t count, int64_t step, int64_t other_step) noexcept nogil:
    # Inserts a loop with these steps for operands 0 and 1, and returns it, so that the caller can set those of others.
    # Loops are kept in operand 0's memory order, with its broadcast axes outermost. A loop of one iteration is dropped.
    require(count > 0)
    require(count == 1 or loops.rank < MAX_LOOPS)
    cdef int place = loops.rank
    cdef int operand
    if count > 1:
        while 0 < place <= MAX_LOOPS and memory_order_key(loops.nest[place - 1].step[0]) > memory_order_key(step):
            loops.nest[place] = loops.nest[place - 1]
            place -= 1
        loops.rank += 1
    cdef Loop* loop = &loops.nest[place]
    loop.count, loop.index, loop.step[0], loop.step[1] = count, 0, step, other_step
    for operand in range(2, OPERANDS):
        loop.step[operand] = 0
    return loop


cdef inline Loop take_loop(Loops* loops, int place) noexcept nogil:
    # Removes a loop, for the caller to run. A place that has none, such as find_loop's -1, gives one of one iteration.
    cdef Loop loop
    cdef int operand, later
    if not 0 <= place < loops.rank:
        loop.count, loop.index = 1, 0
        for operand in range(OPERANDS):
            loop.step[operand] = 0
        return loop
    loop = loops.nest[place]
    loops.rank -= 1
    for later in range(place, loops.rank):
        loops.nest[later] = loops.nest[later + 1]
    return loop


cdef inline bint continues(const Loop* inner, const Loop* outer) noexcept nogil:
    # Whether, for every operand, one step of `outer` goes just as far as all the steps of `inner`.
    cdef int operand
    for operand in range(OPERANDS):
        if outer.step[operand] != inner.step[operand] * inner.count:
            return False
    return True


cdef inline void merge_loops(Loops* loops) noexcept nogil:
    # Joins neighbouring loops wherever one longer loop visits the same elements.
    cdef int place = 1
    while place < loops.rank:
        if continues(&loops.nest[place - 1], &loops.nest[place]):
            loops.nest[place - 1].count *= take_loop(loops, place).count
        else:
            place += 1


cdef inline int find_loop(const Loops* loops, int operand, int64_t step) noexcept nogil:
    # The place of the innermost loop in which the operand has this step, or -1.
    cdef int place
    for place in range(loops.rank):
        if loops.nest[place].step[operand] == step:
            return place
    return -1


cdef inline bint advance(Loops* loops) noexcept nogil:
    # Moves `offset` to the next iteration, like an odometer. After the last it starts again, and returns False.
    cdef int place, operand
    cdef Loop* loop
    for place in range(loops.rank):
        loop = &loops.nest[place]
        loop.index += 1
        if loop.index < loop.count:
            for operand in range(OPERANDS):
                loops.offset[operand] += loop.step[operand]
            return True
        loop.index = 0
        for operand in range(OPERANDS):
            loops.offset[operand] -= loop.step[operand] * (loop.count - 1)
    return False
