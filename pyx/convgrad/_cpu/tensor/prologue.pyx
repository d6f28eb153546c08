"""Reads boxes of an image: as they are, with a border, through the batch-norm gradient, or into sums per channel."""

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport is_smooth
from convgrad._cpu.kernels.simd cimport OFFSET, TILT, WRITE, Row, RowKernel
from convgrad._cpu.runtime.integers cimport round_up
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at, inside_of
from convgrad._cpu.tensor.loops cimport Loop, Loops, add_loop, advance, begin_loops, merge_loops, take_loop
from convgrad._cpu.tensor.prefetch cimport prefetch_box
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, HEIGHT, PACK, PLANAR, WIDTH, array_at, is_planar, lay_out,
    move, offset_of, pixels_of, real_array, volume_of,
)


# Inlined into a recursive caller, a stage's variables would stand on the stack once per level.
cdef extern from *:
    ctypedef void apart_void "__attribute__((noinline)) void"

cdef enum:
    SUMMED_PIXELS = 64
    SUMMED_ROW = 1024


cdef inline Strided stage_array(const Simd* simd, Staging* stage, const int64_t* count, bint planar) noexcept nogil:
    cdef Strided array = real_array(simd, stage.bytes + (-<size_t>stage.bytes) % 64)
    lay_out(&array, PLANAR if planar else CHANNELS_ADJACENT, count, 1)
    return array


cdef inline int outermost_pixel_axis(const int64_t* count) noexcept nogil:
    return BATCH if count[BATCH] > 1 else DEPTH if count[DEPTH] > 1 else HEIGHT if count[HEIGHT] > 1 else WIDTH


cdef int axis_to_halve(const Simd* simd, const int64_t* count, bint planar) noexcept nogil:
    # The outermost axis of a box too large for a stage, or -1. Planes stay a vector's worth together,
    # since they may be transposed next.
    if volume_of(count) * simd.real_bytes <= STAGE_BYTES:
        return -1
    if pixels_of(count) == 1 or (planar and count[BATCH] == 1 and count[GROUP] * count[CHANNEL] > simd.lanes):
        return GROUP if count[GROUP] > 1 else CHANNEL
    return outermost_pixel_axis(count)


cdef Box split_off(const Simd* simd, Box* box, int axis) noexcept nogil:
    # Leaves the first half in `box` and returns the second.
    cdef Box second = box[0]
    cdef int64_t half = box.count[axis] // 2
    if box.count[axis] > simd.lanes:
        half = round_up(half, simd.lanes)
    box.count[axis] = half
    second.start[axis] += half
    second.count[axis] -= half
    return second


cdef bint runs_with(const Strided* array, const Strided* packed, const Strided* conv,
                    const int64_t* count) noexcept nogil:
    # Whether an array holds reals that are adjacent wherever the saved convolution's are.
    cdef int axis
    for axis in range(AXES):
        if count[axis] > 1 and conv.step[axis] == conv.itemsize and array.step[axis] != packed.itemsize:
            return False
    return array.kind == packed.kind


cdef inline bint reads_conv(const NormGrad* norm) noexcept nogil:
    return not norm.frozen or is_smooth(norm.activation.kind)


