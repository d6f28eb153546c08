"""What vol2col and col2vol share: their operands, and how they are cut into tasks."""

from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, balanced_size, ceil_div
from convgrad._cpu.runtime.processor cimport cache_size, get_tuning, simd_for
from convgrad._cpu.tensor.blocking cimport block_bytes, divide_blocks, fit_blocks, place_block, whole_block
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, GROUP, array_in, image_array, is_planar

cdef enum:
    MIN_TASKS_PER_THREAD = 8  # so that the threads finish close together


cdef void begin_columns(Columns* work, const ColumnsProblem* problem, Kind kind, const int64_t* size) noexcept nogil:
    # Sets the operands, whose elements are moved as `kind`, and one block over images of this `size`.
    cdef int64_t alignment[3]
    cdef int axis
    work.simd, work.channels, work.vol = simd_for(kind), problem.geometry.in_channels, image_array(&problem.vol, 1)
    work.vol.kind, work.vol.itemsize = kind, problem.itemsize
    work.col = array_in(&work.vol, problem.col)
    work.col.step[BATCH], work.col.step[CHANNEL] = problem.col_step[COL_BATCH], problem.col_step[COL_CHANNEL]
    for axis in range(3):
        work.col.step[DEPTH + axis], alignment[axis] = problem.col_step[COL_OUTPUTS + axis], 1
    whole_block(&work.blocks, problem.geometry.batch, size, alignment)


cdef void plan_tasks(Columns* work, Footprint* footprint, double chunk_share, int64_t threads) noexcept nogil:
    # Chooses the chunks and the blocks, once `work.classes` is set. `footprint` comes with the source of one channel,
    # and is changed to a chunk's. A chunk is as many whole channels as fit in `chunk_share` of a block's budget.
    cdef double budget = get_tuning().columns_block_l2 * cache_size(2)
    footprint.per_output, footprint.row_cost, footprint.cache_share = 0, get_tuning().planar_row_pixels, 1
    cdef int64_t fitting = <int64_t>(chunk_share * budget / block_bytes(&work.blocks, footprint))
    cdef int64_t min_chunk = 1 if is_planar(&work.vol) else CACHE_LINE // work.vol.itemsize  # so as to use whole lines
    work.chunk = balanced_size(work.channels, max(fitting, min_chunk), 1)
    work.chunks = ceil_div(work.channels, work.chunk)
    footprint.per_source *= work.chunk
    fit_blocks(&work.blocks, footprint, budget)
    cdef int64_t per_block = work.chunks * work.classes[0] * work.classes[1] * work.classes[2]
    while threads > 1 and work.blocks.count * per_block < MIN_TASKS_PER_THREAD * threads:
        if not divide_blocks(&work.blocks, footprint, 2):
            break
    work.tasks = work.blocks.count * per_block


cdef void place_task(const Columns* work, int64_t task, Box* box, int64_t* classes) noexcept nogil:
    # Sets `box` to the task's channels and block, and `classes` to its class along each axis.
    require(0 <= task < work.tasks)
    cdef int axis
    box.start[GROUP], box.count[GROUP] = 0, 1
    box.start[CHANNEL], task = task % work.chunks * work.chunk, task // work.chunks
    box.count[CHANNEL] = min(work.chunk, work.channels - box.start[CHANNEL])
    for axis in range(2, -1, -1):
        classes[axis], task = task % work.classes[axis], task // work.classes[axis]
    place_block(&work.blocks, task, box)
