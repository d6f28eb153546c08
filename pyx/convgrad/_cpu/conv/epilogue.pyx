"""Runs an epilogue over one block.

The SIMD kernels take elements that are adjacent in memory, so a block is walked in bands of channels:

    planar block: a band is one channel,        interleaved block: a band is a run of adjacent channels,
    and a row is a run of its pixels            and a row is those channels of one pixel

    channel 0  p0 p1 p2 p3 ...  <- band         pixel 0  c0 c1 c2 c3 | c4 c5 c6 c7
    channel 1  p0 p1 p2 p3 ...  <- band         pixel 1  c0 c1 c2 c3 | c4 c5 c6 c7
                                                           band         band

One walk reads the sums and the added image, and writes the output. An image in another order or type than the block's
takes a move of its own.
"""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._cpu.elementwise.moments cimport Samples, merge_measured
from convgrad._cpu.kernels.simd cimport ADD, BIAS, GAIN, STREAM, WRITE, EpilogueRows, RoundKernel
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE
from convgrad._cpu.tensor.loops cimport Loop, Loops, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, PACK, UNPACK, WIDTH, array_at, move, real_kind,
)

# These bound the arrays on a worker's stack.
cdef enum:
    MEASURED_CHANNELS = 256  # in a band
    GATHERED_CHANNELS = 64  # in a band whose channels are not consecutive, so that their coefficients are gathered

cdef enum:
    MEASURED_TERMS = 256  # that one lane adds up in reals, before they are merged in float64

# The images of a walk, which are the operands of its loops.
cdef enum:
    SUMS
    TARGET
    ADDED
    IMAGES

# One walk over a block.
cdef struct Walk:
    const Epilogue* epilogue
    const Strided* images[IMAGES]  # each at the block's first element; the added one is NULL if there is none
    Mode mode  # of the target
    Moments* moments  # NULL, unless it measures the sums and writes nothing

cdef struct Band:
    char* data[IMAGES]  # its first element in each
    int64_t first_channel  # counted over all groups
    int64_t channel_spacing  # 1, or a group's channels where it is the groups that are adjacent
    int64_t channels
    bint is_planar
    Loop line  # the innermost pixels, which lie evenly spaced
    Loop rows  # of a call of the epilogue's kernel
    Loops others  # the other pixel axes


cdef inline int adjacent_axis(const Strided* sums) noexcept nogil:
    # The one along which a row runs.
    return WIDTH if sums.step[WIDTH] == sums.itemsize else GROUP if sums.step[GROUP] == sums.itemsize else CHANNEL


cdef inline bint has_rows_of(const Strided* image, const Strided* sums) noexcept nogil:
    # Whether the SIMD kernel can take the image along with the sums.
    return image.kind == sums.kind and image.step[adjacent_axis(sums)] == sums.itemsize


cdef void transform_band(const Simd* simd, const Walk* walk, Band* band) noexcept nogil:
    cdef double gathered[FORWARD_COEFFICIENTS][GATHERED_CHANNELS]
    cdef int64_t size = simd.real_bytes
    cdef int64_t channel
    cdef const char* values
    cdef int which
    cdef EpilogueRows rows
    for which in range(FORWARD_COEFFICIENTS):
        rows.coefficients[which] = NULL
        if not walk.epilogue.coefficients[which]:
            continue
        rows.coefficients[which] = values = walk.epilogue.coefficients[which] + band.first_channel * size
        if band.channel_spacing > 1:
            for channel in range(band.channels):
                memcpy(<char*>gathered[which] + channel * size, values + channel * band.channel_spacing * size, size)
            rows.coefficients[which] = <char*>gathered[which]
    rows.activation, rows.per_element = walk.epilogue.activation, not band.is_planar
    rows.rows, rows.count = band.rows.count, band.line.count if band.is_planar else band.channels
    rows.sums_pitch, rows.out_pitch = band.rows.step[SUMS], band.rows.step[TARGET]
    rows.added_pitch = band.rows.step[ADDED]
    cdef bint has_whole_lines
    while True:
        rows.sums = band.data[SUMS] + band.others.offset[SUMS]
        rows.out = band.data[TARGET] + band.others.offset[TARGET]
        rows.added = band.data[ADDED] + band.others.offset[ADDED] if walk.images[ADDED] else NULL
        has_whole_lines = (<uintptr_t>rows.out | rows.out_pitch | rows.count * size) % CACHE_LINE == 0
        rows.mode = WRITE if walk.mode == STREAM and not has_whole_lines else walk.mode
        simd.epilogue(&rows)
        if not advance(&band.others):
            return


cdef void measure_band(const Simd* simd, const Walk* walk, Band* band) noexcept nogil:
    cdef double means[MEASURED_CHANNELS]
    cdef double squares[MEASURED_CHANNELS]
    cdef RoundKernel round_as_stored = simd.round[<int>walk.epilogue.stored_kind]
    cdef int64_t max_pixels = MEASURED_TERMS * (simd.lanes if band.is_planar else 1)
    cdef int64_t pitch = band.line.step[SUMS]
    cdef int64_t first, pixels, pixel, channel
    cdef char* values
    while True:
        first = 0
        while first < band.line.count:
            pixels = min(max_pixels, band.line.count - first)
            values = band.data[SUMS] + band.others.offset[SUMS] + first * pitch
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
                               squares[channel], walk.epilogue.eps)
            first += pixels
        if not advance(&band.others):
            return


