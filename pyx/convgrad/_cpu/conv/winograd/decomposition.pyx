"""Decomposes a long or strided axis of the filter into parts that Winograd's small transforms can take.

A long filter is the sum of its runs of taps. Two outputs of 7 taps take 6 + 3 products, in place of 14:

    cell               0  1  2  3  4  5  6  7
    taps 0 to 4        x  x  x  x  x  x            F(2, 5), points 0 to 5
    taps 5 and 6                      x  x  x      F(2, 2), points 6 to 8

Under a stride, the taps of one residue read every stride-th cell, so they are a filter of stride 1 over those cells:
a polyphase decomposition. Two outputs of 5 taps at stride 2 take 4 + 3 products, in place of 10:

    cell               0  1  2  3  4  5  6
    taps 0, 2 and 4    x     x     x     x         F(2, 3), points 0 to 3
    taps 1 and 3          x     x     x            F(2, 2), points 4 to 6

For y all parts feed the same outputs. For dx each residue feeds its own phase of the outputs.
"""

from libc.stdint cimport int64_t

from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, floor_div

cdef enum:
    MAX_SHORT_TAPS = 3  # of a part that is shorter than the scheme's own; kernels/transforms.h has no F(2, 4)


cdef inline void reverse_for_dx(Part* part, const Axis* conv, int64_t residue) noexcept nogil:
    # Turns a part for y into one for dx, which reads its taps last to first. With all counted from the start of their
    # images, dx[i] takes w[tap] * dy[(i + before - tap) / stride] wherever that divides. A tile's corner is a multiple
    # of the stride, so the same offsets serve every tile.
    cdef int64_t shift = conv.before - residue
    cdef int64_t tile_first_cell = ceil_div(conv.before - (conv.kernel - 1), conv.stride)  # the lowest that dx[0] reads
    part.first_tap += (part.taps - 1) * conv.stride
    part.first_output = ceil_div(shift, conv.stride) * conv.stride - shift
    part.first_cell = floor_div(part.first_output + conv.before - part.first_tap, conv.stride) - tile_first_cell


cdef bint decompose_axis(Decomposition* parts, const Axis* conv, bint backward, int outputs,
                         int longest) noexcept nogil:
    # Fills `parts` for tiles of `outputs` outputs. Each has 1, 2, 3 or `longest` taps. Returns False if too many.
    require(conv.kernel > conv.stride > 0 and longest >= MAX_SHORT_TAPS)
    cdef int64_t residue, tap, taps_left
    cdef Part* part
    parts.count = parts.points = 0
    for residue in range(conv.stride):
        tap = residue
        while tap < conv.kernel:
            if parts.count == MAX_PARTS:
                return False
            part, taps_left = &parts.part[parts.count], ceil_div(conv.kernel - tap, conv.stride)
            part[0] = Part(taps=longest if taps_left >= longest else min(taps_left, <int64_t>MAX_SHORT_TAPS),
                           first_tap=tap, first_cell=tap, first_output=0, first_point=parts.points,
                           adds=tap > (residue if backward else 0))
            if backward:
                reverse_for_dx(part, conv, residue)
            parts.count += 1
            parts.points += part.taps + outputs - 1
            tap += part.taps * conv.stride
    return True
