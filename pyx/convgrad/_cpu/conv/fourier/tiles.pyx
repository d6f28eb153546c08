"""Fills a pair of tiles, and takes it through the transforms along each axis. state.pxd draws the pair.

Each lane of a vector holds a different line, so a butterfly needs no shuffle. Along the depth and the height the lanes
are adjacent columns. Along the width they are adjacent rows, which the SIMD kernel transposes.

A signal of n points is wrapped into rows, and takes the four-step method of Bailey (1990): a transform down each
column, a twiddle factor exp(-2 pi i * frequency * column / n), and a transform along each row.
"""

from libc.math cimport M_PI, cos, sin
from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.fourier.marks cimport spread_back, spread_forward
from convgrad._cpu.conv.fourier.state cimport (
    Fourier, cell_count, fourier_of, is_widened, point_count, twiddle_bytes, word_count,
)
from convgrad._cpu.kernels.simd cimport (
    FILTER_ROWS, FROM_SPECTRUM, NUMBER_FLOAT32, TO_SPECTRUM, FftLine, FftRows, NumberFormat, radix_of,
)
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport fill_pack, inside_pack, shape_pack
from convgrad._cpu.tensor.strided cimport (
    CHANNEL, DEPTH, GROUP, HEIGHT, WIDTH, array_in, pixels_of, set_real, vector_bytes,
)


# ---- Tables

cdef void set_root(const Plan* plan, char* table, int64_t real, int64_t imaginary, int64_t power,
                   int64_t points) noexcept nogil:
    # Writes exp(-2 pi i power / points) to two entries of a table. The angle is kept within pi, where it rounds less.
    cdef double angle = -2 * M_PI * (power - points if 2 * power > points else power) / points
    set_real(fourier_of(plan).simd, table, real, cos(angle))
    set_real(fourier_of(plan).simd, table, imaginary, sin(angle))


cdef int64_t frequency_at(int64_t place, int64_t length) noexcept nogil:
    # A forward transform leaves its spectrum in digit-reversed order, with the radices as bases. This undoes that.
    cdef int64_t frequency = 0, weight = 1
    cdef int radix
    while length > 1:
        radix = radix_of(length)
        length //= radix
        frequency, place, weight = frequency + place // length * weight, place % length, weight * radix
    return frequency