cdef void form_rows(const Simd* simd, RowKernel kernel, Row* row, const NormGrad* norm, const char** coefficients,
                    const Box* box, const Strided* out, const Strided* dy, const Strided* conv,
                    const char* residual) noexcept nogil:
    # Rows run in the saved convolution's memory order, which is the mask's. `residual` is laid out as `out` is.
    cdef int64_t size = simd.real_bytes
    cdef Loops loops
    cdef Loop* loop
    cdef int axis, which
    begin_loops(&loops)
    for axis in range(AXES - 1, -1, -1):
        loop = add_loop(&loops, box.count[axis], norm.conv.step[axis] // norm.conv.itemsize, out.step[axis])
        loop.step[2], loop.step[3] = dy.step[axis], conv.step[axis] if reads_conv(norm) else 0
        loop.step[4] = size if axis == CHANNEL else size * norm.channels if axis == GROUP else 0
    merge_loops(&loops)
    cdef Loop run = take_loop(&loops, 0 if loops.rank and loops.each[0].step[0] == 1 else -1)
    cdef int64_t first_bit = offset_of(&norm.conv, box.start) // norm.conv.itemsize
    cdef int64_t first_channel = (box.start[GROUP] * norm.channels + box.start[CHANNEL]) * size
    row.mask, row.count, row.more, row.each, row.mode = norm.mask, run.count, 0, run.step[4] != 0, WRITE
    loop = &loops.each[0]
    if row.each and loops.rank and loop.step[0] == run.count and loop.step[4] == 0 and (
            loop.step[1] == loop.step[2] == run.count * size and loop.step[3] == run.count * run.step[3]):
        row.more = take_loop(&loops, 0).count - 1  # pixels of a few channels are too short for a call each
    while True:
        row.first_bit = first_bit + loops.offset[0]
        row.out, row.dy, row.x = out.data + loops.offset[1], dy.data + loops.offset[2], conv.data + loops.offset[3]
        row.residual = residual + loops.offset[1] if residual else NULL
        for which in range(COEFFICIENTS):
            row.coefficients[which] = coefficients[which] + first_channel + loops.offset[4]
        if norm.frozen:
            row.coefficients[<int>TILT] = row.coefficients[<int>OFFSET] = NULL
        kernel(row)
        if not advance(&loops):
            break


cdef const char* stage_residual(const Simd* simd, const NormGrad* norm, const Box* box, Staging* stage) noexcept nogil:
    cdef Strided staged = stage_array(simd, stage, box.count, is_planar(&norm.conv))
    cdef Strided part = array_at(&norm.residual, box.start)
    cdef Row row
    move(simd, &part, &staged, box.count, PACK, WRITE)
    if norm.sibling:
        row.activation.kind = CONVGRAD_ACT_NONE
        form_rows(simd, simd.normalize, &row, norm, <const char**>norm.sibling.coefficients, box, &staged, &staged,
                  &staged, NULL)
    return staged.data


cdef apart_void fetch_stage(const Simd* simd, const Source* source, const Box* box, const Strided* packed,
                            Staging* stages) noexcept nogil:
    cdef const NormGrad* norm = source.norm
    cdef bint planar = is_planar(&norm.conv)
    cdef Strided staged = stage_array(simd, &stages[0], box.count, planar)
    cdef Strided dy = array_at(&source.array, box.start)
    cdef Strided conv = array_at(&norm.conv, box.start)
    cdef const char* residual = stage_residual(simd, norm, box, &stages[2]) if norm.residual.data else NULL
    cdef Strided widened
    cdef Strided out = packed[0] if not residual and runs_with(packed, packed, &norm.conv, box.count) else staged
    cdef Row row
    if not runs_with(&dy, packed, &norm.conv, box.count):
        move(simd, &dy, &staged, box.count, PACK, WRITE)
        dy = staged
    if conv.kind != packed.kind and reads_conv(norm):
        widened = stage_array(simd, &stages[1], box.count, planar)
        move(simd, &conv, &widened, box.count, PACK, WRITE)
        conv = widened
    row.activation = norm.activation
    form_rows(simd, simd.norm_grad, &row, norm, <const char**>norm.coefficients, box, &out, &dy, &conv, residual)
    if out.data != packed.data:
        move(simd, &staged, packed, box.count, PACK, WRITE)


cdef void fetch(const Simd* simd, const Source* source, const Box* box, const Strided* packed,
                Staging* stages) noexcept nogil:
    # `packed` points at the place of the box's first element. A source with a `norm` needs three stages.
    cdef Strided part
    cdef Box first, second
    if not source.norm:
        part = array_at(&source.array, box.start)
        move(simd, &part, packed, box.count, PACK, WRITE)
        return
    cdef int axis = axis_to_halve(simd, box.count, is_planar(&source.norm.conv))
    if axis < 0:
        fetch_stage(simd, source, box, packed, stages)
        return
    first, part = box[0], packed[0]
    second = split_off(simd, &first, axis)
    part.data += first.count[axis] * part.step[axis]
    fetch(simd, source, &first, packed, stages)
    fetch(simd, source, &second, &part, stages)


cdef void fetch_along(const Simd* simd, const Border* border, int axis, const Box* box, const int64_t* spacing,
                      Strided cells, Strided packed, int64_t* count) noexcept nogil:
    # The axes before this one are settled: the arrays point at their stretches, which have these counts.
    cdef Strided part = cells
    cdef CellRun stretch
    cdef int64_t done = 0
    while done < box.count[axis]:
        stretch = cell_run_at(border, axis - DEPTH, box.start[axis] + done * spacing[axis - DEPTH],
                             spacing[axis - DEPTH], box.count[axis] - done)
        part.data, part.step[axis] = cells.data + stretch.first * cells.step[axis], stretch.step * cells.step[axis]
        count[axis] = stretch.count
        if axis == WIDTH:
            move(simd, &part, &packed, count, PACK, WRITE)
        else:
            fetch_along(simd, border, axis + 1, box, spacing, part, packed, count)
        packed.data += stretch.count * packed.step[axis]
        done += stretch.count


cdef void fetch_padded(const Simd* simd, const Source* source, const Box* box, const int64_t* spacing,
                       const Strided* packed) noexcept nogil:
    # For a source with a border. The box's positions lie `spacing` apart.
    cdef Box corner = box[0]
    corner.start[DEPTH] = corner.start[HEIGHT] = corner.start[WIDTH] = 0
    fetch_along(simd, source.border, DEPTH, box, spacing, array_at(&source.array, corner.start), packed[0],
                corner.count)


cdef void prefetch_source(PrefetchQueue* ahead, const Source* source, const Box* box) noexcept nogil:
    cdef Box inside = inside_of(source.border, box)
    prefetch_box(ahead, &source.array, &inside)
    if source.norm and reads_conv(source.norm):
        prefetch_box(ahead, &source.norm.conv, box)


cdef apart_void sum_stage(const Simd* simd, const Strided* array, const Box* box, double* totals, int64_t channels,
                          Staging* stage) noexcept nogil:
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
    if columns == channels:
        groups, columns = 1, groups * columns
    for group in range(groups):
        values = packed.data + group * packed.step[GROUP]
        if planar:
            for channel in range(columns):
                totals[group * channels + channel] += simd.sum_row(values + channel * packed.step[CHANNEL], pixels)
        else:
            simd.sum_columns(totals + group * channels, values, packed.step[AXES - 1], pixels, columns)


cdef void sum_channels(const Simd* simd, const Strided* array, const Box* box, double* totals, int64_t channels,
                       Staging* stage) noexcept nogil:
    # totals[group * channels + channel] += the sum over the box's pixels
    cdef Box first, second
    if volume_of(box.count) <= 0:
        return
    # The pixels are cut first, and with no regard to the channels, whose number follows the threads.
    cdef int axis = -1
    if pixels_of(box.count) > (SUMMED_ROW if is_planar(array) else SUMMED_PIXELS):
        axis = outermost_pixel_axis(box.count)
    elif volume_of(box.count) * simd.real_bytes > STAGE_BYTES:
        axis = GROUP if box.count[GROUP] > 1 else CHANNEL
    if axis < 0:
        sum_stage(simd, array, box, totals, channels, stage)
        return
    first = box[0]
    second = split_off(simd, &first, axis)
    sum_channels(simd, array, &first, totals, channels, stage)
    sum_channels(simd, array, &second, totals, channels, stage)
