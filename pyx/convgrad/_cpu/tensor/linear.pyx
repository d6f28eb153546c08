"""Reads and writes ranges of an operand's elements, whatever its strides."""

from libc.string cimport memset

from convgrad._core.problem cimport OPAQUE
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.tensor.loops cimport MAX_LOOPS, Loops, add_loop, begin_loops, memory_order_key
from convgrad._cpu.tensor.strided cimport PACK, move_loops, real_array, real_kind


cdef void begin_linear(Linear* linear, const Strided* array) noexcept nogil:
    # Starts with no axes; add_axis adds them.
    linear.array, linear.rank = array[0], 0


cdef void add_axis(Linear* linear, int64_t count, int64_t step) noexcept nogil:
    # Adds the next axis inward, and merges it with the last if the two are evenly spaced together.
    if count == 1:
        return
    if linear.rank and linear.step[linear.rank - 1] == step * count:
        linear.rank -= 1
        count *= linear.shape[linear.rank]
    require(linear.rank < MAX_RANK)
    linear.shape[linear.rank], linear.step[linear.rank] = count, step
    linear.rank += 1


cdef void move_range(const Simd* simd, const Linear* linear, int64_t first, int64_t count, char* packed,
                     Direction direction, Mode mode) noexcept nogil:
    # Copies `count` elements, from the `first` on, to or from adjacent ones at `packed`. It takes the range as a few
    # boxes, each the largest that starts at the next element. Elements 2 to 13 of a 4 x 4 operand are three:
    #
    #     . . a a
    #     b b b b
    #     b b b b
    #     c c . .
    require(first >= 0 and packed != NULL)
    cdef Strided tensor = linear.array
    cdef Strided block = linear.array if linear.array.kind == OPAQUE else real_array(simd, NULL)
    cdef int64_t index[MAX_RANK]
    cdef int64_t rest, taken, along
    cdef Loops loops
    cdef int axis
    block.data = packed
    while count > 0:
        # Find the next element.
        rest, tensor.data = first, linear.array.data
        for axis in range(linear.rank - 1, -1, -1):
            if axis:
                index[axis], rest = rest % linear.shape[axis], rest // linear.shape[axis]
            else:
                index[axis] = rest  # which spares a dense operand any division
            tensor.data += index[axis] * linear.step[axis]

        # Grow a box outward from it, until an axis cannot be taken whole.
        begin_loops(&loops)
        taken = 1
        for axis in range(linear.rank - 1, -1, -1):
            along = min(linear.shape[axis] - index[axis], count // taken)
            add_loop(&loops, along, linear.step[axis], taken * block.itemsize)
            taken *= along
            if along < linear.shape[axis] or loops.rank == MAX_LOOPS:
                break
        move_loops(simd, &loops, &tensor, &block, direction, mode)
        first, count = first + taken, count - taken
        block.data += taken * block.itemsize


cdef const char* read_range(const Simd* simd, const Linear* linear, int64_t first, int64_t count,
                            char* buffer) noexcept nogil:
    # Returns the range as adjacent reals: in place if it is that already, or else converted into `buffer`.
    if is_dense(linear) and linear.array.kind == real_kind(simd):
        return linear.array.data + first * linear.array.itemsize
    move_range(simd, linear, first, count, buffer, PACK, WRITE)
    return buffer


cdef void order_axes(const View* view, int* order) noexcept nogil:
    # Fills `order` with the axes from the outermost in memory to the innermost, broadcast ones first.
    cdef int axis, place
    for axis in range(view.rank):
        place = axis
        while place > 0 and memory_order_key(view.step[order[place - 1]]) < memory_order_key(view.step[axis]):
            order[place] = order[place - 1]
            place -= 1
        order[place] = axis


cdef Strided view_array(const View* view) noexcept nogil:
    # The view's data and type, with no steps.
    cdef Strided array
    memset(&array, 0, sizeof(array))
    array.data, array.kind, array.itemsize = view.data, view.kind, view.itemsize
    return array


cdef void linearize_view(Linear* linear, const View* view, const int* order) noexcept nogil:
    # `order` has the view's axes from the outermost in, or is NULL for C order.
    cdef Strided array = view_array(view)
    cdef int place, axis
    begin_linear(linear, &array)
    for place in range(view.rank):
        axis = order[place] if order else place
        add_axis(linear, view.shape[axis], view.step[axis])
