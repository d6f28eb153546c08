"""Reads and writes ranges of an operand's elements, whatever its strides."""

from libc.stdint cimport int64_t
from libc.stdlib cimport llabs
from libc.string cimport memset

from convgrad._core.problem cimport MAX_RANK, OPAQUE, View
from convgrad._cpu.tensor.strided cimport PACK, Direction, Field, move_nest, packed_field, real_kind
from convgrad._cpu.kernels.leaves cimport WRITE, Leaves, Mode
from convgrad._cpu.tensor.loops cimport MOST_LOOPS, Nest, add_loop, begin_nest


cdef void begin_flat(Flat* flat, const Field* field) noexcept nogil:
    flat.field, flat.rank = field[0], 0


cdef void add_axis(Flat* flat, int64_t count, int64_t step) noexcept nogil:
    # Adds the next axis inward, joined to the last where that continues it.
    if count == 1:
        return
    if flat.rank and flat.step[flat.rank - 1] == step * count:
        flat.rank -= 1
        count *= flat.shape[flat.rank]
    flat.shape[flat.rank], flat.step[flat.rank] = count, step
    flat.rank += 1


cdef void move_range(const Leaves* leaves, const Flat* flat, int64_t first, int64_t count, char* packed,
                     Direction direction, Mode mode) noexcept nogil:
    # Takes the range as a few boxes, each the largest that starts at the next element.
    cdef Field tensor = flat.field
    cdef Field block = flat.field if flat.field.kind == OPAQUE else packed_field(leaves, NULL)
    cdef int64_t index[MAX_RANK]
    cdef int64_t rest, taken, along
    cdef Nest nest
    cdef int axis
    block.data = packed
    while count > 0:
        rest, tensor.data = first, flat.field.data
        for axis in range(flat.rank - 1, -1, -1):
            index[axis], rest = rest % flat.shape[axis] if axis else rest, rest // flat.shape[axis] if axis else 0
            tensor.data += index[axis] * flat.step[axis]
        begin_nest(&nest)
        taken = 1
        for axis in range(flat.rank - 1, -1, -1):
            along = min(flat.shape[axis] - index[axis], count // taken)
            add_loop(&nest, along, flat.step[axis], taken * block.itemsize)
            taken *= along
            if along < flat.shape[axis] or nest.rank == MOST_LOOPS:
                break
        move_nest(leaves, &nest, &tensor, &block, direction, mode)
        first, count = first + taken, count - taken
        block.data += taken * block.itemsize


cdef const char* read_range(const Leaves* leaves, const Flat* flat, int64_t first, int64_t count,
                            char* spare) noexcept nogil:
    # The range as adjacent reals: in place if it is that already, else in `spare`.
    if is_dense(flat) and flat.field.kind == real_kind(leaves):
        return flat.field.data + first * flat.field.itemsize
    move_range(leaves, flat, first, count, spare, PACK, WRITE)
    return spare


cdef void order_axes(const View* view, int* order) noexcept nogil:
    # The axes from the outermost in memory to the innermost, broadcast ones first.
    cdef int axis, place
    for axis in range(view.rank):
        place = axis
        while place > 0 and <size_t>(llabs(view.step[order[place - 1]]) - 1) < <size_t>(llabs(view.step[axis]) - 1):
            order[place] = order[place - 1]
            place -= 1
        order[place] = axis


cdef Field view_field(const View* view) noexcept nogil:
    cdef Field field
    memset(&field, 0, sizeof(field))
    field.data, field.kind, field.itemsize = view.data, view.kind, view.itemsize
    return field


cdef void flatten_view(Flat* flat, const View* view, const int* order) noexcept nogil:
    # A NULL `order` is C order.
    cdef Field field = view_field(view)
    cdef int place, axis
    begin_flat(flat, &field)
    for place in range(view.rank):
        axis = order[place] if order else place
        add_axis(flat, view.shape[axis], view.step[axis])
