"""Runs the steps of an epilogue over one block.

The row kernels take elements that are adjacent in memory, so a block is walked in bands of channels:

    planar block: a band is one channel,        interleaved block: a band is a run of adjacent channels,
    and a row is a run of its pixels            and a row is those channels of one pixel

    channel 0  p0 p1 p2 p3 ...  <- band         pixel 0  c0 c1 c2 c3 | c4 c5 c6 c7
    channel 1  p0 p1 p2 p3 ...  <- band         pixel 1  c0 c1 c2 c3 | c4 c5 c6 c7
                                                           band         band
"""

from libc.string cimport memcpy

from convgrad._cpu.elementwise.moments cimport Samples, merge_measured
from convgrad._cpu.kernels.simd cimport ADD, BIAS, FORWARD_COEFFICIENTS, WRITE, RoundKernel, Row, RowKernel
from convgrad._cpu.tensor.loops cimport Loop, Loops, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, DEPTH, GROUP, PACK, WIDTH, array_at, move, real_kind

# These bound the arrays on a worker's stack.
cdef enum:
    BAND_CHANNELS = 256
    GATHERED_CHANNELS = 64  # in a band whose channels are not consecutive, so that their coefficients are gathered

cdef enum:
    MEASURED_TERMS = 256  # that one lane adds up in reals, before they are merged in float64

cdef struct Band:
    char* data  # its first element
    int64_t first_channel  # counted over all groups
    int64_t channel_spacing  # 1, or a group's channels where it is the groups that are adjacent
    int64_t channels
    bint is_planar
    Loop line  # the innermost pixels, which lie evenly spaced
    Loops lines  # the other pixel axes

# One walk over a block. A bias or a norm takes the activation after it along, which saves a walk.
cdef struct BlockWalk:
    const Step* step
    Activation activation
    Moments* moments


cdef void run_rows(RowKernel kernel, Row* row, Band* band, int64_t itemsize) noexcept nogil:
    # `row` comes with its coefficients and activation.
    cdef int64_t rows_per_line = 1 if band.is_planar else band.line.count
    cdef int64_t index
    row.residual, row.mask, row.mode, row.per_element, row.extra_runs = NULL, NULL, WRITE, not band.is_planar, 0
    row.count = band.line.count if band.is_planar else band.channels
    if not band.is_planar and band.line.step[0] == band.channels * itemsize:  # no gaps, so one call takes the line
        row.extra_runs, rows_per_line = rows_per_line - 1, 1
    while True:
        for index in range(rows_per_line):
            row.x = row.out = band.data + band.lines.offset[0] + index * band.line.step[0]
            kernel(row)
        if not advance(&band.lines):
            return


cdef void transform_band(const Simd* simd, const BlockWalk* walk, Band* band) noexcept nogil:
    # ADD_BIAS, NORMALIZE or ACTIVATE.
    cdef double gathered[FORWARD_COEFFICIENTS][GATHERED_CHANNELS]
    cdef StepKind kind = walk.step.kind
    cdef int64_t size = simd.real_bytes
    cdef int64_t channel
    cdef const char* values
    cdef int which
    cdef Row row
    for which in range(FORWARD_COEFFICIENTS):
        row.coefficients[which] = NULL
        if not (kind == NORMALIZE or (kind == ADD_BIAS and which == <int>BIAS)):
            continue
        row.coefficients[which] = values = walk.step.coefficients[which] + band.first_channel * size
        if band.channel_spacing > 1:
            for channel in range(band.channels):
                memcpy(<char*>gathered[which] + channel * size, values + channel * band.channel_spacing * size, size)
            row.coefficients[which] = <char*>gathered[which]
    row.activation = walk.activation
    run_rows(simd.normalize if kind == NORMALIZE else simd.add_bias if kind == ADD_BIAS else simd.activate, &row, band,
             size)


