"""Reads boxes of an image, with any work that is fused into the reading.

    fetch           copies a box as it is, or through the gradient of a normalisation, which so is never stored
    fetch_padded    copies a box that reaches into a border
    sum_channels    adds up each channel of a box, for the gradient of a bias

Work that needs the values as reals halves its box until the parts fit a stage, a small buffer that stays in the cache.
"""

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport is_smooth
from convgrad._cpu.kernels.simd cimport DEVIATION_GAIN, OFFSET, WRITE, Row, RowKernel
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, round_up
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at, inside_of
from convgrad._cpu.tensor.loops cimport Loop, Loops, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.prefetch cimport prefetch_box
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, HEIGHT, PACK, PLANAR, WIDTH, array_at, is_planar, lay_out,
    move, offset_of, pixels_of, real_array, volume_of,
)


# Inlined into a recursive caller, a stage's variables would stand on the stack once per level.
cdef extern from *:
    ctypedef void noinline_void "__attribute__((noinline)) void"

cdef enum:
    # The pixels that are summed as reals before they go to a float64 total. A plane's are spread over the lanes.
    MAX_SUMMED_PIXELS = 64
    MAX_SUMMED_PLANAR_PIXELS = 1024

# What each of a thread's stages is for.
cdef enum:
    DY_STAGE = 0  # and the result, which replaces it
    CONV_STAGE = 1
    RESIDUAL_STAGE = 2

# The operands of run_row_kernel's loops. The mask's steps are in bits, and the others' in bytes.
cdef enum:
    OF_MASK = 0
    OF_OUT = 1
    OF_DY = 2
    OF_CONV = 3
    OF_COEFFICIENTS = 4


cdef inline Strided stage_array(const Simd* simd, Staging* stage, const int64_t* count, bint planar) noexcept nogil:
    # Lays out a box of reals in a stage.
    cdef Strided array = real_array(simd, stage.bytes + (-<size_t>stage.bytes) % CACHE_LINE)
    lay_out(&array, PLANAR if planar else CHANNELS_ADJACENT, count, 1)
    return array


cdef inline int outermost_pixel_axis(const int64_t* count) noexcept nogil:
    return BATCH if count[BATCH] > 1 else DEPTH if count[DEPTH] > 1 else HEIGHT if count[HEIGHT] > 1 else WIDTH


cdef int axis_to_halve(const Simd* simd, const int64_t* count, bint planar) noexcept nogil:
    # The axis along which to halve a box that is too large for a stage, or -1 if it fits. That is its outermost, except
    # that a vector's worth of planes stay together, since they may be transposed next.
    if volume_of(count) * simd.real_bytes <= STAGE_BYTES:
        return -1
    if pixels_of(count) == 1 or (planar and count[BATCH] == 1 and count[GROUP] * count[CHANNEL] > simd.lanes):
        return GROUP if count[GROUP] > 1 else CHANNEL
    return outermost_pixel_axis(count)


cdef Box halve_box(const Simd* simd, Box* box, int axis) noexcept nogil:
    # Leaves the first half in `box`, rounded up to whole vectors if it can be, and returns the second.
    require(box.count[axis] > 1)
    cdef Box second = box[0]
    cdef int64_t half = box.count[axis] // 2
    if box.count[axis] > simd.lanes:
        half = round_up(half, simd.lanes)
    box.count[axis] = half
    second.start[axis] += half
    second.count[axis] -= half
    return second


cdef bint is_adjacent_like(const Strided* array, const Strided* packed, const Strided* conv,
                           const int64_t* count) noexcept nogil:
    # Whether a row kernel can use `array` in place: it holds reals, adjacent wherever the saved convolution's are.
    cdef int axis
    for axis in range(AXES):
        if count[axis] > 1 and conv.step[axis] == conv.itemsize and array.step[axis] != packed.itemsize:
            return False
    return array.kind == packed.kind


cdef inline bint reads_conv(const NormGrad* norm) noexcept nogil:
    # With frozen statistics and a mask, the gradient does not depend on the saved convolution's values.
    return not norm.frozen or is_smooth(norm.activation.kind)


cdef inline bint repeats_run(const Loop* outer, const Loop* run, int64_t real_bytes) noexcept nogil:
    # Whether each step of `outer` leads to a run that directly follows the last, and has the same coefficients.
    return (outer.step[OF_MASK] == run.count
            and outer.step[OF_OUT] == outer.step[OF_DY] == run.count * real_bytes
            and outer.step[OF_CONV] == run.count * run.step[OF_CONV]
            and outer.step[OF_COEFFICIENTS] == 0)


