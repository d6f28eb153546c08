"""Divides a pass into enough tasks for its threads, and finds where a task lies. plan.pxd has the drawing."""

from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.epilogue cimport MEASURE, has_step
from convgrad._cpu.conv.plan cimport ERROR_BOUNDED, chunks_of
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div, clamp, round_up
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint, block_bytes, divide_blocks, place_block
from convgrad._cpu.tensor.strided cimport CHANNEL, GROUP, pixels_of

cdef enum:
    PARTIAL_BYTES = 4 << 20  # for all splits' partial results; a larger filter is divided into chunks instead

# When a pass has enough tasks. These were found by measurement.
cdef enum:
    SMALL_TEAM = 8  # threads, which go on until all have as many tasks
    EVEN_ENOUGH_PERCENT = 93  # a larger team stops once its threads are busy for so much of the time
    TASKS_TO_EVEN_OUT = 6  # per thread, from which it no longer matters that some threads get one more
    TASKS_PER_THREAD = 8  # beyond this, the blocks of an image are joined into runs

# What a task does besides its products, roughly, in cycles for each element. More tasks do more of it again.
cdef double PACKING_CYCLES = 0.6  # for a cell of an image
cdef double FILTER_CYCLES = 0.3  # to fetch a weight, or to store one of dw
cdef double TRANSFORM_FACTOR = 4  # by which a transform makes either dearer

# A way to divide a pass.
cdef struct Division:
    Blocking blocks
    int64_t chunk_groups
    int64_t chunk_outs
    int64_t chunk_rows
    double cycles  # from finishing_cycles

# An image pass that sums over its blocks has these whatever the team, if it is long enough.
cdef enum:
    FIXED_BLOCKS = 8
    SMALL_BLOCK_PIXELS = 512  # which is not divided for that
    MAX_MEASURED_SPLITS = 6 * MAX_SPLITS  # statistics are cheaper to merge than a partial dw


cdef inline int64_t row_span(const Plan* plan) noexcept nogil:
    # The rows of dw that are divided into chunks together. A chunk of some of a channel's taps ends with that channel.
    return plan.taps if plan.chunk_rows < plan.taps else plan.ins * plan.taps


cdef void count_chunks(Plan* plan) noexcept nogil:
    # Brings the counts of chunks and tasks up to date with the size of a chunk, and with the splits.
    require(plan.chunk_groups > 0 and plan.chunk_outs > 0 and plan.chunk_rows > 0)
    plan.group_chunks = ceil_div(plan.job.geometry.groups, plan.chunk_groups)
    plan.out_chunks = ceil_div(plan.outs, plan.chunk_outs)
    plan.row_chunks = plan.ins * plan.taps // row_span(plan) * ceil_div(row_span(plan), plan.chunk_rows)
    plan.tasks = plan.splits * chunks_of(plan)


cdef inline bint leaves_threads_idle(int64_t tasks, int64_t threads) noexcept nogil:
    if tasks >= TASKS_TO_EVEN_OUT * threads:
        return False
    return 100 * tasks < (100 if threads <= SMALL_TEAM else <int64_t>EVEN_ENOUGH_PERCENT) * round_up(tasks, threads)


cdef double finishing_cycles(const Plan* plan, int64_t threads) noexcept nogil:
    # Until the last thread has finished, if it gets the largest task and otherwise average ones.
    cdef double blocks = ceil_div(plan.blocks.count, plan.splits)
    cdef double groups = min(plan.chunk_groups, plan.job.geometry.groups)
    cdef double outs = min(plan.chunk_outs, plan.outs)
    cdef double ins = <double>plan.chunk_rows / plan.taps
    cdef double pixels = blocks * pixels_of(plan.blocks.extent)
    cdef double share = (pixels / pixels_of(plan.blocks.size) * groups / plan.job.geometry.groups
                         * outs / plan.outs * ins / plan.ins)
    cdef Footprint cells = plan.footprint
    cells.per_source, cells.per_output = ins, outs
    cdef double moves = groups * (blocks * block_bytes(&plan.blocks, &cells) * PACKING_CYCLES
                                  + outs * plan.chunk_rows * FILTER_CYCLES)
    cdef double largest = share * plan.cycles + moves * (
        TRANSFORM_FACTOR if plan.algorithm.accuracy == ERROR_BOUNDED else 1)
    return largest + (ceil_div(plan.tasks, threads) - 1) * largest / (share * plan.tasks)