cdef void measure_band(const Simd* simd, const BlockWalk* walk, Band* band) noexcept nogil:
    cdef double means[BAND_CHANNELS]
    cdef double squares[BAND_CHANNELS]
    cdef RoundKernel round_as_stored = simd.round[<int>walk.step.stored_kind]
    cdef int64_t max_pixels = MEASURED_TERMS * (simd.lanes if band.is_planar else 1)
    cdef int64_t pitch = band.line.step[0]
    cdef int64_t first, pixels, pixel, channel
    cdef char* values
    while True:
        first = 0
        while first < band.line.count:
            pixels = min(max_pixels, band.line.count - first)
            values = band.data + band.lines.offset[0] + first * pitch
            if band.is_planar:
                if round_as_stored:
                    round_as_stored(values, pixels)
                simd.row_moments(means, squares, values, pixels)
            else:
                if round_as_stored:
                    for pixel in range(pixels):
                        round_as_stored(values + pixel * pitch, band.channels)
                simd.column_moments(means, squares, values, pitch, pixels, band.channels)
            for channel in range(band.channels):
                merge_measured(simd, &walk.moments[band.first_channel + channel * band.channel_spacing],
                               Samples(values + channel * simd.real_bytes, pitch, pixels), means[channel],
                               squares[channel], walk.step.eps)
            first += pixels
        if not advance(&band.lines):
            return


cdef void find_lines(Band* band, const Box* box, const Strided* block) noexcept nogil:
    # The loops over a band's pixels, which are the same for all bands of a block.
    cdef int axis
    begin_loops(&band.lines)
    for axis in range(DEPTH, AXES):
        add_loop(&band.lines, box.count[axis], block.step[axis], 0)
    add_loop(&band.lines, box.count[BATCH], block.step[BATCH], 0)
    merge_loops(&band.lines)
    # A planar block that is one pixel wide has no adjacent pixels, so each is a line of its own.
    cdef bint has_no_line = band.is_planar and band.lines.nest[0].step[0] != block.itemsize
    band.line = take_loop(&band.lines, -1 if has_no_line else 0)


cdef void walk_bands(const Simd* simd, const BlockWalk* walk, const Box* box, const Strided* block,
                     int64_t group_channels) noexcept nogil:
    cdef Band band
    band.is_planar = block.step[WIDTH] == block.itemsize
    # A band runs along the `inner` of the two channel axes.
    cdef int inner = GROUP if block.step[GROUP] == block.itemsize and not band.is_planar else CHANNEL
    cdef int outer = CHANNEL if inner == GROUP else GROUP
    cdef int64_t spacing[AXES]
    cdef int64_t index, first
    require(band.is_planar or block.step[inner] == block.itemsize or box.count[inner] == 1)
    spacing[GROUP], spacing[CHANNEL] = group_channels, 1
    band.channel_spacing = spacing[inner]
    cdef int64_t widest = 1 if band.is_planar else GATHERED_CHANNELS if band.channel_spacing > 1 else BAND_CHANNELS
    find_lines(&band, box, block)
    for index in range(box.count[outer]):
        first = 0
        while first < box.count[inner]:
            band.channels = min(box.count[inner] - first, widest)
            band.data = block.data + index * block.step[outer] + first * block.step[inner]
            band.first_channel = ((box.start[outer] + index) * spacing[outer]
                                  + (box.start[inner] + first) * spacing[inner])
            (measure_band if walk.step.kind == MEASURE else transform_band)(simd, walk, &band)
            first += band.channels


cdef void run_epilogue(const Simd* simd, const Epilogue* epilogue, const Box* box, const Strided* block,
                       int64_t group_channels, Moments* moments) noexcept nogil:
    cdef const Step* step = epilogue.steps
    cdef const Step* end = step + epilogue.count
    cdef Strided added
    cdef BlockWalk walk
    require(block.kind == real_kind(simd))
    require(moments != NULL or not has_step(epilogue, MEASURE))
    while step < end:
        if step.kind == ADD_IMAGE:
            added = array_at(&step.image, box.start)
            move(simd, &added, block, box.count, PACK, ADD)
        else:
            walk = BlockWalk(step, Activation(CONVGRAD_ACT_NONE, 0), moments)
            if step.kind in (ADD_BIAS, NORMALIZE) and step + 1 < end and step[1].kind == ACTIVATE:
                step += 1
            if step.kind == ACTIVATE:
                walk.activation = step.activation
            walk_bands(simd, &walk, box, block, group_channels)
        step += 1
