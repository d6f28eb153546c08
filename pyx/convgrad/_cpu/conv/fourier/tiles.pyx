"""Fills a pair of tiles, and takes them through the transforms along each axis.

A signal of height * width points is transformed down its columns, twisted by exp(-2 pi i frequency column / points),
and then transformed along its rows: the four-step method, after Bailey (1990).
"""

from libc.math cimport M_PI, cos, sin
from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.fourier.marks cimport spread_back, spread_forward
from convgrad._cpu.conv.fourier.state cimport (
    Fourier, cell_count, fourier_of, is_widened, point_count, twist_bytes, word_count,
)
from convgrad._cpu.kernels.simd cimport (
    FILTER_ROWS, FROM_SPECTRUM, NUMBER_FLOAT32, NumberFormat, Rows, Signals, radix_of,
)
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport fill_pack, inside_pack, shape_pack
from convgrad._cpu.tensor.strided cimport DEPTH, HEIGHT, WIDTH, array_in, pixels_of, set_real, vector_bytes


cdef void set_root(const Plan* plan, char* table, int64_t real, int64_t imaginary, int64_t power,
                   int64_t points) noexcept nogil:
    cdef double angle = -2 * M_PI * (power - points if 2 * power > points else power) / points
    set_real(fourier_of(plan).simd, table, real, cos(angle))
    set_real(fourier_of(plan).simd, table, imaginary, sin(angle))


cdef int64_t frequency_at(int64_t place, int64_t length) noexcept nogil:
    cdef int64_t frequency = 0, weight = 1
    cdef int radix
    while length > 1:
        radix = radix_of(length)
        length //= radix
        frequency, place, weight = frequency + place // length * weight, place % length, weight * radix
    return frequency


