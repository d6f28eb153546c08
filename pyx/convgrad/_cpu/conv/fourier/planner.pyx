"""Chooses the size of the transforms, and lays out their scratch. Nothing here follows the threads."""

from libc.math cimport INFINITY, log2

from convgrad._core.problem cimport FLOAT64, Axis, Geometry
from convgrad._cpu.conv.fourier.plain_sums cimport TapTables
from convgrad._cpu.conv.fourier.spectra cimport FilterFacts
from convgrad._cpu.conv.fourier.state cimport (
    MARK_SETS, Fourier, Notes, cell_count, fourier_of, is_widened, point_count, twist_bytes, word_count,
)
from convgrad._cpu.conv.job cimport NONNEGATIVE, WHOLE_NUMBERS, EstimateCache
from convgrad._cpu.conv.plan cimport begin_blocks, chunks_of, pattern_of
from convgrad._cpu.conv.roofline cimport product_vectors, result_length
from convgrad._cpu.conv.tasks cimport count_chunks
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.runtime.integers cimport add_buffer, ceil_div, padded_pitch, round_up
from convgrad._cpu.runtime.processor cimport cache_size, simd_for
from convgrad._cpu.tensor.blocking cimport set_parts
from convgrad._cpu.tensor.border_sums cimport needs_totals
from convgrad._cpu.tensor.pack cimport shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, PLANAR, WIDTH, is_planar, lay_out, vector_bytes,
)

cdef enum:
    UNIT = 16  # of the height and the width, so that any vector divides them
    MAX_UNITS = 2048
    MAX_CHOICES = 16  # along an axis
    ROOM = 26 << 20  # bytes, with FILTER_COPIES: for the spectra, and all that one thread needs
    FILTER_COPIES = 12
    TASKS = 64
    BLOCKS_PER_SPLIT = 6  # of dw, at least
    SHORTEST_PART = 4  # taps along the axis that is cut

# Rows of a signal lie end to end. With an odd count of lines in each, a column is spread over the cache's sets.
cdef int64_t[5] SIGNAL_WIDTHS = [48, 80, 144, 240, 400]

# 1 to MAX_UNITS, where they have no prime factor above 5; then 0.
cdef int64_t smooth[128]
for _place, _length in enumerate([n for n in range(1, MAX_UNITS + 1) if pow(30, 11, n) == 0]):
    smooth[_place] = _length

cdef struct Choice:
    int64_t points, tiles
    double levels


# The best tiles for one type of transform, as a job's memo keeps them.
cdef struct Findings:
    double cycles  # 0 until they have been searched for
    double transform_cycles
    int64_t parts
    int64_t points[3]
    int64_t outputs[3]
    int64_t tiles[4]
    int pair_axis
    bint is_signal

if 2 * sizeof(Findings) > sizeof(EstimateCache):
    raise ImportError("a EstimateCache is too small for the Fourier method's findings")


cdef inline int64_t max_dw_splits(const Plan* plan) noexcept nogil:
    # Each has a copy of dw. Parts are tasks enough, and are there because memory is short.
    return 8 if fourier_of(plan).parts == 1 else 2