cdef void find_lines(Band* band, const Walk* walk, const Box* box) noexcept nogil:
    # The loops over a band's pixels, which are the same for all bands of a block.
    cdef const Strided* sums = walk.images[SUMS]
    cdef Loop* loop
    cdef int axis
    cdef int[4] pixel_axes = [DEPTH, HEIGHT, WIDTH, BATCH]
    begin_loops(&band.others)
    for axis in pixel_axes:
        loop = add_loop(&band.others, box.count[axis], sums.step[axis], walk.images[TARGET].step[axis])
        loop.step[ADDED] = walk.images[ADDED].step[axis] if walk.images[ADDED] else 0
    merge_loops(&band.others)
    # A planar block that is one pixel wide has no adjacent pixels, so each is a line of its own.
    cdef const Loop* innermost = &band.others.nest[0]
    cdef bint has_no_line = band.is_planar and not (
        innermost.step[SUMS] == innermost.step[TARGET] == sums.itemsize
        and (innermost.step[ADDED] == sums.itemsize or not walk.images[ADDED]))
    band.rows = band.line = take_loop(&band.others, -1 if has_no_line else 0)
    if band.is_planar and not walk.moments:
        band.rows = take_loop(&band.others, 0)


cdef void walk_bands(const Simd* simd, const Walk* walk, const Box* box, int64_t group_channels) noexcept nogil:
    cdef const Strided* sums = walk.images[SUMS]
    cdef Band band
    band.is_planar = adjacent_axis(sums) == WIDTH
    # A band runs along the `inner` of the two channel axes.
    cdef int inner = CHANNEL if band.is_planar else adjacent_axis(sums)
    cdef int outer = CHANNEL if inner == GROUP else GROUP
    cdef int64_t spacing[AXES]
    cdef int64_t index, first
    cdef const Strided* image
    cdef int which
    require(sums.kind == real_kind(simd))
    require(band.is_planar or sums.step[inner] == sums.itemsize or box.count[inner] == 1)
    spacing[GROUP], spacing[CHANNEL] = group_channels, 1
    band.channel_spacing = spacing[inner]
    cdef int64_t widest = (1 if band.is_planar else GATHERED_CHANNELS if band.channel_spacing > 1
                           else MEASURED_CHANNELS if walk.moments else box.count[inner])
    find_lines(&band, walk, box)
    for index in range(box.count[outer]):
        first = 0
        while first < box.count[inner]:
            band.channels = min(box.count[inner] - first, widest)
            for which in range(IMAGES):
                image = walk.images[which]
                band.data[which] = image.data + index * image.step[outer] + first * image.step[inner] if image else NULL
            band.first_channel = ((box.start[outer] + index) * spacing[outer]
                                  + (box.start[inner] + first) * spacing[inner])
            (measure_band if walk.moments else transform_band)(simd, walk, &band)
            first += band.channels


cdef inline Walk walk_in_place(const Epilogue* epilogue, const Strided* sums) noexcept nogil:
    cdef Walk walk
    walk.epilogue, walk.mode, walk.moments = epilogue, WRITE, NULL
    walk.images[SUMS], walk.images[TARGET], walk.images[ADDED] = sums, sums, NULL
    return walk


cdef void measure_block(const Simd* simd, const Epilogue* epilogue, const Box* box, int64_t group_channels,
                        const Strided* sums, Moments* moments) noexcept nogil:
    require(moments != NULL)
    cdef Walk walk = walk_in_place(epilogue, sums)
    walk.moments = moments
    walk_bands(simd, &walk, box, group_channels)


cdef void store_through_epilogue(const Simd* simd, const Epilogue* epilogue, const Box* box, int64_t group_channels,
                                 const Strided* sums, const Strided* target, Mode mode) noexcept nogil:
    cdef Epilogue steps = epilogue[0]  # those that are still to run
    cdef Walk walk = walk_in_place(&steps, sums)
    cdef Strided added
    if epilogue.added.data:
        added = array_at(&epilogue.added, box.start)
        if has_rows_of(&added, sums):
            walk.images[ADDED] = &added
        else:  # the steps before the sum get a walk of their own
            steps.activation.kind = CONVGRAD_ACT_NONE
            if steps.coefficients[<int>BIAS]:
                walk_bands(simd, &walk, box, group_channels)
            move(simd, &added, sums, box.count, PACK, ADD)
            steps.coefficients[<int>GAIN] = steps.coefficients[<int>BIAS] = steps.added.data = NULL
            steps.activation, steps.has_coefficients = epilogue.activation, False
    if changes_sums(&steps):
        if has_rows_of(target, sums):
            walk.images[TARGET], walk.mode = target, mode
        walk_bands(simd, &walk, box, group_channels)
    if walk.images[TARGET].data != target.data:
        move(simd, target, sums, box.count, UNPACK, mode)
