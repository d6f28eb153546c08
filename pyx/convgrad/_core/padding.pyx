"""Under a padding mode, finds the shortest stride, dilation and padding with which every tap reads the same cells.

The gradients are made on the padded image, so a dilation of 4096 over 32 cells would otherwise have them walk 8224.
"""

from convgrad.capi cimport CONVGRAD_PAD_EDGE, CONVGRAD_PAD_REFLECT, CONVGRAD_PAD_WRAP


cdef void close_gaps(Axis* conv, int64_t* step, int64_t count, int64_t span) noexcept nogil:
    # For `count` runs of `span` positions that start `step` apart, under "edge". If at most one run can meet the
    # image, those before it read only its first cell, and those after it only its last, however near they come.
    cdef int64_t shortest = span + conv.input
    if step[0] <= shortest:
        return
    cdef int64_t run = min(max(conv.before - span + step[0], 0) // step[0], count - 1)  # the first to reach cell 0
    cdef int64_t start = min(max(run * step[0] - conv.before, -span), conv.input)
    step[0], conv.before = shortest, run * shortest - start


cdef void shrink_lattice(Axis* conv) noexcept nogil:
    # All positions lie `spacing` apart, under "edge". If that is more than the image is long, at most one is inside.
    cdef int64_t spacing = conv.stride, rest = conv.dilation
    while rest:
        spacing, rest = rest, spacing % rest
    if spacing <= conv.input:
        return
    cdef int64_t outside = (conv.before + spacing - 1) // spacing  # the positions before cell 0
    conv.before = outside * conv.input - min(outside * spacing - conv.before, conv.input - 1)
    conv.stride, conv.dilation = conv.stride // spacing * conv.input, conv.dilation // spacing * conv.input


cdef void shorten_padding(Axis* conv, int64_t mode) noexcept nogil:
    # `conv.input` is the length of the image itself, and at least 1.
    if mode == CONVGRAD_PAD_EDGE:
        shrink_lattice(conv)
        close_gaps(conv, &conv.dilation, conv.kernel, (conv.output - 1) * conv.stride + 1)
        close_gaps(conv, &conv.stride, conv.output, (conv.kernel - 1) * conv.dilation + 1)
        return
    cdef int64_t period = conv.input
    if mode != CONVGRAD_PAD_WRAP:
        period = max(2 * (conv.input - (mode == CONVGRAD_PAD_REFLECT)), 1)
    conv.stride, conv.dilation = (conv.stride - 1) % period + 1, (conv.dilation - 1) % period + 1
    conv.before %= period
