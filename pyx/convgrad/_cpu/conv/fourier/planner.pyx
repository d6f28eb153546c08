"""Chooses the size of the transforms, and lays out their scratch. Nothing here follows the threads."""

from libc.math cimport INFINITY, log2

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.fourier.state cimport Fourier, cell_count, fourier_of, point_count, twist_bytes
from convgrad._cpu.conv.plan cimport begin_blocks, chunks_of, count_chunks
from convgrad._cpu.runtime.integers cimport carve, ceil_div, clamp, odd_lines, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.tensor.blocking cimport set_parts
from convgrad._cpu.tensor.pack cimport shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, PLANAR, WIDTH, is_planar, lay_out, vector_bytes,
)

cdef enum:
    UNIT = 16  # of the height and the width, so that any vector divides them
    MOST_UNITS = 2048
    MOST_CHOICES = 16  # along an axis
    ROOM = 20 << 20  # and 12 copies of the filter: for the spectra, and one thread's tiles
    PIECES = 64

# Rows of a signal lie end to end. With an odd count of lines in each, a column is spread over the cache's sets.
cdef int64_t[5] SIGNAL_WIDTHS = [48, 80, 144, 240, 400]

# 1 to MOST_UNITS, where they have no prime factor above 5; then 0.
cdef int64_t smooth[128]
for _place, _length in enumerate([n for n in range(1, MOST_UNITS + 1) if pow(30, 11, n) == 0]):
    smooth[_place] = _length

cdef struct Choice:
    int64_t points, tiles
    double levels


cdef inline int64_t result_length(const Plan* plan, int axis) noexcept nogil:
    cdef const Axis* conv = &plan.job.geometry.axis[axis]
    return conv.input if plan.pack.backward else conv.output


