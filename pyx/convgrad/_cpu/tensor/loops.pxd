# A loop nest over several strided operands at once, innermost loop first.
from libc.stdint cimport int64_t
from libc.stdlib cimport llabs


cdef enum:
    OPERANDS = 5
    MAX_LOOPS = 16  # enough for any 65536 elements, and small enough for a worker's stack

cdef struct Loop:
    int64_t count
    int64_t index
    int64_t step[OPERANDS]

cdef struct Loops:
    int rank
    int64_t offset[OPERANDS]
    Loop each[MAX_LOOPS + 1]  # add_loop returns a place even for a loop that it drops


cdef inline void begin_loops(Loops* loops) noexcept nogil:
    cdef int operand
    loops.rank = 0
    for operand in range(OPERANDS):
        loops.offset[operand] = 0


cdef inline Loop* add_loop(Loops* loops, int64_t count, int64_t step, int64_t other_step) noexcept nogil:
    # Loops are kept in the first operand's memory order, its broadcast axes last. `count` is at least 1.
    # Returns the loop, for the steps of any further operands.
    cdef int place = loops.rank
    cdef int operand
    if count > 1:
        while (0 < place <= MAX_LOOPS
               and <size_t>(llabs(loops.each[place - 1].step[0]) - 1) > <size_t>(llabs(step) - 1)):
            loops.each[place] = loops.each[place - 1]
            place -= 1
        loops.rank += 1
    cdef Loop* loop = &loops.each[place]
    loop.count, loop.index, loop.step[0], loop.step[1] = count, 0, step, other_step
    for operand in range(2, OPERANDS):
        loop.step[operand] = 0
    return loop


cdef inline Loop take_loop(Loops* loops, int place) noexcept nogil:
    # Removes a loop for the caller to run. A place that has none gives a loop of one pass.
    cdef Loop loop
    cdef int later
    if not 0 <= place < loops.rank:
        loop.count, loop.index = 1, 0
        for later in range(OPERANDS):
            loop.step[later] = 0
        return loop
    loop = loops.each[place]
    loops.rank -= 1
    for later in range(place, loops.rank):
        loops.each[later] = loops.each[later + 1]
    return loop


cdef inline bint continues(const Loop* inner, const Loop* outer) noexcept nogil:
    cdef int operand
    for operand in range(OPERANDS):
        if outer.step[operand] != inner.step[operand] * inner.count:
            return False
    return True


cdef inline void merge_loops(Loops* loops) noexcept nogil:
    cdef int place = 1
    while place < loops.rank:
        if continues(&loops.each[place - 1], &loops.each[place]):
            loops.each[place - 1].count *= take_loop(loops, place).count
        else:
            place += 1


cdef inline int find_loop(const Loops* loops, int operand, int64_t step) noexcept nogil:
    cdef int place
    for place in range(loops.rank):
        if loops.each[place].step[operand] == step:
            return place
    return -1


cdef inline bint advance(Loops* loops) noexcept nogil:
    # Moves `offset` to the next point, or back to the first and returns False.
    cdef int place, operand
    cdef Loop* loop
    for place in range(loops.rank):
        loop = &loops.each[place]
        loop.index += 1
        if loop.index < loop.count:
            for operand in range(OPERANDS):
                loops.offset[operand] += loop.step[operand]
            return True
        loop.index = 0
        for operand in range(OPERANDS):
            loops.offset[operand] -= loop.step[operand] * (loop.count - 1)
    return False
