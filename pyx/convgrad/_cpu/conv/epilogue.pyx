"""Stores a finished block, applying bias, batch norm and ReLU or taking statistics while it is in cache."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, PACK, UNPACK, WIDTH, Box, Field, field_at, move,
)
from convgrad._cpu.kernels.leaves cimport ADD, WRITE, Leaves, Mode, RoundLeaf, Row
from convgrad._cpu.tensor.loops cimport Loop, Nest, add_loop, advance, begin_nest, merge_loops, take_loop

cdef enum:
    STRIP_CHANNELS = 256
    GATHERED_CHANNELS = 64  # in a strip whose channels are not consecutive
    STRIP_ROWS = 256

cdef enum Step:
    NORMALIZE
    RECTIFY
    MEASURE

# One channel of a planar block, or a run of adjacent ones of an interleaved block.
cdef struct Strip:
    char* data
    int64_t first, spacing, count  # channel numbers
    bint planar
    Nest lines
    Loop line  # the pixels that lie evenly spaced


cdef void apply_to_strip(const Leaves* leaves, const Sink* sink, Strip* strip, Step step) noexcept nogil:
    cdef double gathered[3][GATHERED_CHANNELS]
    cdef int64_t size = leaves.real_bytes
    cdef int64_t channel, pixel
    cdef int which
    cdef Row row
    row.other, row.mask, row.mode, row.each = NULL, NULL, WRITE, not strip.planar
    row.count = strip.line.count if strip.planar else strip.count
    for which in range(3 if step == NORMALIZE else 0):
        row.coefficients[which] = sink.coefficients[which] + strip.first * size
        if strip.spacing > 1:
            for channel in range(strip.count):
                memcpy(<char*>gathered[which] + channel * size,
                       row.coefficients[which] + channel * strip.spacing * size, size)
            row.coefficients[which] = <char*>gathered[which]
    while True:
        for pixel in range(1 if strip.planar else strip.line.count):
            row.x = row.out = strip.data + strip.lines.offset[0] + pixel * strip.line.step[0]
            if step == NORMALIZE:
                leaves.normalize(&row)
            else:
                leaves.rectify(&row)
        if not advance(&strip.lines):
            return


cdef void measure_strip(const Leaves* leaves, const Sink* sink, Strip* strip, Moments* moments) noexcept nogil:
    cdef double means[STRIP_CHANNELS]
    cdef double squares[STRIP_CHANNELS]
    cdef RoundLeaf round_as_stored = leaves.round[<int>sink.field.kind]
    cdef int64_t most = STRIP_ROWS * (leaves.lanes if strip.planar else 1)
    cdef int64_t pitch = strip.line.step[0]
    cdef int64_t first, pixels, pixel, channel
    cdef char* values
    while True:
        first = 0
        while first < strip.line.count:
            pixels = min(most, strip.line.count - first)
            values = strip.data + strip.lines.offset[0] + first * pitch
            if strip.planar:
                if round_as_stored:
                    round_as_stored(values, pixels)
                leaves.row_moments(means, squares, values, pixels)
            else:
                for pixel in range(pixels if round_as_stored else 0):
                    round_as_stored(values + pixel * pitch, strip.count)
                leaves.column_moments(means, squares, values, pitch, pixels, strip.count)
            for channel in range(strip.count):
                merge_moments(&moments[strip.first + channel * strip.spacing], pixels, means[channel], squares[channel])
            first += pixels
        if not advance(&strip.lines):
            return


cdef void for_strips(const Leaves* leaves, const Sink* sink, const Box* box, const Field* block, Step step,
                     Moments* moments) noexcept nogil:
    cdef Strip strip
    cdef int axis
    cdef int inner = GROUP if block.step[GROUP] < block.step[CHANNEL] else CHANNEL
    cdef int outer = GROUP + CHANNEL - inner
    cdef int64_t spacing[AXES]
    cdef int64_t index, first
    spacing[GROUP], spacing[CHANNEL] = sink.channels, 1
    strip.planar = block.step[WIDTH] == block.itemsize
    strip.spacing = spacing[inner]
    cdef int64_t widest = 1 if strip.planar else GATHERED_CHANNELS if strip.spacing > 1 else STRIP_CHANNELS
    begin_nest(&strip.lines)
    for axis in range(DEPTH, AXES):
        add_loop(&strip.lines, box.count[axis], block.step[axis], 0)
    add_loop(&strip.lines, box.count[BATCH], block.step[BATCH], 0)
    merge_loops(&strip.lines)
    strip.line = take_loop(&strip.lines, -1 if strip.planar and strip.lines.loops[0].step[0] != block.itemsize else 0)
    for index in range(box.count[outer]):
        first = 0
        while first < box.count[inner]:
            strip.count = min(box.count[inner] - first, widest)
            strip.data = block.data + index * block.step[outer] + first * block.step[inner]
            strip.first = (box.start[outer] + index) * spacing[outer] + (box.start[inner] + first) * spacing[inner]
            if step == MEASURE:
                measure_strip(leaves, sink, &strip, moments)
            else:
                apply_to_strip(leaves, sink, &strip, step)
            first += strip.count


cdef void deliver(const Leaves* leaves, const Sink* sink, const Box* box, const Field* block, Mode mode,
                  Moments* moments) noexcept nogil:
    cdef Field part
    if sink.normalizes:
        for_strips(leaves, sink, box, block, NORMALIZE, NULL)
    if sink.residual.data:
        part = field_at(&sink.residual, box.start)
        move(leaves, &part, block, box.count, PACK, ADD)
    if sink.relu:
        for_strips(leaves, sink, box, block, RECTIFY, NULL)
    if sink.measures:
        for_strips(leaves, sink, box, block, MEASURE, moments)
    part = field_at(&sink.field, box.start)
    move(leaves, &part, block, box.count, UNPACK, mode)