cdef int list_choices(const Plan* plan, int axis, int64_t unit, Choice* choices) noexcept nogil:
    # The least multiples of `unit` for each count of tiles, from those that are mostly overlap on.
    cdef int64_t overlap = plan.job.geometry.axis[axis].kernel - 1
    cdef int64_t length = result_length(plan, axis)
    cdef int64_t place = 0
    cdef int64_t points, tiles
    cdef int count = 0
    while smooth[place] and count < MOST_CHOICES and not (count and choices[count - 1].tiles == 1):
        points, place = smooth[place] * unit, place + 1
        if points - overlap < max(min(overlap // 4, ceil_div(length, 2)), 1):
            continue
        tiles = ceil_div(length, points - overlap)
        if count == 0 or tiles < choices[count - 1].tiles and (tiles < 8 or 8 * points > 9 * choices[count - 1].points):
            choices[count] = Choice(points, tiles, log2(points))
            count += 1
    return count


cdef double weigh(const Plan* plan, const Choice* depth, const Choice* height, const Choice* width, double least,
                  int64_t signal_width) noexcept nogil:
    # Takes these tiles if their cycles are under `least`, and returns the lesser.
    cdef Fourier* fourier = fourier_of(plan)
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t[4] tiles = [shape.batch, depth.tiles, height.tiles, width.tiles]
    cdef double points = <double>depth.points * height.points * width.points
    cdef double filters = <double>shape.groups * plan.ins * plan.outs
    cdef double tile_bytes = 2 * points * plan.leaves.real_bytes
    cdef double row = signal_width or width.points
    cdef double column = points / row / depth.points
    cdef int axis, paired = 0
    cdef double room = ROOM + 12 * filters * plan.taps * plan.leaves.real_bytes
    cdef double signal_bytes = 4 * column * vector_bytes(plan.leaves) if signal_width else 0  # to work in, and twists
    if tile_bytes * (3 if plan.for_filter else 2 + filters) + signal_bytes > room:
        return least
    for axis in range(4):
        if <double>ceil_div(tiles[axis], 2) / tiles[axis] < <double>ceil_div(tiles[paired], 2) / tiles[paired]:
            paired = axis
    cdef double blocks = <double>tiles[0] * tiles[1] * tiles[2] * tiles[3] / tiles[paired] * ceil_div(tiles[paired], 2)
    cdef double levels = depth.levels + height.levels + width.levels + plan.tuning.fourier_start_levels
    levels += plan.tuning.fourier_far_levels * min(max(2 * tile_bytes / cache_size(2) - 0.75, 0), 1)
    levels += 0 if is_planar(&plan.source.array) else plan.tuning.fourier_start_levels  # to pick one channel out
    levels += plan.tuning.fourier_row_points * (1 / row + 1 / column)
    levels += min(2 * max(row, column) * vector_bytes(plan.leaves) / cache_size(1), plan.tuning.fourier_far_levels)
    # The filters' own transforms cost half a block each, and on average a thread waits for one more.
    cdef double cycles = ((blocks + 0.5) * filters + 1) / shape.groups * points / plan.leaves.lanes * levels * (
        plan.tuning.fourier_level_cycles)
    if cycles >= least:
        return least
    fourier.points[:] = [depth.points, height.points, width.points]
    for axis in range(3):
        fourier.outputs[axis] = fourier.points[axis] - shape.axis[axis].kernel + 1
    if signal_width:
        fourier.points[:] = [1, width.points // signal_width, signal_width]
    fourier.tiles, fourier.pair_axis = tiles, paired + DEPTH - 1 if paired else BATCH
    fourier.is_signal = signal_width != 0
    return cycles


cdef double choose_tiles(Plan* plan) noexcept nogil:
    # Returns the cycles for a group, or infinity if no tile fits the memory.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef Choice choices[3][MOST_CHOICES]
    cdef Choice single = Choice(1, 1, 0)
    cdef double least = INFINITY
    cdef int64_t signal_width
    cdef int deep, down, across
    if axes[0].kernel == axes[1].kernel == result_length(plan, 0) == result_length(plan, 1) == 1:
        for signal_width in SIGNAL_WIDTHS:
            for across in range(list_choices(plan, 2, UNIT * signal_width, choices[2])):
                least = weigh(plan, &single, &single, &choices[2][across], least, signal_width)
        return least
    cdef int heights = list_choices(plan, 1, UNIT, choices[1]), widths = list_choices(plan, 2, UNIT, choices[2])
    for deep in range(list_choices(plan, 0, 1, choices[0])):
        for down in range(heights):
            for across in range(widths):
                least = weigh(plan, &choices[0][deep], &choices[1][down], &choices[2][across], least, 0)
    return least


cdef void lay_out_tiles(Plan* plan) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t size = plan.leaves.real_bytes
    cdef int64_t longest = max(fourier.points[0], fourier.points[1], fourier.points[2])
    cdef int64_t rows = fourier.points[0] * fourier.points[1]
    cdef int axis
    fourier.pitch = fourier.points[2] * size if fourier.is_signal else odd_lines(fourier.points[2] * size)
    fourier.half_bytes = round_up(rows * fourier.pitch, 64 * size) + 32 * size
    fourier.spectrum_bytes = 2 * point_count(fourier) * size
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, False, plan.blocks.extent)
    plan.pack.layout, plan.pack.is_cleared = plan.block, True
    plan.pack.layout.step[WIDTH], plan.pack.layout.step[HEIGHT] = size, fourier.pitch
    plan.pack.layout.step[DEPTH] = fourier.points[1] * fourier.pitch
    plan.at.pack = carve(&plan.own_bytes, 2 * fourier.half_bytes)
    fourier.work_at = carve(&plan.own_bytes, 2 * longest * plan.leaves.lanes * size)
    for axis in range(3):
        fourier.roots_at[axis] = carve(&plan.shared_bytes, 2 * fourier.points[axis] * size)
    fourier.twists_at = carve(&plan.shared_bytes, rows // plan.leaves.lanes * twist_bytes(plan) * fourier.is_signal)


cdef void plan_image(Plan* plan) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t extent[AXES]
    # Channels that share their lines are best written by one thread.
    if not is_planar(&plan.job.sink.array) and plan.blocks.count >= 8:
        plan.chunk_outs = min(plan.outs, 4)
        plan.chunk_groups = min(plan.job.geometry.groups, 4 // plan.chunk_outs)
    count_chunks(plan)
    plan.cuts = min(plan.blocks.count, ceil_div(PIECES, chunks_of(plan)))
    plan.filter_pieces = plan.job.geometry.groups * plan.outs * plan.ins
    fourier.spectra_at = carve(&plan.shared_bytes, plan.filter_pieces * fourier.spectrum_bytes)
    fourier.exponents_at = carve(&plan.shared_bytes, plan.filter_pieces * sizeof(double))
    fourier.marks_at = carve(&plan.own_bytes, cell_count(plan) // 8)
    fourier.wanted_at = carve(&plan.own_bytes, cell_count(plan) // 8)
    extent = plan.blocks.extent
    extent[GROUP] = extent[CHANNEL] = 1
    plan.block_bytes = lay_out(&plan.block, PLANAR, extent, 1)
    plan.at.block = carve(&plan.own_bytes, plan.block_bytes)


cdef void plan_filter(Plan* plan) noexcept nogil:
    # A piece sums one filter's spectrum. Each cut costs an inverse transform, and a copy of dw.
    cdef Fourier* fourier = fourier_of(plan)
    plan.chunk_rows = plan.taps
    count_chunks(plan)
    plan.cuts = min(clamp(plan.blocks.count // 8, 2, 8), plan.blocks.count, ceil_div(PIECES, chunks_of(plan)))
    fourier.spectrum_at = carve(&plan.own_bytes, fourier.spectrum_bytes)
    fourier.sums_at = carve(&plan.own_bytes, fourier.spectrum_bytes)
    plan.sums.layout.step[WIDTH], plan.sums.size = plan.leaves.real_bytes, plan.taps * plan.leaves.real_bytes
    plan.sums.at, plan.sums.stretch = carve(&plan.own_bytes, plan.sums.size), 512


cdef void plan_fourier(Plan* plan, int64_t _threads) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef int place, axis
    plan.cycles = choose_tiles(plan) * plan.job.geometry.groups
    begin_blocks(plan, plan.pack.backward, [1, 1, 1])
    for place in range(4):
        axis = place + DEPTH - 1 if place else BATCH
        set_parts(&plan.blocks, axis, ceil_div(fourier.tiles[place], 2 if axis == fourier.pair_axis else 1))
    plan.chunk_outs = plan.panel = 1
    lay_out_tiles(plan)
    (plan_filter if plan.for_filter else plan_image)(plan)
    count_chunks(plan)