cdef void fill_tables(const Plan* plan, char* shared) noexcept nogil:
    cdef const Fourier* fourier = fourier_of(plan)
    cdef int64_t lanes = fourier.simd.lanes
    cdef int64_t power, row, frequency, entry, place
    cdef int axis
    for axis in range(3):
        for power in range(fourier.points[axis]):
            set_root(plan, shared + fourier.roots_at[axis], 2 * power, 2 * power + 1, power, fourier.points[axis])
    for row in range(fourier.points[1] if fourier.is_signal else 0):
        frequency = frequency_at(row, fourier.points[1])
        for entry in range(lanes + fourier.points[2] // lanes):
            place = 2 * entry * lanes + row % lanes
            power = frequency * (entry if entry < lanes else (entry - lanes) * lanes)
            set_root(plan, shared + fourier.twists_at + row // lanes * twist_bytes(plan), place, place + lanes, power,
                     point_count(fourier))


cdef FilterPart filter_part(const Plan* plan, int64_t index) noexcept nogil:
    cdef const Fourier* fourier = fourier_of(plan)
    cdef Axis axes[3]
    cdef FilterPart part
    cdef int axis
    axes = plan.job.geometry.axis
    cdef Axis* split = &axes[fourier.part_axis]
    part.first, part.taps, part.reach, part.pack = index * fourier.kernel[fourier.part_axis], 1, 0, plan.pack
    split.kernel, split.before = min(fourier.kernel[fourier.part_axis], split.kernel - part.first), split.before - part.first
    shape_pack(&part.pack, axes, plan.pack.backward, False, plan.blocks.extent)
    for axis in range(3):
        part.kernel[axis] = axes[axis].kernel
        part.taps *= axes[axis].kernel
        part.reach += (axes[axis].kernel - 1) * plan.pack.layout.step[DEPTH + axis] // plan.simd.real_bytes
    return part


cdef Box half_of(const Plan* plan, const Box* box, int half) noexcept nogil:
    # The results of one tile. The second may have none.
    cdef int axis = fourier_of(plan).pair_axis
    cdef int64_t first = ceil_div(box.count[axis], 2)
    cdef Box part = box[0]
    part.start[axis] += half * first
    part.count[axis] = box.count[axis] - first if half else first
    return part


cdef Strided half_array(const Plan* plan, char* cells, int half) noexcept nogil:
    # One of a pair of tiles in the plan's reals.
    return array_in(&plan.pack.layout, cells + half * cell_count(plan) // 2 * plan.simd.real_bytes)


cdef void clear_around(const Plan* plan, char* tile, const Box* cells) noexcept nogil:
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
    memset(done, 0, half_array(plan, tile, 1).data - done)


cdef void fill_tiles(const Plan* plan, const Pack* pack, const Source* source, const Box* box, char* cells,
                     PackState* filled) noexcept nogil:
    # With the cells that the box reads in one channel, and zeros.
    cdef char* tile
    cdef Box part, inside
    cdef int half
    for half in range(2):
        part, tile = half_of(plan, box, half), half_array(plan, cells, half).data
        inside = inside_pack(pack, &part) if pixels_of(part.count) else part
        clear_around(plan, tile, &inside)
        if pixels_of(inside.count):
            fill_pack(plan.simd, pack, source, &part, tile, filled)


cdef void mark_readers(const Plan* plan, const FilterPart* part, uint64_t* marks) noexcept nogil:
    # From marks of cells to those of the results that read one. A result stands at its window's first cell.
    cdef int axis
    for axis in range(3):
        spread_back(marks, word_count(plan), part.kernel[axis],
                    plan.pack.layout.step[DEPTH + axis] // plan.simd.real_bytes)


cdef void mark_cells_read(const Plan* plan, const FilterPart* part, uint64_t* marks) noexcept nogil:
    # The reverse.
    cdef int axis
    for axis in range(3):
        spread_forward(marks, word_count(plan), part.kernel[axis],
                       plan.pack.layout.step[DEPTH + axis] // plan.simd.real_bytes)


cdef void transform_lines(const Plan* plan, Signals line, int64_t rows, bint inverse) noexcept nogil:
    cdef const Fourier* fourier = fourier_of(plan)
    cdef char* first = line.data
    cdef int64_t row, column
    for row in range(rows if line.length > 1 else 0):
        for column in range(fourier.points[2] // fourier.simd.lanes):
            line.data = first + row * fourier.pitch + column * vector_bytes(fourier.simd)
            fourier.simd.fourier_line(&line, inverse)


cdef double transform(const Plan* plan, RowsStage stage, char* cells, char* spectrum, const char* shared,
                      char* local) noexcept nogil:
    # Does to a pair of tiles what the stage does to rows. A plane goes there and back while it is in the cache.
    # Widened tiles are left at the plan's `pack_at`, and others where they are. Returns the sum of what the rows do.
    cdef const Fourier* fourier = fourier_of(plan)
    cdef int64_t lanes = fourier.simd.lanes
    cdef int64_t rows_bytes = 2 * fourier.points[2] * vector_bytes(fourier.simd)
    cdef bint forward = stage != FROM_SPECTRUM, back = stage == FILTER_ROWS or stage == FROM_SPECTRUM
    cdef double energy = 0
    cdef Signals lines[3]
    cdef int64_t deep, group
    cdef int axis
    if is_widened(plan) and forward:
        fourier.simd.widen_row(local + plan.pack_at, cells, sizeof(float), cell_count(plan),
                                 NumberFormat(NUMBER_FLOAT32, False))
        cells = local + plan.pack_at
    for axis in range(3):
        lines[axis] = Signals(cells, fourier.pitch * (1 if axis else fourier.points[1]),
                              fourier.half_bytes, fourier.points[axis], shared + fourier.roots_at[axis],
                              local + fourier.work_at)
    cdef Rows rows
    rows.line, rows.spectrum, rows.sums = lines[2], spectrum, local + fourier.sums_at
    rows.scale = 1.0 / point_count(fourier) if back or not plan.for_dw else 1
    transform_lines(plan, lines[0], fourier.points[1] * forward, False)
    for deep in range(fourier.points[0]):
        lines[1].data = lines[0].data + deep * lines[0].step
        transform_lines(plan, lines[1], forward, False)
        for group in range(fourier.points[1] // lanes):
            rows.line.data = lines[1].data + group * lanes * fourier.pitch
            rows.twists = shared + fourier.twists_at + group * twist_bytes(plan) if fourier.is_signal else NULL
            energy += fourier.simd.fourier_rows(&rows, stage)
            rows.spectrum += rows_bytes
            rows.sums += rows_bytes * plan.for_dw
        transform_lines(plan, lines[1], back, True)
    transform_lines(plan, lines[0], min(fourier.points[1], max(fourier.outputs[1], fourier.kernel[1])) * back, True)
    return energy


cdef void narrow_results(const Plan* plan, char* local) noexcept nogil:
    # Leaves the results of an inverse transform at the plan's `pack_at`, in its reals.
    if is_widened(plan):
        fourier_of(plan).simd.narrow_row(local + plan.pack_at, sizeof(float), local + plan.pack_at, cell_count(plan),
                                           NumberFormat(NUMBER_FLOAT32, False))