cdef void fill_twiddle_tables(const Plan* plan, char* shared) noexcept nogil:
    # The roots of unity for each axis, and a signal's twiddle factors. A table of all those would be as large as the
    # tile, so column c takes the product of two: that of column c % lanes, and that of the multiple of `lanes` below c.
    # For each group of `lanes` rows they lie as [entry][real, imaginary][row], with the first kind first.
    cdef const Fourier* fourier = fourier_of(plan)
    cdef int64_t lanes = fourier.simd.lanes
    require(fourier.points[1] % lanes == 0 and fourier.points[2] % lanes == 0)
    cdef int64_t power, row, frequency, entry, place, column
    cdef char* table
    cdef int axis
    for axis in range(3):
        for power in range(fourier.points[axis]):
            set_root(plan, shared + fourier.roots_at[axis], 2 * power, 2 * power + 1, power, fourier.points[axis])
    if not fourier.is_signal:
        return
    for row in range(fourier.points[1]):
        frequency = frequency_at(row, fourier.points[1])
        table = shared + fourier.twiddles_at + row // lanes * twiddle_bytes(plan)
        for entry in range(lanes + fourier.points[2] // lanes):
            place = 2 * entry * lanes + row % lanes
            column = entry if entry < lanes else (entry - lanes) * lanes
            set_root(plan, table, place, place + lanes, frequency * column, point_count(fourier))


# ---- Tiles

cdef FilterPart filter_part(const Plan* plan, int64_t index) noexcept nogil:
    # A part is a convolution of its own, with a shorter kernel and as much less padding as it starts later.
    cdef const Fourier* fourier = fourier_of(plan)
    require(0 <= index < fourier.parts)
    cdef Axis axes[3]
    cdef FilterPart part
    cdef int axis
    axes = plan.job.geometry.axis
    cdef Axis* divided = &axes[fourier.part_axis]
    part.first_tap = index * fourier.kernel[fourier.part_axis]
    divided.kernel = min(fourier.kernel[fourier.part_axis], divided.kernel - part.first_tap)
    divided.before -= part.first_tap
    part.taps, part.reach, part.pack = 1, 0, plan.pack
    shape_pack(&part.pack, axes, plan.pack.backward, False, plan.blocks.extent)
    for axis in range(3):
        part.kernel[axis] = axes[axis].kernel
        part.taps *= axes[axis].kernel
        part.reach += (axes[axis].kernel - 1) * plan.pack.layout.step[DEPTH + axis] // plan.simd.real_bytes
    return part


cdef Box tile_box(const Plan* plan, const Box* box, int half) noexcept nogil:
    # The results of a block that its real tile gives (`half` 0), or its imaginary one (1). The second may be empty.
    require(half == 0 or half == 1)
    cdef int axis = fourier_of(plan).pair_axis
    cdef int64_t in_first = ceil_div(box.count[axis], 2)
    cdef Box tile = box[0]
    tile.start[axis] += half * in_first
    tile.count[axis] = box.count[axis] - in_first if half else in_first
    return tile


cdef Strided tile_array(const Plan* plan, char* cells, int half) noexcept nogil:
    # One tile of the pair at `cells`, which holds the plan's reals.
    return array_in(&plan.pack.layout, cells + half * cell_count(plan) // 2 * plan.simd.real_bytes)


cdef void clear_around(const Plan* plan, char* tile, const Box* cells) noexcept nogil:
    # Zeroes all of a tile but the box of `cells`, which is about to be packed.
    cdef const int64_t* step = plan.pack.layout.step
    cdef char* done = tile
    cdef char* row
    cdef int64_t deep, down
    for deep in range(cells.count[DEPTH] if pixels_of(cells.count) else 0):
        for down in range(cells.count[HEIGHT]):
            row = (tile + (cells.start[DEPTH] + deep) * step[DEPTH] + (cells.start[HEIGHT] + down) * step[HEIGHT]
                   + cells.start[WIDTH] * step[WIDTH])
            memset(done, 0, row - done)
            done = row + cells.count[WIDTH] * step[WIDTH]
    memset(done, 0, tile_array(plan, tile, 1).data - done)


cdef void fill_tiles(const Plan* plan, const Pack* pack, const Source* source, const Box* box, char* cells,
                     PackState* filled) noexcept nogil:
    # Fills the pair at `cells` with what the box reads in one channel, and with zeros. A transform mixes all cells, so
    # none may be stale.
    require(box.count[GROUP] == 1 and box.count[CHANNEL] == 1)
    cdef char* tile
    cdef Box results, inside
    cdef int half
    for half in range(2):
        results, tile = tile_box(plan, box, half), tile_array(plan, cells, half).data
        inside = inside_pack(pack, &results) if pixels_of(results.count) else results
        clear_around(plan, tile, &inside)
        if pixels_of(inside.count):
            fill_pack(plan.simd, pack, source, &results, tile, filled)


cdef void mark_readers(const Plan* plan, const FilterPart* part, uint64_t* marks) noexcept nogil:
    # Turns marks of cells into marks of the results that read one. A result stands at its window's first cell.
    cdef int axis
    for axis in range(3):
        spread_back(marks, word_count(plan), part.kernel[axis],
                    plan.pack.layout.step[DEPTH + axis] // plan.simd.real_bytes)


cdef void mark_cells_read(const Plan* plan, const FilterPart* part, uint64_t* marks) noexcept nogil:
    # Turns marks of results into marks of the cells that one reads.
    cdef int axis
    for axis in range(3):
        spread_forward(marks, word_count(plan), part.kernel[axis],
                       plan.pack.layout.step[DEPTH + axis] // plan.simd.real_bytes)


# ---- Transforms

cdef void transform_columns(const Plan* plan, FftLine line, int64_t rows, bint inverse) noexcept nogil:
    # Transforms the lines, along the depth or the height, that start in the first `rows` rows from `line.data` on.
    cdef const Fourier* fourier = fourier_of(plan)
    cdef char* first = line.data
    cdef int64_t row, vector
    if line.length == 1:
        return
    for row in range(rows):
        for vector in range(fourier.points[2] // fourier.simd.lanes):
            line.data = first + row * fourier.pitch + vector * vector_bytes(fourier.simd)
            fourier.simd.fourier_line(&line, inverse)


cdef double transform(const Plan* plan, FftRowsStage stage, char* cells, char* spectrum, const char* shared,
                      char* local) noexcept nogil:
    # With T the spectrum of the pair of tiles at `cells`, and S that at `spectrum`:
    #
    #     TO_SPECTRUM     S = T, and returns the sum of its squared magnitudes
    #     FILTER_ROWS     the tiles = the inverse of T * conj(S)
    #     CORRELATE       the sums at `sums_at` += T * conj(S)
    #     FROM_SPECTRUM   the tiles = the inverse of those sums
    #
    # The factor 1 / points goes into a filter's spectrum, or for dw into the last stage. The tiles are overwritten.
    # Widened ones are first converted into the plan's `pack_at`, and their results are left there.
    require(plan.for_dw or stage == TO_SPECTRUM or stage == FILTER_ROWS)
    cdef const Fourier* fourier = fourier_of(plan)
    cdef int64_t lanes = fourier.simd.lanes
    cdef int64_t group_bytes = 2 * fourier.points[2] * vector_bytes(fourier.simd)  # of the spectrum of `lanes` rows
    cdef bint goes_forward = stage != FROM_SPECTRUM
    cdef bint goes_back = stage == FILTER_ROWS or stage == FROM_SPECTRUM
    cdef double energy = 0
    cdef FftLine lines[3]
    cdef int64_t deep, group
    cdef int axis
    if is_widened(plan) and goes_forward:
        fourier.simd.widen_row(local + plan.pack_at, cells, sizeof(float), cell_count(plan),
                               NumberFormat(NUMBER_FLOAT32, False))
        cells = local + plan.pack_at
    for axis in range(3):
        lines[axis] = FftLine(cells, fourier.pitch * (1 if axis else fourier.points[1]), fourier.imaginary_offset,
                              fourier.points[axis], shared + fourier.roots_at[axis], local + fourier.work_at)
    cdef FftRows rows
    rows.line, rows.spectrum, rows.sums = lines[2], spectrum, local + fourier.sums_at
    rows.scale = 1.0 / point_count(fourier) if goes_back or not plan.for_dw else 1

    if goes_forward:
        transform_columns(plan, lines[0], fourier.points[1], False)
    for deep in range(fourier.points[0]):  # each plane goes there and back while it is in the cache
        lines[1].data = lines[0].data + deep * lines[0].step
        if goes_forward:
            transform_columns(plan, lines[1], 1, False)
        for group in range(fourier.points[1] // lanes):
            rows.line.data = lines[1].data + group * lanes * fourier.pitch
            rows.twiddles = shared + fourier.twiddles_at + group * twiddle_bytes(plan) if fourier.is_signal else NULL
            energy += fourier.simd.fourier_rows(&rows, stage)
            rows.spectrum += group_bytes
            rows.sums += group_bytes if plan.for_dw else 0
        if goes_back:
            transform_columns(plan, lines[1], 1, True)
    if goes_back:  # only for the rows that hold results, or taps of dw
        transform_columns(plan, lines[0], min(fourier.points[1], max(fourier.outputs[1], fourier.kernel[1])), True)
    return energy


cdef void narrow_results(const Plan* plan, char* local) noexcept nogil:
    # Converts widened results at the plan's `pack_at` back into its reals, in place.
    if is_widened(plan):
        fourier_of(plan).simd.narrow_row(local + plan.pack_at, sizeof(float), local + plan.pack_at, cell_count(plan),
                                         NumberFormat(NUMBER_FLOAT32, False))
