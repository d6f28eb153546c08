"""What it costs, in cycles of one core, to move images into the order of a variant's lanes and back.

With few channels, or with cells that few windows read, this takes longer than the products, and decides among the plain
sums. The cases are those of kernels/moves.h: a move copies runs, transposes squares, or goes element by element.
"""

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.job cimport Job
from convgrad._cpu.conv.plan cimport begin_footprint, output_pixels
from convgrad._cpu.conv.roofline cimport result_length, result_pixels, summed_pixels
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div, gcd
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint, fit_blocks, whole_block
from convgrad._cpu.tensor.pack cimport Pack, pack_length, shape_pack
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport BATCH, CHANNELS_ADJACENT, DEPTH, PLANAR, WIDTH, is_planar

cdef enum:
    MIN_TRANSPOSED_ROWS = 3  # fewer are gathered
    MAX_SHUFFLED_SPACING = 2  # up to which pixels are picked from whole vectors


cdef double run_cycles(const Plan* plan, int64_t length, bint is_adjacent) noexcept nogil:
    # For each element of a run that is copied.
    cdef double start = plan.tuning.run_start_cycles / length
    if is_adjacent:
        return start + plan.tuning.copy_cycles * ceil_div(length, plan.simd.lanes) / length
    return start + plan.tuning.gather_cycles


cdef double element_cycles(const Plan* plan, const Strided* image, Piece piece) noexcept nogil:
    # For each element of a piece. `columns` are adjacent in scratch, and `rows` in the image.
    cdef int64_t lanes = plan.simd.lanes
    cdef bint planar = is_planar(image)
    cdef int64_t columns = (piece.width if piece.order == PLANAR else
                            piece.channels if piece.order == CHANNELS_ADJACENT else piece.groups)
    cdef int64_t rows = piece.width if planar else piece.channels
    if piece.order == CHANNELS_ADJACENT and piece.channels == 1:
        return run_cycles(plan, piece.width, False)
    if piece.order == PLANAR and planar:
        return run_cycles(plan, columns, piece.spacing <= MAX_SHUFFLED_SPACING)
    if piece.order == PLANAR:
        rows *= piece.groups
    elif not planar and (piece.order == CHANNELS_ADJACENT or piece.channels == 1):
        return run_cycles(plan, columns, True)
    if rows < MIN_TRANSPOSED_ROWS or (planar and piece.spacing > 1):
        return run_cycles(plan, columns, False)
    cdef double whole_squares = (rows // lanes) * (columns // lanes)
    cdef double partial_squares = ceil_div(rows, lanes) * ceil_div(columns, lanes) - whole_squares
    return (whole_squares * plan.tuning.transpose_cycles
            + partial_squares * plan.tuning.partial_transpose_cycles) * lanes / rows / columns


cdef double part_of_pixel_cycles(const Plan* plan, int64_t channels, int64_t all_channels) noexcept nogil:
    # For each element, where an image with channels last is gone through a few of its channels at a time.
    cdef int64_t line_channels = CACHE_LINE // plan.simd.real_bytes
    if channels >= all_channels or channels > line_channels:
        return 0
    return plan.tuning.shared_line_cycles / channels


cdef inline double share_inside(const Axis* conv, bint backward) noexcept nogil:
    # Of the cells that all packs span along an axis, those that are not padding.
    cdef double reach = <double>(conv.kernel - 1) * conv.dilation
    if backward:
        return conv.output / max(<double>conv.output, (conv.input + reach) / conv.stride)
    return min(conv.input / ((conv.output - 1.0) * conv.stride + reach + 1), 1.0)


cdef double pack_cycles(const Plan* plan, Packing packing) noexcept nogil:
    # It cuts the image into blocks as the variant would, since each block packs its halo again.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef const Source* source = &plan.job.dy if packing.backward else &plan.job.x
    cdef int64_t channels = plan.job.geometry.out_channels if packing.backward else plan.job.geometry.in_channels
    cdef int64_t size[3]
    cdef Footprint footprint
    cdef Blocking blocks
    cdef Pack pack
    cdef int axis
    begin_footprint(plan, packing.backward, &footprint, size)
    if size[0] * size[1] * size[2] == 0:
        return 0
    whole_block(&blocks, plan.job.geometry.batch, size, [1, 1, 1])
    footprint.per_source = packing.channels * packing.groups * plan.simd.real_bytes
    footprint.per_output, footprint.cache_share = packing.outs * packing.groups * plan.simd.real_bytes, 1
    fit_blocks(&blocks, &footprint, packing.l2_share * cache_size(2))
    shape_pack(&pack, axes, packing.backward, packing.unit_steps, blocks.extent)

    cdef double segments = <double>blocks.size[BATCH] / blocks.extent[BATCH]  # of all blocks
    cdef double segment_cells = blocks.extent[BATCH]
    cdef double inside = 1
    for axis in range(3):
        segments *= <double>pack.axis[axis].segments * size[axis] / blocks.extent[DEPTH + axis]
        segment_cells *= pack_length(&pack, axis, blocks.extent[DEPTH + axis])
        inside *= share_inside(&axes[axis], packing.backward)
    cdef Piece piece = Piece(packing.order, packing.groups, packing.channels,
                             pack_length(&pack, 2, blocks.extent[WIDTH]), pack.axis[2].spacing)
    cdef double cell_cycles = inside * element_cycles(plan, &source.array, piece)
    if not is_planar(&source.array):
        cell_cycles += inside * part_of_pixel_cycles(plan, packing.channels, channels)
    if inside < 1:
        cell_cycles += plan.tuning.copy_cycles / plan.simd.lanes  # to clear the padding
    return segments * channels * (
        segment_cells * cell_cycles + plan.tuning.move_start_cycles / (packing.channels * packing.groups))


cdef double in_place_cycles(const Plan* plan) noexcept nogil:
    # To fetch the cells of a source that is not packed.
    cdef const Axis* conv
    cdef double cells = plan.job.geometry.batch
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        cells *= conv.output if plan.pack.backward else min(
            <double>ceil_div(conv.input, gcd(conv.stride, conv.dilation)), <double>conv.output * conv.kernel)
    return cells * plan.ins * plan.simd.real_bytes / CACHE_LINE * plan.tuning.fetch_cycles


cdef double shared_line_cycles(const Plan* plan) noexcept nogil:
    # A variant that takes one group at a time goes through an image with channels last once for each.
    cdef const Job* job = plan.job
    cdef const Geometry* shape = &job.geometry
    cdef int64_t line_channels = CACHE_LINE // plan.simd.real_bytes
    cdef double lines = 0
    if shape.groups > 1 and not is_planar(&job.output.array if plan.pack.backward else &job.x.array):
        lines += summed_pixels(plan, True) * ceil_div(shape.in_channels, line_channels)
    if shape.groups > 1 and not is_planar(&job.dy.array if job.backward else &job.output.array):
        lines += output_pixels(plan) * ceil_div(shape.out_channels, line_channels)
    return lines * plan.tuning.shared_line_cycles


cdef double other_image_cycles(const Plan* plan, Order order, int64_t groups) noexcept nogil:
    cdef Piece piece = Piece(order, groups, plan.outs, max(result_length(plan, 2), 1), 1)
    return result_pixels(plan) * plan.outs * element_cycles(plan, other_image(plan), piece)
