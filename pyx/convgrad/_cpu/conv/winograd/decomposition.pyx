"""Cuts a long or strided axis of the filter into parts that Winograd's small transforms can take.

The taps of one residue of the stride read every stride-th cell, so they are a filter of stride 1, and a long one is the
sum of its runs. Going forward all parts feed the same outputs; going backward each residue feeds a phase of its own.
"""

from libc.stdint cimport int64_t

from convgrad._cpu.runtime.integers cimport ceil_div, floor_div


cdef inline void turn_back(Part* part, const Axis* conv, int64_t residue) noexcept nogil:
    # dx reads the taps last to first. A tile's corner is a multiple of the stride.
    cdef int64_t shift = conv.before - residue
    part.tap += (part.taps - 1) * conv.stride
    part.output = ceil_div(shift, conv.stride) * conv.stride - shift
    part.cell = (floor_div(part.output + conv.before - part.tap, conv.stride)
                 - ceil_div(conv.before - (conv.kernel - 1), conv.stride))


cdef bint cut_axis(Parts* parts, const Axis* conv, bint backward, int outputs, int longest) noexcept nogil:
    # Each part makes `outputs` at a time, from 1, 2, 3 or `longest` taps. Returns False if there are too many.
    cdef int64_t residue, tap, left
    cdef Part* part
    parts.count = parts.points = 0
    for residue in range(conv.stride):
        tap = residue
        while tap < conv.kernel:
            if parts.count == MAX_PARTS:
                return False
            part, left = &parts.each[parts.count], ceil_div(conv.kernel - tap, conv.stride)
            part[0] = Part(taps=longest if left >= longest else min(left, 3), tap=tap, cell=tap, output=0,
                           point=parts.points, adds=tap > (residue if backward else 0))
            if backward:
                turn_back(part, conv, residue)
            parts.count += 1
            parts.points += part.taps + outputs - 1
            tap += part.taps * conv.stride
    return True
