"""Stores a finished block, applying bias, batch norm and an activation or taking statistics while it is in cache."""

from libc.string cimport memcpy

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._cpu.elementwise.moments cimport Samples, merge_measured
from convgrad._cpu.kernels.simd cimport ADD, WRITE, RoundKernel, Row, RowKernel
from convgrad._cpu.tensor.loops cimport Loop, Loops, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, DEPTH, GROUP, PACK, UNPACK, WIDTH, array_at, move

cdef enum:
    BAND_CHANNELS = 256
    GATHERED_CHANNELS = 64  # in a band whose channels are not consecutive
    BAND_ROWS = 256

cdef enum Step:
    NORMALIZE
    ACTIVATE
    MEASURE

# One channel of a planar block, or a run of adjacent ones of an interleaved block.
cdef struct Band:
    char* data
    int64_t first, spacing, count  # channel numbers
    bint planar
    Loops lines
    Loop line  # the pixels that lie evenly spaced


cdef void apply_to_band(RowKernel kernel, Row* row, Band* band, int64_t itemsize) noexcept nogil:
    cdef int64_t rows = 1 if band.planar else band.line.count  # in a line
    cdef int64_t index
    row.residual, row.mask, row.mode, row.each, row.more = NULL, NULL, WRITE, not band.planar, 0
    row.count = band.line.count if band.planar else band.count
    if row.each and band.line.step[0] == band.count * itemsize:
        row.more, rows = rows - 1, 1
    while True:
        for index in range(rows):
            row.x = row.out = band.data + band.lines.offset[0] + index * band.line.step[0]
            kernel(row)
        if not advance(&band.lines):
            return


cdef void normalize_band(const Simd* simd, const Output* output, Band* band) noexcept nogil:
    cdef double gathered[3][GATHERED_CHANNELS]
    cdef int64_t size = simd.real_bytes
    cdef int64_t channel
    cdef int which
    cdef Row row
    for which in range(3):
        row.coefficients[which] = output.coefficients[which] + band.first * size
        if band.spacing > 1:
            for channel in range(band.count):
                memcpy(<char*>gathered[which] + channel * size, row.coefficients[which] + channel * band.spacing * size,
                       size)
            row.coefficients[which] = <char*>gathered[which]
    row.activation = output.activation
    if output.residual.data:  # which is added first
        row.activation.kind = CONVGRAD_ACT_NONE
    apply_to_band(simd.normalize, &row, band, size)


cdef void measure_band(const Simd* simd, const Output* output, Band* band, Moments* moments) noexcept nogil:
    cdef double means[BAND_CHANNELS]
    cdef double squares[BAND_CHANNELS]
    cdef RoundKernel round_as_stored = simd.round[<int>output.array.kind]
    cdef int64_t most = BAND_ROWS * (simd.lanes if band.planar else 1)
    cdef int64_t pitch = band.line.step[0]
    cdef int64_t first, pixels, pixel, channel
    cdef char* values
    while True:
        first = 0
        while first < band.line.count:
            pixels = min(most, band.line.count - first)
            values = band.data + band.lines.offset[0] + first * pitch
            if band.planar:
                if round_as_stored:
                    round_as_stored(values, pixels)
                simd.row_moments(means, squares, values, pixels)
            else:
                if round_as_stored:
                    for pixel in range(pixels):
                        round_as_stored(values + pixel * pitch, band.count)
                simd.column_moments(means, squares, values, pitch, pixels, band.count)
            for channel in range(band.count):
                merge_measured(simd, &moments[band.first + channel * band.spacing],
                               Samples(values + channel * simd.real_bytes, pitch, pixels), means[channel],
                               squares[channel], output.eps)
            first += pixels
        if not advance(&band.lines):
            return


cdef void for_bands(const Simd* simd, const Output* output, const Box* box, const Strided* block, Step step,
                    Moments* moments) noexcept nogil:
    cdef Band band
    cdef Row row
    cdef int axis
    cdef int inner = GROUP if block.step[GROUP] < block.step[CHANNEL] else CHANNEL
    cdef int outer = GROUP + CHANNEL - inner
    cdef int64_t spacing[AXES]
    cdef int64_t index, first
    spacing[GROUP], spacing[CHANNEL] = output.channels, 1
    band.planar = block.step[WIDTH] == block.itemsize
    band.spacing = spacing[inner]
    cdef int64_t widest = 1 if band.planar else GATHERED_CHANNELS if band.spacing > 1 else BAND_CHANNELS
    begin_loops(&band.lines)
    for axis in range(DEPTH, AXES):
        add_loop(&band.lines, box.count[axis], block.step[axis], 0)
    add_loop(&band.lines, box.count[BATCH], block.step[BATCH], 0)
    merge_loops(&band.lines)
    band.line = take_loop(&band.lines, -1 if band.planar and band.lines.each[0].step[0] != block.itemsize else 0)
    for index in range(box.count[outer]):
        first = 0
        while first < box.count[inner]:
            band.count = min(box.count[inner] - first, widest)
            band.data = block.data + index * block.step[outer] + first * block.step[inner]
            band.first = (box.start[outer] + index) * spacing[outer] + (box.start[inner] + first) * spacing[inner]
            if step == MEASURE:
                measure_band(simd, output, &band, moments)
            elif step == NORMALIZE:
                normalize_band(simd, output, &band)
            else:
                row.activation = output.activation
                apply_to_band(simd.activate, &row, &band, simd.real_bytes)
            first += band.count


cdef void deliver(const Simd* simd, const Output* output, const Box* box, const Strided* block, Mode mode,
                  Moments* moments) noexcept nogil:
    cdef Strided part
    if output.normalizes:
        for_bands(simd, output, box, block, NORMALIZE, NULL)
    if output.residual.data:
        part = array_at(&output.residual, box.start)
        move(simd, &part, block, box.count, PACK, ADD)
        if activates(output):
            for_bands(simd, output, box, block, ACTIVATE, NULL)
    if output.measures:
        for_bands(simd, output, box, block, MEASURE, moments)
    part = array_at(&output.array, box.start)
    move(simd, &part, block, box.count, UNPACK, mode)
