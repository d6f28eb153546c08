"""Chooses the size of the transforms, and lays out their scratch.

Larger tiles waste less on their overlap, but take more work for each point and fall out of the caches. So a few sizes
are listed for each axis, and every combination is estimated. Nothing here follows the number of threads.
"""

from libc.math cimport INFINITY, log2
from libc.stdint cimport uint64_t

from convgrad._core.problem cimport FLOAT64, Axis, Geometry
from convgrad._cpu.conv.fourier.marks cimport WORD_BITS
from convgrad._cpu.conv.fourier.plain_sums cimport TapTables
from convgrad._cpu.conv.fourier.spectra cimport FilterSummary
from convgrad._cpu.conv.fourier.state cimport (
    MARK_SETS, TILE_AXES, DwHistory, Fourier, cell_count, fourier_of, is_widened, point_count, twiddle_bytes,
    word_count,
)
from convgrad._cpu.conv.job cimport NONNEGATIVE, WHOLE_NUMBERS, EstimateCache
from convgrad._cpu.conv.plan cimport begin_blocks, chunks_of, pattern_of
from convgrad._cpu.conv.roofline cimport product_vectors, result_length
from convgrad._cpu.conv.tasks cimport count_chunks
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport add_buffer, ceil_div, padded_pitch, round_up
from convgrad._cpu.runtime.processor cimport cache_size, simd_for
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport set_parts
from convgrad._cpu.tensor.border_sums cimport needs_totals
from convgrad._cpu.tensor.pack cimport shape_pack
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, PLANAR, WIDTH, is_planar, lay_out, vector_bytes,
)

# The sizes that are tried.
cdef enum:
    UNIT_POINTS = 16  # the height and the width are multiples of this, so that any vector divides them
    MAX_UNITS = 2048  # along an axis
    MAX_CHOICES = 16  # along an axis
    MAX_OVERLAP_PER_OUTPUT = 4  # along an axis, unless the image is so short that two such tiles cover it
    MANY_TILES = 8  # along an axis; from here on, each size has to exceed the last by more than 1 / SIZE_STEP of it
    SIZE_STEP = 8
    SHORTEST_PART = 4  # taps along the axis that is divided

# The spectra and one thread's scratch together may take so many bytes, and so many times the filter's size more.
# That keeps within the bound of docs/runtime.md.
cdef enum:
    MEMORY_BYTES = 26 << 20
    FILTER_COPIES = 12
    LOCAL_DW_COPIES = 4  # of its part of one filter, that a thread holds as sums and totals
    BITS_PER_BYTE = 8

# Tasks.
cdef enum:
    ENOUGH_TASKS = 64  # for any team
    MAX_DW_SPLITS = 8  # each has a copy of dw
    MAX_DW_SPLITS_IN_PARTS = 2  # parts are tasks enough, and are there because memory is short
    MIN_BLOCKS_PER_DW_SPLIT = 6
    DW_BLOCKS_PER_FLUSH = 512
    INTERLEAVED_CHUNK_CHANNELS = 4  # in a chunk of an output whose channels share their cache lines,
    INTERLEAVED_MIN_BLOCKS = 8  # if it has so many blocks for the threads to share instead

# The share of L2 from which a pair of tiles and a spectrum start to cost more. The cost is full one L2 further on.
cdef double NEAR_L2 = 0.75

# The lengths of a signal's rows, which lie end to end. Each is an odd number of UNIT_POINTS, so that a column is spread
# over the sets of a cache.
cdef int64_t[5] SIGNAL_WIDTHS = [48, 80, 144, 240, 400]

# The lengths up to MAX_UNITS that the radices 2, 3 and 5 can make, which are the divisors of 30^11; then 0.
cdef int64_t SMOOTH_LENGTHS[128]
for _place, _length in enumerate([n for n in range(1, MAX_UNITS + 1) if pow(30, 11, n) == 0]):
    SMOOTH_LENGTHS[_place] = _length

# A size of transform for one axis.
cdef struct AxisChoice:
    int64_t points
    int64_t tiles  # that cover the axis
    double levels  # log2(points)

# The result of a search, as the job's EstimateCache keeps it. The fields after the first are those of Fourier.
cdef struct BestTiles:
    double cycles  # for one group; 0 until the search has run, and infinity if no tiles fit
    double transform_cycles
    int64_t parts
    int64_t points[3]
    int64_t outputs[3]
    int64_t tiles[TILE_AXES]
    int pair_axis
    bint is_signal

