"""What vol2col and col2vol share: their operands, and how they are cut into tasks."""

from convgrad._cpu.runtime.integers cimport CACHE_LINE, balanced_size, ceil_div
from convgrad._cpu.runtime.processor cimport cache_size, get_tuning, simd_for
from convgrad._cpu.tensor.blocking cimport block_bytes, divide_blocks, fit_blocks, place_block, whole_block
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, GROUP, array_in, image_array, is_planar


cdef void begin_columns(Columns* work, const ColumnsProblem* problem, Kind kind, const int64_t* size) noexcept nogil:
    # Blocks are cut from images of this `size`.
    cdef int64_t alignment[3]
    cdef int axis
    work.simd, work.channels, work.vol = simd_for(kind), problem.geometry.in_channels, image_array(&problem.vol, 1)
    work.vol.kind, work.vol.itemsize = kind, problem.itemsize
    work.col = array_in(&work.vol, problem.col)
    work.col.step[BATCH], work.col.step[CHANNEL] = problem.col_step[0], problem.col_step[1]
    for axis in range(3):
        work.col.step[DEPTH + axis], alignment[axis] = problem.col_step[5 + axis], 1
    whole_block(&work.blocks, problem.geometry.batch, size, alignment)


cdef void cut_columns(Columns* work, Footprint* footprint, double chunk_share, int64_t threads) noexcept nogil:
    # `footprint` has one channel's source. A chunk is the channels that fit `chunk_share` of a block's room uncut.
    cdef double budget = get_tuning().columns_block_l2 * cache_size(2)
    footprint.per_output, footprint.row_cost, footprint.cache_share = 0, get_tuning().planar_row_pixels, 1
    cdef int64_t fitting = <int64_t>(chunk_share * budget / block_bytes(&work.blocks, footprint))
    work.chunk = balanced_size(work.channels, max(fitting, 1 if is_planar(&work.vol) else CACHE_LINE // work.vol.itemsize), 1)
    work.chunks = ceil_div(work.channels, work.chunk)
    footprint.per_source *= work.chunk
    fit_blocks(&work.blocks, footprint, budget)
    cdef int64_t per_block = work.chunks * work.classes[0] * work.classes[1] * work.classes[2]
    while threads > 1 and work.blocks.count * per_block < 8 * threads and divide_blocks(&work.blocks, footprint, 2):
        pass
    work.tasks = work.blocks.count * per_block


cdef void place_task(const Columns* work, int64_t task, Box* box, int64_t* classes) noexcept nogil:
    cdef int axis
    box.start[GROUP], box.count[GROUP] = 0, 1
    box.start[CHANNEL], task = task % work.chunks * work.chunk, task // work.chunks
    box.count[CHANNEL] = min(work.chunk, work.channels - box.start[CHANNEL])
    for axis in range(2, -1, -1):
        classes[axis], task = task % work.classes[axis], task // work.classes[axis]
    place_block(&work.blocks, task, box)
