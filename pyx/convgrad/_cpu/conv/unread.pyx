"""Cells of x that no window reads have a gradient of 0.

The algorithms sum such a cell over the zeros that pad dy, which would make it NaN under a weight that is not finite.
"""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.strided cimport DEPTH, PACK, move, real_array


cdef inline int64_t last_start(const Axis* conv) noexcept nogil:
    return (conv.output - 1) * conv.stride


cdef inline bint has_gaps(const Axis* conv) noexcept nogil:
    # Between the cells that its taps read, other than whole residues of the stride, which the algorithms leave at 0.
    return conv.kernel > 1 and conv.dilation > 1 and (conv.stride > 1 or conv.dilation > conv.output)


cdef inline int64_t cells_reached(const Axis* conv) noexcept nogil:
    return last_start(conv) + (conv.kernel - 1) * conv.dilation + 1 - conv.before


cdef bint may_skip_cells(const Geometry* geometry) noexcept nogil:
    cdef int axis
    for axis in range(3):
        if has_gaps(&geometry.axis[axis]) or cells_reached(&geometry.axis[axis]) < geometry.axis[axis].input:
            return True
    return False


cdef bint needs_clearing(const Axis* conv, int64_t cell) noexcept nogil:
    cdef int64_t place = cell + conv.before
    cdef int64_t tap
    if (conv.kernel - 1) * conv.dilation <= place <= last_start(conv):
        return False  # no tap meets dy's padding here
    for tap in range(max(ceil_div(place - last_start(conv), conv.dilation), 0),
                     min(place // conv.dilation + 1, conv.kernel)):
        if (place - tap * conv.dilation) % conv.stride == 0:
            return False
    return True


cdef void clear_unread(const Simd* simd, const Geometry* geometry, const Box* box, const Strided* block) noexcept nogil:
    cdef double zero = 0
    cdef Strided zeros = real_array(simd, <char*>&zero)
    cdef Strided plane = block[0]
    cdef const Axis* conv
    cdef int64_t start, cell
    cdef Box part
    cdef int axis
    for axis in range(3):
        conv, part, start = &geometry.axis[axis], box[0], box.start[DEPTH + axis]
        part.count[DEPTH + axis] = 1
        for cell in range(start if has_gaps(conv) else max(start, cells_reached(conv)),
                          start + box.count[DEPTH + axis]):
            if needs_clearing(conv, cell):
                plane.data = block.data + (cell - start) * block.step[DEPTH + axis]
                move(simd, &zeros, &plane, part.count, PACK, WRITE)
