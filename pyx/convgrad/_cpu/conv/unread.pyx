"""Pixels of x that no window reads have a gradient of 0. Under 2 taps with a stride of 2 and a dilation of 3:

    x          0  1  2  3  4  5  6
    output 0   *        *
    output 1         *        *             pixels 1, 4 and 6 are unread

The algorithms sum such a pixel over the zeros that pad dy, which would make it NaN under a weight that is not finite.
So it is cleared before its block is stored.
"""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.strided cimport DEPTH, PACK, move, real_array


cdef inline int64_t last_start(const Axis* conv) noexcept nogil:
    return (conv.output - 1) * conv.stride


cdef inline bint has_gaps(const Axis* conv) noexcept nogil:
    # Between the pixels that its taps read, other than whole residues of the stride, which the algorithms leave at 0.
    return conv.kernel > 1 and conv.dilation > 1 and (conv.stride > 1 or conv.dilation > conv.output)


cdef inline int64_t pixels_reached(const Axis* conv) noexcept nogil:
    return last_start(conv) + (conv.kernel - 1) * conv.dilation + 1 - conv.before


cdef bint may_skip_pixels(const Geometry* geometry) noexcept nogil:
    cdef int axis
    for axis in range(3):
        if has_gaps(&geometry.axis[axis]) or pixels_reached(&geometry.axis[axis]) < geometry.axis[axis].input:
            return True
    return False


cdef bint is_unread(const Axis* conv, int64_t pixel) noexcept nogil:
    # May say False for an unread pixel that the algorithms leave at 0 anyway.
    cdef int64_t place = pixel + conv.before  # in the padded image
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
    cdef int64_t start, pixel
    cdef Box part
    cdef int axis
    for axis in range(3):
        conv, part, start = &geometry.axis[axis], box[0], box.start[DEPTH + axis]
        part.count[DEPTH + axis] = 1
        for pixel in range(start if has_gaps(conv) else max(start, pixels_reached(conv)),
                           start + box.count[DEPTH + axis]):
            if is_unread(conv, pixel):
                plane.data = block.data + (pixel - start) * block.step[DEPTH + axis]
                move(simd, &zeros, &plane, part.count, PACK, WRITE)
