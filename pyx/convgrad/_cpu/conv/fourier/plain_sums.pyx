"""Plain sums on a pair of tiles, for what the transforms cannot make accurately enough.

    y or dx     result[pixel] = sum over tap of w[tap] * cells[pixel + tap]
    dw          sums[tap] += sum over pixel of dy[pixel] * x[pixel + tap]

Pixels are in the lanes. Any vectors of the pair can be picked: they are listed, and then summed a batch at a time.
"""

from libc.string cimport memcpy

from convgrad._cpu.conv.fourier.marks cimport WORD_BITS, marked_vectors, trailing_zeros, word_from
from convgrad._cpu.conv.fourier.state cimport Fourier, cell_count, fourier_of, word_count
from convgrad._cpu.conv.fourier.tiles cimport tile_box
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.worker cimport untransformed_sums
from convgrad._cpu.kernels.simd cimport ADD, WRITE, TapDots, TapSums
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.strided cimport DEPTH, HEIGHT, WIDTH, pixels_of, read_scalar, set_real, vector_bytes


cdef inline TapTables* tables_of(const Worker* worker) noexcept nogil:
    return <TapTables*>(worker.local + fourier_of(worker.plan).tables_at)


cdef int64_t list_taps(int64_t* offsets, const FilterPart* part, const Strided* array, int64_t first) noexcept nogil:
    # Lists the offsets in `array` of a run of taps, from the `first` on in C order. Returns how many it has.
    cdef int64_t count = min(part.taps - first, <int64_t>MAX_RUN_TERMS)
    cdef int64_t across = first % part.kernel[2]
    cdef int64_t down = first // part.kernel[2] % part.kernel[1]
    cdef int64_t deep = first // part.kernel[2] // part.kernel[1]
    cdef int64_t index
    for index in range(count):
        offsets[index] = deep * array.step[DEPTH] + down * array.step[HEIGHT] + across * array.step[WIDTH]
        across += 1
        if across == part.kernel[2]:
            across, down = 0, down + 1
        if down == part.kernel[1]:
            down, deep = 0, deep + 1
    return count


# ---- y and dx

cdef void filter_batch(Worker* worker, const FilterPart* part, const Strided* w, int64_t vectors) noexcept nogil:
    # Sums the listed vectors over all taps, and only then copies them into the tiles.
    cdef const Plan* plan = worker.plan
    cdef TapTables* tables = tables_of(worker)
    cdef char* cells = worker.local + fourier_of(plan).cells_at
    cdef TapSums batch = TapSums(&tables.sums[0], cells, &tables.places[0], vectors, <char*>tables.weights,
                                 &tables.offsets[0], 0, WRITE, False)
    cdef int64_t size = vector_bytes(plan.simd)
    cdef int64_t first = 0
    cdef int64_t index
    while first < part.taps and keep_going(worker.team, worker.thread):
        for index in range(list_taps(tables.offsets, part, w, first)):
            set_real(plan.simd, <char*>tables.weights, index, read_scalar(w.data + tables.offsets[index], w.kind))
        batch.taps = list_taps(tables.offsets, part, &plan.pack.layout, first)
        plan.simd.sum_taps(&batch)
        first, batch.mode = first + batch.taps, ADD
    for index in range(vectors):
        memcpy(cells + tables.places[index], &tables.sums[index * size], size)


cdef void filter_plainly(Worker* worker, const FilterPart* part, const Strided* w,
                         const uint64_t* marks) noexcept nogil:
    # Computes every vector that has a marked result, in place: a result replaces its window's first cell, which no
    # later result reads. The tiles at `cells_at` must hold the source as it was packed.
    require(WORD_BITS % worker.plan.simd.lanes == 0)
    cdef const Plan* plan = worker.plan
    cdef int64_t* places = tables_of(worker).places
    cdef int64_t listed = 0
    cdef uint64_t vectors
    cdef int64_t word
    for word in range(word_count(plan)):
        vectors = marked_vectors(marks[word], plan.simd.lanes)
        while vectors:
            places[listed] = (WORD_BITS * word + trailing_zeros(vectors)) * plan.simd.real_bytes
            listed, vectors = listed + 1, vectors & (vectors - 1)  # drops the lowest bit
            if listed == BATCH_VECTORS:
                filter_batch(worker, part, w, listed)
                listed = 0
    if listed:
        filter_batch(worker, part, w, listed)


# ---- dw

cdef void correlate_batch(Worker* worker, const FilterPart* part, int64_t vectors, int64_t lanes) noexcept nogil:
    # Adds the first `lanes` pixels of each listed vector to the sums of all taps.
    cdef const Plan* plan = worker.plan
    cdef const Fourier* fourier = fourier_of(plan)
    cdef TapTables* tables = tables_of(worker)
    cdef TapDots batch = TapDots(NULL, worker.local + fourier.x_cells_at, worker.local + fourier.cells_at,
                                 &tables.places[0], vectors, lanes, &tables.offsets[0], 0)
    cdef int64_t first = 0
    while vectors and first < part.taps and keep_going(worker.team, worker.thread):
        batch.sums = untransformed_sums(worker) + first * plan.simd.real_bytes
        batch.taps = list_taps(tables.offsets, part, &plan.pack.layout, first)
        plan.simd.dot_taps(&batch)
        first += batch.taps


cdef void correlate_columns(Worker* worker, const FilterPart* part, const Box* tile, int64_t corner, int64_t vectors,
                            int64_t lanes, const uint64_t* marks) noexcept nogil:
    # In each row of a tile, from the cell `corner` on, takes `vectors` vectors of `lanes` pixels. With `marks` it
    # leaves out those that have none.
    cdef const Strided* layout = &worker.plan.pack.layout
    cdef int64_t* places = tables_of(worker).places
    cdef int64_t listed = 0
    cdef int64_t deep, down, vector, row
    for deep in range(tile.count[DEPTH]):
        for down in range(tile.count[HEIGHT]):
            row = corner + (deep * layout.step[DEPTH] + down * layout.step[HEIGHT]) // layout.itemsize
            for vector in range(vectors):
                places[listed] = (row + vector * lanes) * layout.itemsize
                listed += not marks or word_from(marks, row + vector * lanes) << (WORD_BITS - lanes) != 0
                if listed == BATCH_VECTORS:
                    correlate_batch(worker, part, listed, lanes)
                    listed = 0
    correlate_batch(worker, part, listed, lanes)


cdef void correlate_plainly(Worker* worker, const FilterPart* part, const Box* box,
                            const uint64_t* marks) noexcept nogil:
    # Adds the block to the untransformed sums of dw. `marks` may be NULL. If not, dy is 0 wherever it has none, and x
    # is finite. A row's last vector is a short one, so that no tap meets a NaN that its formula does not read.
    require(worker.plan.for_dw)
    cdef int64_t lanes = worker.plan.simd.lanes
    cdef int64_t corner, rest
    cdef Box tile
    cdef int half
    for half in range(2):
        tile, corner = tile_box(worker.plan, box, half), half * cell_count(worker.plan) // 2
        rest = tile.count[WIDTH] % lanes
        if pixels_of(tile.count):
            correlate_columns(worker, part, &tile, corner, tile.count[WIDTH] // lanes, lanes, marks)
            correlate_columns(worker, part, &tile, corner + tile.count[WIDTH] - rest, rest != 0, rest, marks)