cdef void keep_if_faster(const Plan* plan, int64_t threads, Division* best) noexcept nogil:
    cdef double cycles = finishing_cycles(plan, threads)
    if cycles < best.cycles:
        best.blocks, best.chunk_groups = plan.blocks, plan.chunk_groups
        best.chunk_outs, best.chunk_rows, best.cycles = plan.chunk_outs, plan.chunk_rows, cycles


cdef inline void adopt(Plan* plan, const Division* division) noexcept nogil:
    plan.blocks, plan.chunk_groups = division.blocks, division.chunk_groups
    plan.chunk_outs, plan.chunk_rows = division.chunk_outs, division.chunk_rows


cdef inline bint shrink(int64_t* chunk, int64_t total, int64_t unit) noexcept nogil:
    # Makes about half as many chunks again, and at least one more. Returns False if they cannot be smaller.
    if chunk[0] <= unit or total <= unit:
        return False
    cdef int64_t chunks = ceil_div(total, chunk[0])
    chunks += max(chunks // 2, 1)
    chunk[0] = min(balanced_size(total, ceil_div(total, chunks), unit), (chunk[0] - 1) // unit * unit)
    return True


cdef inline bint shrink_channels(Plan* plan, int64_t group_unit, int64_t out_unit) noexcept nogil:
    # Groups come first, since they share no operand.
    return (shrink(&plan.chunk_groups, plan.job.geometry.groups, group_unit)
            or shrink(&plan.chunk_outs, plan.outs, out_unit))


cdef bint divide_image_further(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil:
    # More blocks mean reading the filter more often, and more chunks mean packing the source more often, so the longer
    # side of the product is divided. Returns False if neither can be.
    cdef bint has_few_pixels = pixels_of(plan.blocks.extent) < 2 * plan.chunk_outs * plan.chunk_groups
    if has_few_pixels and shrink_channels(plan, group_unit, out_unit):
        return True
    return (divide_blocks(&plan.blocks, &plan.footprint, <double>round_up(plan.tasks, threads) / plan.tasks)
            or shrink_channels(plan, group_unit, out_unit))


cdef void parallelize_image(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil:
    cdef bint measures = has_step(&plan.job.output.epilogue, MEASURE)
    # Statistics and the gradient of a border are sums over blocks, so those blocks must not follow the threads.
    cdef bint has_fixed_blocks = measures or plan.job.output.border != NULL
    if has_fixed_blocks and plan.cycles > FIXED_BLOCKS * plan.tuning.split_cycles:
        while plan.blocks.count < FIXED_BLOCKS and pixels_of(plan.blocks.extent) > SMALL_BLOCK_PIXELS:
            divide_blocks(&plan.blocks, &plan.footprint, 2)

    # The pass is divided step by step until the tasks come out even. An earlier step may still be the faster.
    cdef Division best
    best.cycles = INFINITY
    while True:
        plan.splits = plan.blocks.count
        count_chunks(plan)
        keep_if_faster(plan, threads, &best)
        if not leaves_threads_idle(plan.tasks, threads):
            break
        if not (shrink_channels(plan, group_unit, out_unit) if has_fixed_blocks
                else divide_image_further(plan, threads, group_unit, out_unit)):
            break

    adopt(plan, &best)
    plan.splits = plan.blocks.count
    count_chunks(plan)

    # So far each block is a split. Where there are many, they are joined into runs.
    cdef int64_t moments_bytes = plan.job.geometry.groups * plan.outs * sizeof(Moments)
    cdef int64_t polls = <int64_t>min(plan.cycles / CYCLES_BETWEEN_POLLS, <double>INT32_MAX)
    if measures:
        plan.splits = clamp(PARTIAL_BYTES // moments_bytes, 1, min(plan.splits, <int64_t>MAX_MEASURED_SPLITS))
    else:
        plan.splits = min(plan.splits, ceil_div(max(TASKS_PER_THREAD * threads, polls), chunks_of(plan)))
    count_chunks(plan)


cdef void split_sum(Plan* plan, double terms, int64_t finest_chunks) noexcept nogil:
    # Fixes, from the shape alone, the splits of dw's sum over pixels, which has `terms` terms. There are as many as are
    # nearly free. If the filter makes only `finest_chunks` chunks at best, there are also enough for a large team.
    cdef const Geometry* shape = &plan.job.geometry
    cdef double partial_bytes = shape.groups * (
        <double>plan.ins * plan.outs * plan.taps * plan.simd.real_bytes + sizeof(double) * shape.out_channels)
    cdef double for_large_team = 2 * ceil_div(MAX_SPLITS, finest_chunks) - 1  # so that rounding down leaves enough
    cdef double wanted = min(max(terms / TERMS_PER_SPLIT, for_large_team), <double>MAX_SPLITS,
                             plan.cycles / plan.tuning.split_cycles, PARTIAL_BYTES / partial_bytes)
    plan.splits = 1  # a power of 2, which the usual teams share evenly
    while 2 * plan.splits <= wanted:
        plan.splits *= 2
    while plan.blocks.count < plan.splits:
        if not divide_blocks(&plan.blocks, &plan.footprint, <double>plan.splits / plan.blocks.count):
            break
    if plan.blocks.count < 2 * plan.splits:  # some splits would be twice as long as others
        plan.splits = plan.blocks.count


cdef void parallelize_dw(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit,
                         int64_t row_unit) noexcept nogil:
    # The splits are fixed, so only the chunks shrink: along the input channels or the output channels, whichever a
    # chunk has more of.
    cdef int64_t rows = plan.ins * plan.taps
    cdef bint has_more_ins
    cdef Division best
    best.cycles = INFINITY
    count_chunks(plan)
    keep_if_faster(plan, threads, &best)
    while leaves_threads_idle(plan.tasks, threads):
        has_more_ins = plan.chunk_rows > plan.chunk_outs * plan.taps
        if not ((has_more_ins and shrink(&plan.chunk_rows, rows, row_unit))
                or shrink_channels(plan, group_unit, out_unit) or shrink(&plan.chunk_rows, rows, row_unit)):
            break
        count_chunks(plan)
        keep_if_faster(plan, threads, &best)
    adopt(plan, &best)
    count_chunks(plan)


cdef void locate_block(const Plan* plan, int64_t task, int64_t block, Box* box, int64_t* first_row,
                       int64_t* rows) noexcept nogil:
    # The pixels of a block with the channels of a task, and that task's rows of dw.
    # Tasks are numbered [split][chunk of groups][chunk of outs][chunk of rows].
    require(0 <= task < plan.tasks and 0 <= block < plan.blocks.count)
    cdef int64_t chunk = task % chunks_of(plan)
    cdef int64_t row_chunk = chunk % plan.row_chunks
    cdef int64_t out_chunk = chunk // plan.row_chunks % plan.out_chunks
    cdef int64_t group_chunk = chunk // plan.row_chunks // plan.out_chunks
    cdef int64_t span = row_span(plan)
    cdef int64_t chunks_per_span = ceil_div(span, plan.chunk_rows)
    cdef int64_t row_in_span = row_chunk % chunks_per_span * plan.chunk_rows
    first_row[0] = row_chunk // chunks_per_span * span + row_in_span
    rows[0] = min(plan.chunk_rows, span - row_in_span)
    place_block(&plan.blocks, block, box)
    box.start[CHANNEL] = out_chunk * plan.chunk_outs
    box.count[CHANNEL] = min(plan.chunk_outs, plan.outs - box.start[CHANNEL])
    box.start[GROUP] = group_chunk * plan.chunk_groups
    box.count[GROUP] = min(plan.chunk_groups, plan.job.geometry.groups - box.start[GROUP])