if 2 * sizeof(BestTiles) > sizeof(EstimateCache):  # one for the plan's reals, and one for float64
    raise ImportError("an EstimateCache is too small for the Fourier method's tiles")


cdef inline int64_t max_dw_splits(const Plan* plan) noexcept nogil:
    return MAX_DW_SPLITS if fourier_of(plan).parts == 1 else MAX_DW_SPLITS_IN_PARTS


cdef inline int image_axis(int tile_axis) noexcept nogil:
    # From an index of Fourier.tiles to the axis of a Box.
    return DEPTH + tile_axis - 1 if tile_axis else BATCH


# ---- The search

cdef int list_choices(const Plan* plan, int axis, int64_t unit, AxisChoice* choices) noexcept nogil:
    # Lists, in ascending order, the least multiple of `unit` points for each number of tiles. Returns how many.
    cdef int64_t overlap = fourier_of(plan).kernel[axis] - 1
    cdef int64_t length = result_length(plan, axis)
    cdef int64_t min_outputs = max(min(overlap // MAX_OVERLAP_PER_OUTPUT, ceil_div(length, 2)), 1)
    cdef const AxisChoice* last = NULL
    cdef int64_t place = 0
    cdef int64_t points, tiles
    cdef int count = 0
    while SMOOTH_LENGTHS[place] and count < MAX_CHOICES:
        points, place = SMOOTH_LENGTHS[place] * unit, place + 1
        if points - overlap < min_outputs:
            continue
        tiles = ceil_div(length, points - overlap)
        if last and tiles >= last.tiles:
            continue
        if last and tiles >= MANY_TILES and SIZE_STEP * points <= (SIZE_STEP + 1) * last.points:
            continue
        choices[count] = AxisChoice(points, tiles, log2(points))
        last, count = &choices[count], count + 1
        if tiles == 1:
            break
    return count


cdef bint fits_memory(const Plan* plan, double rows, int64_t row_points, double outputs) noexcept nogil:
    # For tiles of so many rows, and with so many outputs. It follows the layouts below, roughly. All sizes are in
    # bytes.
    cdef const Fourier* fourier = fourier_of(plan)
    cdef double real = plan.simd.real_bytes
    cdef double filters = <double>plan.job.geometry.groups * plan.ins * plan.outs
    cdef double pair = 2 * rows * padded_pitch(row_points * fourier.simd.real_bytes)
    cdef double cells = pair / fourier.simd.real_bytes
    cdef double marks = cells / BITS_PER_BYTE
    cdef double spectrum = 2 * rows * row_points * fourier.simd.real_bytes
    cdef double complex_line = 2 * max(rows, row_points) * vector_bytes(fourier.simd)
    cdef double needed = pair + MARK_SETS * marks + 2 * complex_line  # the second line allows for the tables
    if plan.for_dw:
        needed += cells * real + 2 * spectrum  # the tiles of x, the spectrum of dy, and the sums
        needed += (max_dw_splits(plan) * filters + <double>LOCAL_DW_COPIES / fourier.parts) * plan.taps * real
    else:
        needed += filters * fourier.parts * (spectrum + marks) + 2 * outputs * real  # the filter, and a block
        if plan.job.output.border:
            needed += 2 * outputs * (sizeof(long double) if needs_totals(&plan.job.geometry, 1) else real)
    return needed <= MEMORY_BYTES + FILTER_COPIES * filters * plan.taps * real


cdef double pair_cycles(const Plan* plan, double points, double levels, double row, double column) noexcept nogil:
    # For a pair of tiles there and back. `row` and `column` are their lengths in points. Each overhead is counted as so
    # many more levels of butterflies.
    cdef const Simd* simd = fourier_of(plan).simd
    cdef const Tuning* tuning = plan.tuning
    cdef double pair_bytes = 2 * points * simd.real_bytes
    cdef double line_bytes = 2 * max(row, column) * vector_bytes(simd)
    levels += tuning.fourier_start_levels
    levels += tuning.fourier_far_levels * min(max(2 * pair_bytes / cache_size(2) - NEAR_L2, 0), 1)
    levels += 0 if is_planar(&plan.source.array) else tuning.fourier_start_levels  # to pick one channel out
    levels += tuning.fourier_row_points * (1 / row + 1 / column)
    levels += min(line_bytes / cache_size(1), tuning.fourier_far_levels)
    return points / simd.lanes * levels * tuning.fourier_level_cycles


cdef int best_axis_to_pair(const int64_t* tiles) noexcept nogil:
    # An odd tile at the end of an axis has no partner, so this is the one with the fewest pairs for its tiles.
    cdef int best = 0
    cdef int axis
    for axis in range(TILE_AXES):
        if <double>ceil_div(tiles[axis], 2) / tiles[axis] < <double>ceil_div(tiles[best], 2) / tiles[best]:
            best = axis
    return best


cdef void try_tiles(const Plan* plan, const AxisChoice* depth, const AxisChoice* height, const AxisChoice* width,
                    int64_t signal_width, BestTiles* best) noexcept nogil:
    # Makes these tiles the best, if they are faster and fit the memory. `signal_width` is 0 unless this is a signal.
    cdef Fourier* fourier = fourier_of(plan)
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t[4] tiles = [shape.batch, depth.tiles, height.tiles, width.tiles]
    cdef int64_t[3] outputs = [depth.points - fourier.kernel[0] + 1, height.points - fourier.kernel[1] + 1,
                               width.points - fourier.kernel[2] + 1]
    cdef double points = <double>depth.points * height.points * width.points
    cdef double spectra = <double>shape.groups * plan.ins * plan.outs * fourier.parts
    cdef double row = signal_width or width.points
    cdef int paired = best_axis_to_pair(tiles)
    cdef double blocks = <double>tiles[0] * tiles[1] * tiles[2] * tiles[3] / tiles[paired] * ceil_div(tiles[paired], 2)
    cdef double transform_cycles = pair_cycles(plan, points, depth.levels + height.levels + width.levels, row,
                                               points / row / depth.points)
    # A filter's own transform goes only one way, so it is half a block. On average a thread waits for one block more.
    cdef double cycles = ((blocks + 0.5) * spectra + 1) / shape.groups * transform_cycles
    if cycles >= best.cycles:
        return
    if not fits_memory(plan, points / row, <int64_t>row, <double>outputs[0] * outputs[1] * outputs[2]):
        fourier.ran_out_of_memory = True
        return
    best.points[:] = [depth.points, height.points, width.points]
    if signal_width:
        best.points[:] = [1, width.points // signal_width, signal_width]
    best.cycles, best.transform_cycles, best.parts = cycles, transform_cycles, fourier.parts
    best.outputs, best.tiles = outputs, tiles
    best.pair_axis, best.is_signal = image_axis(paired), signal_width != 0


cdef void try_all_tiles(Plan* plan, BestTiles* best) noexcept nogil:
    # For the filter as it is divided now.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef bint is_signal = axes[0].kernel == axes[1].kernel == result_length(plan, 0) == result_length(plan, 1) == 1
    cdef AxisChoice choices[3][MAX_CHOICES]
    cdef AxisChoice single = AxisChoice(points=1, tiles=1, levels=0)
    cdef int64_t signal_width
    cdef int deep, down, across
    if is_signal:
        for signal_width in SIGNAL_WIDTHS:
            for across in range(list_choices(plan, 2, UNIT_POINTS * signal_width, choices[2])):
                try_tiles(plan, &single, &single, &choices[2][across], signal_width, best)
        return
    cdef int heights = list_choices(plan, 1, UNIT_POINTS, choices[1])
    cdef int widths = list_choices(plan, 2, UNIT_POINTS, choices[2])
    for deep in range(list_choices(plan, 0, 1, choices[0])):
        for down in range(heights):
            for across in range(widths):
                try_tiles(plan, &choices[0][deep], &choices[1][down], &choices[2][across], 0, best)


cdef void divide_filter(Plan* plan, int64_t parts) noexcept nogil:
    # Into at most this many parts, along its outermost axis that has several taps.
    cdef Fourier* fourier = fourier_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int axis = 0 if axes[0].kernel > 1 else 1 if axes[1].kernel > 1 else 2
    fourier.kernel[:] = [axes[0].kernel, axes[1].kernel, axes[2].kernel]
    fourier.part_axis, fourier.kernel[axis] = axis, ceil_div(axes[axis].kernel, parts)
    fourier.parts = ceil_div(axes[axis].kernel, fourier.kernel[axis])


cdef void search(Plan* plan, BestTiles* best) noexcept nogil:
    # Tries half as many parts again, for as long as the memory keeps out better tiles or none fits at all.
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t parts = 1
    cdef bint may_improve
    best.cycles, best.parts = INFINITY, 1
    while True:
        divide_filter(plan, parts)
        fourier.ran_out_of_memory = False
        try_all_tiles(plan, best)
        may_improve = fourier.ran_out_of_memory or best.cycles == INFINITY
        if not may_improve or fourier.kernel[fourier.part_axis] <= SHORTEST_PART:
            return
        parts += ceil_div(parts, 2)


cdef double adopt_best_tiles(Plan* plan, const Simd* simd) noexcept nogil:
    # Sets the plan to the best tiles for transforms in the reals of `simd`, and returns their cycles for a group.
    cdef Fourier* fourier = fourier_of(plan)
    cdef BestTiles* best = <BestTiles*>&plan.job.estimate_caches[plan.for_dw] + (simd != plan.simd)
    fourier.simd = simd
    if not best.cycles:
        search(plan, best)
    divide_filter(plan, best.parts)
    fourier.points, fourier.outputs, fourier.tiles = best.points, best.outputs, best.tiles
    fourier.pair_axis, fourier.is_signal = best.pair_axis, best.is_signal
    fourier.transform_cycles = best.transform_cycles
    return best.cycles


cdef double choose_tiles(Plan* plan) noexcept nogil:
    # Sets the plan's tiles and their type. Returns the cycles for a group, or infinity if no tile fits the memory.
    #
    # float32 has too much noise for whole numbers. Under weights that are not negative it would also leave small
    # results to the plain sum, which is too slow if the filter is very long.
    require(plan.job.estimate_caches != NULL)
    cdef double cycles = adopt_best_tiles(plan, plan.simd)
    cdef bint wants_float64 = pattern_of(plan) == WHOLE_NUMBERS or (
        pattern_of(plan) == NONNEGATIVE and product_vectors(plan) > plan.tuning.fourier_float64_gain * cycles)
    if not wants_float64 or plan.simd == simd_for(FLOAT64):
        return cycles
    cycles = adopt_best_tiles(plan, simd_for(FLOAT64))
    return cycles if cycles < INFINITY else adopt_best_tiles(plan, plan.simd)


# ---- Scratch and tasks

cdef void lay_out_tiles(Plan* plan) noexcept nogil:
    # The pair of tiles, which is also the plan's pack, and the tables of its transforms.
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t real_bytes = fourier.simd.real_bytes
    cdef int64_t longest = max(fourier.points[0], fourier.points[1], fourier.points[2])
    cdef int64_t rows = fourier.points[0] * fourier.points[1]
    cdef int64_t row_bytes = fourier.points[2] * real_bytes
    cdef int64_t word_bytes = WORD_BITS * real_bytes  # of the cells behind one word of marks
    cdef int axis
    fourier.pitch = row_bytes if fourier.is_signal else padded_pitch(row_bytes)
    # With half a word after each tile the pair is still whole words, and its tiles are no large power of 2 apart.
    fourier.imaginary_offset = round_up(rows * fourier.pitch, word_bytes) + word_bytes // 2
    fourier.spectrum_bytes = 2 * point_count(fourier) * real_bytes

    shape_pack(&plan.pack, plan.job.geometry.axis, plan.pack.backward, False, plan.blocks.extent)
    plan.pack.layout, plan.pack.is_cleared = plan.block, True
    plan.pack.layout.step[WIDTH] = plan.simd.real_bytes
    plan.pack.layout.step[HEIGHT] = fourier.pitch // real_bytes * plan.simd.real_bytes
    plan.pack.layout.step[DEPTH] = fourier.points[1] * plan.pack.layout.step[HEIGHT]
    plan.pack_at = add_buffer(&plan.local_bytes, 2 * fourier.imaginary_offset)
    fourier.cells_at = plan.pack_at + (fourier.imaginary_offset if is_widened(plan) else 0)

    fourier.work_at = add_buffer(&plan.local_bytes, 2 * longest * vector_bytes(fourier.simd))
    for axis in range(3):
        fourier.roots_at[axis] = add_buffer(&plan.shared_bytes, 2 * fourier.points[axis] * real_bytes)
    fourier.twiddles_at = add_buffer(&plan.shared_bytes,
                                     rows // fourier.simd.lanes * twiddle_bytes(plan) if fourier.is_signal else 0)


cdef void plan_image(Plan* plan) noexcept nogil:
    cdef Fourier* fourier = fourier_of(plan)
    cdef int64_t extent[AXES]
    # Channels that share their cache lines are best written by one thread.
    if not is_planar(&plan.job.output.array) and plan.blocks.count >= INTERLEAVED_MIN_BLOCKS:
        plan.chunk_outs = min(plan.outs, <int64_t>INTERLEAVED_CHUNK_CHANNELS)
        plan.chunk_groups = min(plan.job.geometry.groups, INTERLEAVED_CHUNK_CHANNELS // plan.chunk_outs)
    count_chunks(plan)
    plan.splits = min(plan.blocks.count, ceil_div(ENOUGH_TASKS, chunks_of(plan)))

    fourier.spectra = plan.job.geometry.groups * plan.outs * plan.ins * fourier.parts
    fourier.spectra_at = add_buffer(&plan.shared_bytes, fourier.spectra * fourier.spectrum_bytes)
    fourier.summaries_at = add_buffer(&plan.shared_bytes, fourier.spectra * sizeof(FilterSummary))
    fourier.nonzero_taps_at = add_buffer(&plan.shared_bytes, fourier.spectra * word_count(plan) * sizeof(uint64_t))
    extent = plan.blocks.extent
    extent[GROUP] = extent[CHANNEL] = 1
    plan.block_bytes = lay_out(&plan.block, PLANAR, extent, 1)
    plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)


cdef void plan_dw(Plan* plan) noexcept nogil:
    # A chunk is one part of the filter between two channels. Each split costs an inverse transform, and a copy of dw.
    cdef Fourier* fourier = fourier_of(plan)
    plan.chunk_rows = fourier.kernel[0] * fourier.kernel[1] * fourier.kernel[2]
    count_chunks(plan)
    plan.splits = 2  # it stays a power of 2, which the usual teams share evenly
    while plan.splits < max_dw_splits(plan) and plan.blocks.count >= 2 * plan.splits * MIN_BLOCKS_PER_DW_SPLIT:
        plan.splits *= 2
    plan.splits = min(plan.splits, plan.blocks.count, ceil_div(ENOUGH_TASKS, chunks_of(plan)))

    fourier.spectrum_at = add_buffer(&plan.local_bytes, fourier.spectrum_bytes)
    fourier.sums_at = add_buffer(&plan.local_bytes, fourier.spectrum_bytes)
    plan.sums.layout.step[WIDTH] = plan.simd.real_bytes
    plan.sums.size = plan.chunk_rows * plan.simd.real_bytes
    plan.sums.at = add_buffer(&plan.local_bytes, plan.sums.size)
    plan.sums.blocks_per_flush = DW_BLOCKS_PER_FLUSH
    fourier.x_cells_at = add_buffer(&plan.local_bytes, cell_count(plan) * plan.simd.real_bytes)
    fourier.history_at = add_buffer(&plan.local_bytes, sizeof(DwHistory))


cdef void plan_fourier(Plan* plan, int64_t _threads) noexcept nogil:
    # For either kind of pass. A block is a pair of tiles.
    cdef Fourier* fourier = fourier_of(plan)
    cdef int tile_axis, axis
    plan.cycles = choose_tiles(plan) * plan.job.geometry.groups
    require(plan.cycles < INFINITY)
    begin_blocks(plan, plan.pack.backward, [1, 1, 1])
    for tile_axis in range(TILE_AXES):
        axis = image_axis(tile_axis)
        set_parts(&plan.blocks, axis, ceil_div(fourier.tiles[tile_axis], 2 if axis == fourier.pair_axis else 1))
    plan.chunk_outs = plan.panel = 1
    if fourier.parts > 1:
        plan.remark = "in parts"
    lay_out_tiles(plan)
    if plan.for_dw:
        plan_dw(plan)
    else:
        plan_image(plan)
    fourier.marks_at = add_buffer(&plan.local_bytes, MARK_SETS * (word_count(plan) + 1) * sizeof(uint64_t))
    fourier.tables_at = add_buffer(&plan.local_bytes, sizeof(TapTables))
    count_chunks(plan)