cdef void run_row_kernel(const Simd* simd, RowKernel kernel, Row* row, const NormGrad* norm, const char** coefficients,
                         const Box* box, const Strided* out, const Strided* dy, const Strided* conv,
                         const char* residual) noexcept nogil:
    # Runs a row kernel over a box, in the saved convolution's memory order, which is the mask's. The three arrays point
    # at the box's first element, and `residual` is NULL or laid out as `out` is. The caller has set `row.activation`.
    cdef int64_t size = simd.real_bytes
    cdef Loops loops
    cdef Loop* loop
    cdef int axis, which
    begin_loops(&loops)
    for axis in range(AXES - 1, -1, -1):
        loop = add_loop(&loops, box.count[axis], norm.conv.step[axis] // norm.conv.itemsize, out.step[axis])
        loop.step[OF_DY] = dy.step[axis]
        loop.step[OF_CONV] = conv.step[axis] if reads_conv(norm) else 0
        loop.step[OF_COEFFICIENTS] = size if axis == CHANNEL else size * norm.channels if axis == GROUP else 0
    merge_loops(&loops)

    # A run is the innermost loop if its elements are adjacent, and otherwise a single element.
    cdef Loop run = take_loop(&loops, 0 if loops.rank and loops.nest[0].step[OF_MASK] == 1 else -1)
    row.mask, row.count, row.mode = norm.mask, run.count, WRITE
    row.per_element = run.step[OF_COEFFICIENTS] != 0
    row.extra_runs = 0
    if row.per_element and loops.rank and repeats_run(&loops.nest[0], &run, size):
        row.extra_runs = take_loop(&loops, 0).count - 1  # pixels of a few channels are too short for a call each

    cdef int64_t first_bit = offset_of(&norm.conv, box.start) // norm.conv.itemsize
    cdef int64_t first_coefficient = (box.start[GROUP] * norm.channels + box.start[CHANNEL]) * size
    while True:
        row.first_bit = first_bit + loops.offset[OF_MASK]
        row.out = out.data + loops.offset[OF_OUT]
        row.dy = dy.data + loops.offset[OF_DY]
        row.x = conv.data + loops.offset[OF_CONV]
        row.residual = residual + loops.offset[OF_OUT] if residual else NULL
        for which in range(COEFFICIENTS):
            row.coefficients[which] = coefficients[which] + first_coefficient + loops.offset[OF_COEFFICIENTS]
        if norm.frozen:
            row.coefficients[<int>DEVIATION_GAIN] = row.coefficients[<int>OFFSET] = NULL
        kernel(row)
        if not advance(&loops):
            break


cdef const char* stage_residual(const Simd* simd, const NormGrad* norm, const Box* box, Staging* stage) noexcept nogil:
    # Copies the box's residual into a stage, normalises it there if it is the other branch's, and returns it.
    cdef Strided staged = stage_array(simd, stage, box.count, is_planar(&norm.conv))
    cdef Strided part = array_at(&norm.residual, box.start)
    cdef Row row
    move(simd, &part, &staged, box.count, PACK, WRITE)
    if norm.sibling:
        row.activation.kind = CONVGRAD_ACT_NONE
        run_row_kernel(simd, simd.normalize, &row, norm, <const char**>norm.sibling.coefficients, box, &staged,
                       &staged, &staged, NULL)
    return staged.data


cdef noinline_void fetch_norm_grad(const Simd* simd, const Source* source, const Box* box, const Strided* packed,
                                   Staging* stages) noexcept nogil:
    # `fetch` through a norm, for a box that fits a stage. An operand is staged only if it cannot be used in place.
    cdef const NormGrad* norm = source.norm
    cdef bint planar = is_planar(&norm.conv)
    cdef Strided staged = stage_array(simd, &stages[DY_STAGE], box.count, planar)
    cdef Strided dy = array_at(&source.array, box.start)
    cdef Strided conv = array_at(&norm.conv, box.start)
    cdef const char* residual = NULL
    if norm.residual.data:
        residual = stage_residual(simd, norm, box, &stages[RESIDUAL_STAGE])
    cdef Strided widened
    cdef bint writes_in_place = not residual and is_adjacent_like(packed, packed, &norm.conv, box.count)
    cdef Strided out = packed[0] if writes_in_place else staged
    cdef Row row
    if not is_adjacent_like(&dy, packed, &norm.conv, box.count):
        move(simd, &dy, &staged, box.count, PACK, WRITE)
        dy = staged
    if conv.kind != packed.kind and reads_conv(norm):
        widened = stage_array(simd, &stages[CONV_STAGE], box.count, planar)
        move(simd, &conv, &widened, box.count, PACK, WRITE)
        conv = widened
    row.activation = norm.activation
    run_row_kernel(simd, simd.norm_grad, &row, norm, <const char**>norm.coefficients, box, &out, &dy, &conv, residual)
    if out.data != packed.data:
        move(simd, &staged, packed, box.count, PACK, WRITE)


cdef void fetch(const Simd* simd, const Source* source, const Box* box, const Strided* packed,
                Staging* stages) noexcept nogil:
    # Copies a box of the source to `packed`, which points at the place of the box's first element.
    require(not source.norm or stages != NULL)
    cdef Strided part
    cdef Box first, second
    if not source.norm:
        part = array_at(&source.array, box.start)
        move(simd, &part, packed, box.count, PACK, WRITE)
        return
    cdef int axis = axis_to_halve(simd, box.count, is_planar(&source.norm.conv))
    if axis < 0:
        fetch_norm_grad(simd, source, box, packed, stages)
        return
    first, part = box[0], packed[0]
    second = halve_box(simd, &first, axis)
    part.data += first.count[axis] * part.step[axis]
    fetch(simd, source, &first, packed, stages)
    fetch(simd, source, &second, &part, stages)


cdef void fetch_along(const Simd* simd, const Border* border, int axis, const Box* box, const int64_t* spacing,
                      Strided cells, Strided packed, int64_t* count) noexcept nogil:
    # Copies the box one CellRun of `axis` at a time. The runs of the axes before it are already chosen: both arrays
    # point at their start, and `count` has their lengths.
    cdef Strided part = cells
    cdef CellRun run
    cdef int64_t done = 0
    while done < box.count[axis]:
        run = cell_run_at(border, axis - DEPTH, box.start[axis] + done * spacing[axis - DEPTH], spacing[axis - DEPTH],
                          box.count[axis] - done)
        part.data, part.step[axis] = cells.data + run.first * cells.step[axis], run.step * cells.step[axis]
        count[axis] = run.count
        if axis == WIDTH:
            move(simd, &part, &packed, count, PACK, WRITE)
        else:
            fetch_along(simd, border, axis + 1, box, spacing, part, packed, count)
        packed.data += run.count * packed.step[axis]
        done += run.count


cdef void fetch_padded(const Simd* simd, const Source* source, const Box* box, const int64_t* spacing,
                       const Strided* packed) noexcept nogil:
    # `fetch` for a source with a border. Along each spatial axis, the box's positions lie `spacing` apart.
    require(source.border != NULL and source.norm == NULL)
    cdef Box corner = box[0]
    corner.start[DEPTH] = corner.start[HEIGHT] = corner.start[WIDTH] = 0
    fetch_along(simd, source.border, DEPTH, box, spacing, array_at(&source.array, corner.start), packed[0],
                corner.count)


cdef void prefetch_source(PrefetchQueue* queue, const Source* source, const Box* box) noexcept nogil:
    # Queues what fetching the box will read, but for its padding.
    cdef Box inside = inside_of(source.border, box)
    prefetch_box(queue, &source.array, &inside)
    if source.norm and reads_conv(source.norm):
        prefetch_box(queue, &source.norm.conv, box)


cdef noinline_void sum_stage(const Simd* simd, const Strided* array, const Box* box, double* totals, int64_t channels,
                             Staging* stage) noexcept nogil:
    # sum_channels for a box that fits a stage.
    cdef bint planar = is_planar(array)
    cdef Strided packed = stage_array(simd, stage, box.count, planar)
    cdef Strided part = array_at(array, box.start)
    cdef int64_t pixels = pixels_of(box.count)
    cdef int64_t groups = box.count[GROUP]
    cdef int64_t columns = box.count[CHANNEL]
    cdef int64_t group, channel
    cdef char* values
    move(simd, &part, &packed, box.count, PACK, WRITE)
    totals += box.start[GROUP] * channels + box.start[CHANNEL]
    if columns == channels:  # the groups are whole, so their channels are one range
        groups, columns = 1, groups * columns
    for group in range(groups):
        values = packed.data + group * packed.step[GROUP]
        if planar:
            for channel in range(columns):
                totals[group * channels + channel] += simd.sum_row(values + channel * packed.step[CHANNEL], pixels)
        else:
            simd.sum_columns(totals + group * channels, values, packed.step[WIDTH], pixels, columns)


cdef void sum_channels(const Simd* simd, const Strided* array, const Box* box, double* totals, int64_t channels,
                       Staging* stage) noexcept nogil:
    # totals[group * channels + channel] += the sum over the box's pixels
    cdef Box first, second
    if volume_of(box.count) <= 0:
        return
    # The pixels are halved first, and with no regard to the channels. A box's channels depend on the number of threads,
    # and the order of a sum must not.
    cdef int axis = -1
    if pixels_of(box.count) > (MAX_SUMMED_PLANAR_PIXELS if is_planar(array) else MAX_SUMMED_PIXELS):
        axis = outermost_pixel_axis(box.count)
    elif volume_of(box.count) * simd.real_bytes > STAGE_BYTES:
        axis = GROUP if box.count[GROUP] > 1 else CHANNEL
    if axis < 0:
        sum_stage(simd, array, box, totals, channels, stage)
        return
    first = box[0]
    second = halve_box(simd, &first, axis)
    sum_channels(simd, array, &first, totals, channels, stage)
    sum_channels(simd, array, &second, totals, channels, stage)
