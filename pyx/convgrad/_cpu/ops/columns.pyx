"""What vol2col and col2vol share: their operands, and how they are cut into pieces."""

from convgrad._cpu.runtime.integers cimport LINE, ceil_div, even_size
from convgrad._cpu.runtime.processor cimport cache_size, get_tuning, leaves_for
from convgrad._cpu.tensor.blocking cimport block_bytes, cut_blocks, fit_blocks, place_block, whole_block
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, GROUP, array_in, image_array, is_planar


cdef void begin_columns(Columns* work, const ColumnsProblem* problem, Kind kind, const int64_t* size) noexcept nogil:
    # Blocks are cut from images of this `size`.
    cdef int64_t quantum[3]
    cdef int axis
    work.leaves, work.channels, work.vol = leaves_for(kind), problem.geometry.in_channels, image_array(&problem.vol, 1)
    work.vol.kind, work.vol.itemsize = kind, problem.itemsize
    work.col = array_in(&work.vol, problem.col)
    work.col.step[BATCH], work.col.step[CHANNEL] = problem.col_step[0], problem.col_step[1]
    for axis in range(3):
        work.col.step[DEPTH + axis], quantum[axis] = problem.col_step[5 + axis], 1
    whole_block(&work.blocks, problem.geometry.batch, size, quantum)


cdef void cut_columns(Columns* work, Footprint* footprint, double chunk_share, int64_t threads) noexcept nogil:
    # `footprint` has one channel's source. A chunk is the channels that fit `chunk_share` of a block's room uncut.
    cdef double budget = get_tuning().columns_block_l2 * cache_size(2)
    footprint.per_output, footprint.row_cost, footprint.cache_share = 0, get_tuning().planar_row_pixels, 1
    cdef int64_t fitting = <int64_t>(chunk_share * budget / block_bytes(&work.blocks, footprint))
    work.chunk = even_size(work.channels, max(fitting, 1 if is_planar(&work.vol) else LINE // work.vol.itemsize), 1)
    work.chunks = ceil_div(work.channels, work.chunk)
    footprint.per_source *= work.chunk
    fit_blocks(&work.blocks, footprint, budget)
    cdef int64_t per_block = work.chunks * work.classes[0] * work.classes[1] * work.classes[2]
    while threads > 1 and work.blocks.count * per_block < 8 * threads and cut_blocks(&work.blocks, footprint, 2):
        pass
    work.pieces = work.blocks.count * per_block


cdef void place_piece(const Columns* work, int64_t piece, Box* box, int64_t* classes) noexcept nogil:
    cdef int axis
    box.start[GROUP], box.count[GROUP] = 0, 1
    box.start[CHANNEL], piece = piece % work.chunks * work.chunk, piece // work.chunks
    box.count[CHANNEL] = min(work.chunk, work.channels - box.start[CHANNEL])
    for axis in range(2, -1, -1):
        classes[axis], piece = piece % work.classes[axis], piece // work.classes[axis]
    place_block(&work.blocks, piece, box)