cdef int list_choices(const Plan* plan, int axis, int64_t unit, Choice* choices) noexcept nogil:
    # The least multiples of `unit` for each count of tiles, from those that are mostly overlap on.
    cdef int64_t overlap = fourier_of(plan).kernel[axis] - 1
    cdef int64_t length = result_length(plan, axis)
    cdef int64_t place = 0
    cdef int64_t points, tiles
    cdef int count = 0
    while smooth[place] and count < MAX_CHOICES and not (count and choices[count - 1].tiles == 1):
        points, place = smooth[place] * unit, place + 1
        if points - overlap < max(min(overlap // 4, ceil_div(length, 2)), 1):
            continue
        tiles = ceil_div(length, points - overlap)
        if count == 0 or tiles < choices[count - 1].tiles and (tiles < 8 or 8 * points > 9 * choices[count - 1].points):
            choices[count] = Choice(points, tiles, log2(points))
            count += 1
    return count


cdef bint fits_memory(const Plan* plan, double rows, int64_t row, double outputs) noexcept nogil:
    # For tiles of so many rows of so many points, and with so many outputs.
    cdef const Fourier* fourier = fourier_of(plan)
    cdef double size = plan.simd.real_bytes
    cdef double filters = <double>plan.job.geometry.groups * plan.ins * plan.outs
    cdef double tiles = 2 * rows * padded_pitch(row * fourier.simd.real_bytes)
    cdef double cells = tiles / fourier.simd.real_bytes
    cdef double spectrum = 2 * rows * row * fourier.simd.real_bytes
    cdef double needed = tiles + MARK_SETS * cells / 8 + 4 * max(rows, row) * vector_bytes(fourier.simd)
    if plan.for_dw:  # x's tiles, and the sums in several forms
        needed += cells * size + 2 * spectrum
        needed += (max_dw_splits(plan) * filters + 4.0 / fourier.parts) * plan.taps * size
    else:
        needed += filters * fourier.parts * (spectrum + cells / 8) + 2 * outputs * size
        if plan.job.output.border:
            needed += 2 * outputs * (sizeof(long double) if needs_totals(&plan.job.geometry, 1) else size)
    return needed <= ROOM + FILTER_COPIES * filters * plan.taps * size


cdef void weigh(const Plan* plan, const Choice* depth, const Choice* height, const Choice* width, int64_t signal_width,
                Findings* best) noexcept nogil:
    # Takes these tiles if they have the fewest cycles so far.
    cdef Fourier* fourier = fourier_of(plan)
    cdef const Simd* simd = fourier.simd
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t[4] tiles = [shape.batch, depth.tiles, height.tiles, width.tiles]
    cdef int64_t[3] outputs = [depth.points - fourier.kernel[0] + 1, height.points - fourier.kernel[1] + 1,
                               width.points - fourier.kernel[2] + 1]
    cdef double points = <double>depth.points * height.points * width.points
    cdef double spectra = <double>shape.groups * plan.ins * plan.outs * fourier.parts
    cdef double tile_bytes = 2 * points * simd.real_bytes
    cdef double row = signal_width or width.points
    cdef double column = points / row / depth.points
    cdef int axis, paired = 0
    for axis in range(4):
        if <double>ceil_div(tiles[axis], 2) / tiles[axis] < <double>ceil_div(tiles[paired], 2) / tiles[paired]:
            paired = axis
    cdef double blocks = <double>tiles[0] * tiles[1] * tiles[2] * tiles[3] / tiles[paired] * ceil_div(tiles[paired], 2)
    cdef double levels = depth.levels + height.levels + width.levels + plan.tuning.fourier_start_levels
    levels += plan.tuning.fourier_far_levels * min(max(2 * tile_bytes / cache_size(2) - 0.75, 0), 1)
    levels += 0 if is_planar(&plan.source.array) else plan.tuning.fourier_start_levels  # to pick one channel out
    levels += plan.tuning.fourier_row_points * (1 / row + 1 / column)
    levels += min(2 * max(row, column) * vector_bytes(simd) / cache_size(1), plan.tuning.fourier_far_levels)
    cdef double transform_cycles = points / simd.lanes * levels * plan.tuning.fourier_level_cycles
    # The filters' own transforms cost half a block each, and on average a thread waits for one more.
    cdef double cycles = ((blocks + 0.5) * spectra + 1) / shape.groups * transform_cycles
    if cycles >= best.cycles:
        return
    if not fits_memory(plan, points / row, <int64_t>row, <double>outputs[0] * outputs[1] * outputs[2]):
        fourier.is_cramped = True
        return
    best.points[:] = [depth.points, height.points, width.points]
    if signal_width:
        best.points[:] = [1, width.points // signal_width, signal_width]
    best.cycles, best.transform_cycles, best.parts = cycles, transform_cycles, fourier.parts
    best.outputs, best.tiles, best.pair_axis = outputs, tiles, paired + DEPTH - 1 if paired else BATCH
    best.is_signal = signal_width != 0


cdef void weigh_all(Plan* plan, Findings* best) noexcept nogil:
    # Goes through the tiles for the parts that the filter is cut into.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef Choice choices[3][MAX_CHOICES]
    cdef Choice single = Choice(1, 1, 0)
    cdef int64_t signal_width
    cdef int deep, down, across
    if axes[0].kernel == axes[1].kernel == result_length(plan, 0) == result_length(plan, 1) == 1:
        for signal_width in SIGNAL_WIDTHS:
            for across in range(list_choices(plan, 2, UNIT * signal_width, choices[2])):
                weigh(plan, &single, &single, &choices[2][across], signal_width, best)
        return
    cdef int heights = list_choices(plan, 1, UNIT, choices[1]), widths = list_choices(plan, 2, UNIT, choices[2])
    for deep in range(list_choices(plan, 0, 1, choices[0])):
        for down in range(heights):
            for across in range(widths):
                weigh(plan, &choices[0][deep], &choices[1][down], &choices[2][across], 0, best)


cdef void cut_filter(Plan* plan, int64_t parts) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int axis = 0 if axes[0].kernel > 1 else 1 if axes[1].kernel > 1 else 2
    fourier.kernel[:] = [axes[0].kernel, axes[1].kernel, axes[2].kernel]
    fourier.part_axis, fourier.kernel[axis] = axis, ceil_div(axes[axis].kernel, parts)
    fourier.parts = ceil_div(axes[axis].kernel, fourier.kernel[axis])


cdef void search(Plan* plan, Findings* best) noexcept nogil:
    # More parts are tried for as long as the memory keeps out better tiles, or none fits at all.
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t parts = 1
    best.cycles, best.parts = INFINITY, 1
    while True:
        cut_filter(plan, parts)
        fourier.is_cramped = False
        weigh_all(plan, best)
        if not (fourier.is_cramped or best.cycles == INFINITY) or fourier.kernel[fourier.part_axis] <= SHORTEST_PART:
            return
        parts += ceil_div(parts, 2)


cdef double take_best(Plan* plan, const Simd* simd) noexcept nogil:
    # For transforms with these leaves.
    cdef Fourier* fourier = fourier_of(plan)
    cdef Findings* best = <Findings*>&plan.job.estimate_caches[plan.for_dw] + (simd != plan.simd)
    fourier.simd = simd
    if not best.cycles:
        search(plan, best)
    cut_filter(plan, best.parts)
    fourier.points, fourier.outputs, fourier.tiles = best.points, best.outputs, best.tiles
    fourier.pair_axis, fourier.is_signal = best.pair_axis, best.is_signal
    fourier.transform_cycles = best.transform_cycles
    return best.cycles


cdef double choose_tiles(Plan* plan) noexcept nogil:
    # Returns the cycles for a group, or infinity if no tile fits the memory. float32's noise is too much for whole
    # numbers. It would also leave faint results to the plain sum, which under a very long filter is too slow.
    cdef double cycles = take_best(plan, plan.simd)
    if plan.simd == simd_for(FLOAT64) or not (pattern_of(plan) == WHOLE_NUMBERS or (
            pattern_of(plan) == NONNEGATIVE and product_vectors(plan) > plan.tuning.widening_gain * cycles)):
        return cycles
    cycles = take_best(plan, simd_for(FLOAT64))
    return cycles if cycles < INFINITY else take_best(plan, plan.simd)


cdef void lay_out_tiles(Plan* plan) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t size = fourier.simd.real_bytes
    cdef int64_t longest = max(fourier.points[0], fourier.points[1], fourier.points[2])
    cdef int64_t rows = fourier.points[0] * fourier.points[1]
    cdef int axis
    fourier.pitch = fourier.points[2] * size if fourier.is_signal else padded_pitch(fourier.points[2] * size)
    fourier.half_bytes = round_up(rows * fourier.pitch, 64 * size) + 32 * size
    fourier.spectrum_bytes = 2 * point_count(fourier) * size
    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, False, plan.blocks.extent)
    plan.pack.layout, plan.pack.is_cleared = plan.block, True
    plan.pack.layout.step[WIDTH] = plan.simd.real_bytes
    plan.pack.layout.step[HEIGHT] = fourier.pitch // size * plan.simd.real_bytes
    plan.pack.layout.step[DEPTH] = fourier.points[1] * plan.pack.layout.step[HEIGHT]
    plan.pack_at = add_buffer(&plan.local_bytes, 2 * fourier.half_bytes)
    fourier.cells_at = plan.pack_at + fourier.half_bytes * is_widened(plan)
    fourier.work_at = add_buffer(&plan.local_bytes, 2 * longest * vector_bytes(fourier.simd))
    for axis in range(3):
        fourier.roots_at[axis] = add_buffer(&plan.shared_bytes, 2 * fourier.points[axis] * size)
    fourier.twists_at = add_buffer(&plan.shared_bytes, rows // fourier.simd.lanes * twist_bytes(plan) * fourier.is_signal)


cdef void plan_image(Plan* plan) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t extent[AXES]
    # Channels that share their lines are best written by one thread.
    if not is_planar(&plan.job.output.array) and plan.blocks.count >= 8:
        plan.chunk_outs = min(plan.outs, 4)
        plan.chunk_groups = min(plan.job.geometry.groups, 4 // plan.chunk_outs)
    count_chunks(plan)
    plan.splits = min(plan.blocks.count, ceil_div(TASKS, chunks_of(plan)))
    fourier.spectra = plan.job.geometry.groups * plan.outs * plan.ins * fourier.parts
    fourier.spectra_at = add_buffer(&plan.shared_bytes, fourier.spectra * fourier.spectrum_bytes)
    fourier.facts_at = add_buffer(&plan.shared_bytes, fourier.spectra * sizeof(FilterFacts))
    fourier.nonzero_taps_at = add_buffer(&plan.shared_bytes, fourier.spectra * word_count(plan) * 8)
    extent = plan.blocks.extent
    extent[GROUP] = extent[CHANNEL] = 1
    plan.block_bytes = lay_out(&plan.block, PLANAR, extent, 1)
    plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)


cdef void plan_dw(Plan* plan) noexcept nogil:
    # A task sums one filter's spectrum. Each cut costs an inverse transform, and a copy of dw.
    cdef Fourier* fourier = fourier_of(plan)
    plan.chunk_rows = fourier.kernel[0] * fourier.kernel[1] * fourier.kernel[2]
    count_chunks(plan)
    plan.splits = 2  # a power of 2, which the usual teams share evenly
    while plan.splits < max_dw_splits(plan) and plan.blocks.count >= 2 * plan.splits * BLOCKS_PER_SPLIT:
        plan.splits *= 2
    plan.splits = min(plan.splits, plan.blocks.count, ceil_div(TASKS, chunks_of(plan)))
    fourier.spectrum_at = add_buffer(&plan.local_bytes, fourier.spectrum_bytes)
    fourier.sums_at = add_buffer(&plan.local_bytes, fourier.spectrum_bytes)
    plan.sums.layout.step[WIDTH] = plan.simd.real_bytes
    plan.sums.size = plan.chunk_rows * plan.simd.real_bytes
    plan.sums.at, plan.sums.blocks_per_flush = add_buffer(&plan.local_bytes, plan.sums.size), 512
    fourier.x_cells_at = add_buffer(&plan.local_bytes, cell_count(plan) * plan.simd.real_bytes)
    fourier.notes_at = add_buffer(&plan.local_bytes, sizeof(Notes))


cdef void plan_fourier(Plan* plan, int64_t _threads) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef int place, axis
    plan.cycles = choose_tiles(plan) * plan.job.geometry.groups
    begin_blocks(plan, plan.pack.backward, [1, 1, 1])
    for place in range(4):
        axis = place + DEPTH - 1 if place else BATCH
        set_parts(&plan.blocks, axis, ceil_div(fourier.tiles[place], 2 if axis == fourier.pair_axis else 1))
    plan.chunk_outs = plan.panel = 1
    if fourier.parts > 1:
        plan.remark = "in parts"
    lay_out_tiles(plan)
    (plan_dw if plan.for_dw else plan_image)(plan)
    fourier.marks_at = add_buffer(&plan.local_bytes, MARK_SETS * (word_count(plan) + 1) * 8)
    fourier.tables_at = add_buffer(&plan.local_bytes, sizeof(TapTables))
    count_chunks(plan)
