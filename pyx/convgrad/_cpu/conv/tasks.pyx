"""Divides a pass into enough tasks for its threads, and finds where a task lies. plan.pxd has the drawing."""

from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.job cimport ERROR_BOUNDED
from convgrad._cpu.conv.plan cimport chunks_of
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div, clamp, round_up
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint, block_bytes, divide_blocks, place_block, set_parts
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, GROUP, pixels_of

cdef enum:
    PARTIAL_BYTES = 16 << 20  # for all splits' partial results; a larger filter is divided into chunks instead

# When a pass has enough tasks. These were found by measurement.
cdef enum:
    SMALL_TEAM = 8  # threads, which go on until all have as many tasks
    EVEN_ENOUGH_PERCENT = 93  # a larger team stops once its threads are busy for so much of the time
    TASKS_TO_EVEN_OUT = 6  # per thread, from which it no longer matters that some threads get one more
    TASKS_PER_THREAD = 8  # beyond this, the blocks of an image are joined into runs

# What a task does besides its products, roughly, in cycles for each element. More tasks do more of it again.
cdef double PACKING_CYCLES = 0.6  # for a cell of an image
cdef double FILTER_CYCLES = 0.3  # to fetch a weight, or to store one of dw
cdef double TRANSFORM_FACTOR = 4  # by which a transform, or quantising, makes either dearer
cdef double PROLOGUE_FACTOR = 3  # by which packing dy is dearer if it has to be formed from a norm's gradient

cdef struct Chunk:
    int64_t groups
    int64_t outs
    int64_t rows

# A way to divide a pass.
cdef struct Division:
    Blocking blocks
    Chunk chunk
    double cycles  # from finishing_cycles

# An image pass that sums over its blocks has these whatever the team, if it is long enough.
cdef enum:
    FIXED_BLOCKS = 8
    SMALL_BLOCK_PIXELS = 512  # which is not divided for that
    MAX_MEASURED_SPLITS = 6 * LARGE_TEAM  # statistics are cheaper to merge than a partial dw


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


cdef double largest_share(const Plan* plan) noexcept nogil:
    # The share of the pass's products that its largest task has.
    cdef double pixels = <double>ceil_div(plan.blocks.count, plan.splits) * pixels_of(plan.blocks.extent)
    return (pixels / pixels_of(plan.blocks.size) * min(<double>plan.chunk_groups / plan.job.geometry.groups, 1.0)
            * min(<double>plan.chunk_outs / plan.outs, 1.0) * plan.chunk_rows / (plan.ins * plan.taps))


cdef inline double finishing_share(const Plan* plan, int64_t threads) noexcept nogil:
    # The share that the last thread to finish does, if it gets the largest task and otherwise average ones.
    return largest_share(plan) + (ceil_div(plan.tasks, threads) - 1.0) / plan.tasks


cdef inline bint leaves_threads_idle(const Plan* plan, int64_t threads) noexcept nogil:
    if plan.tasks >= TASKS_TO_EVEN_OUT * threads:
        return False
    if threads <= SMALL_TEAM:
        return plan.tasks % threads != 0
    return finishing_share(plan, threads) * threads * EVEN_ENOUGH_PERCENT > 100


cdef double finishing_cycles(const Plan* plan, int64_t threads) noexcept nogil:
    # Until the last thread has finished, with the moves that each of its tasks makes.
    cdef double outs = min(plan.chunk_outs, plan.outs)
    cdef Footprint cells = plan.footprint
    cells.per_source, cells.per_output = <double>plan.chunk_rows / plan.taps, outs
    if plan.job.dy.norm and plan.pack.backward:
        cells.per_source *= PROLOGUE_FACTOR
    elif plan.job.dy.norm:
        cells.per_output *= PROLOGUE_FACTOR
    cdef double moves = min(plan.chunk_groups, plan.job.geometry.groups) * (
        ceil_div(plan.blocks.count, plan.splits) * block_bytes(&plan.blocks, &cells) * PACKING_CYCLES
        + outs * plan.chunk_rows * FILTER_CYCLES * plan.filter_factor)
    if plan.algorithm.accuracy <= ERROR_BOUNDED:
        moves *= TRANSFORM_FACTOR
    return finishing_share(plan, threads) * (plan.cycles + moves / largest_share(plan))


cdef void keep_if_faster(const Plan* plan, int64_t threads, Division* best) noexcept nogil:
    cdef double cycles = finishing_cycles(plan, threads)
    if cycles < best.cycles:
        best.blocks, best.cycles = plan.blocks, cycles
        best.chunk = Chunk(plan.chunk_groups, plan.chunk_outs, plan.chunk_rows)


cdef inline void adopt(Plan* plan, const Division* division) noexcept nogil:
    plan.blocks, plan.chunk_groups = division.blocks, division.chunk.groups
    plan.chunk_outs, plan.chunk_rows = division.chunk.outs, division.chunk.rows


cdef inline int64_t size_of_part(int64_t total, int64_t parts, int64_t unit, int64_t largest) noexcept nogil:
    # The smallest that makes no more than so many parts, unless that is over the `largest`.
    return min(round_up(ceil_div(total, max(parts, 1)), unit), largest)


cdef void try_chunks(Plan* plan, int64_t threads, int64_t chunks, Chunk unit, Chunk largest,
                     Division* best) noexcept nogil:
    # Tries the ways to make so many chunks. Groups are divided first, since they share no operand.
    cdef int64_t rows = plan.ins * plan.taps
    cdef int64_t chunks_per_group = ceil_div(plan.outs, largest.outs) * ceil_div(rows, largest.rows)
    cdef int64_t out_chunks
    plan.chunk_groups = size_of_part(plan.job.geometry.groups, chunks // chunks_per_group, unit.groups, largest.groups)
    chunks_per_group = max(chunks // ceil_div(plan.job.geometry.groups, plan.chunk_groups), chunks_per_group)
    cdef int64_t most_out_chunks = min(chunks_per_group, ceil_div(plan.outs, unit.outs))
    for out_chunks in range(ceil_div(plan.outs, largest.outs), most_out_chunks + 1):
        plan.chunk_outs = size_of_part(plan.outs, out_chunks, unit.outs, largest.outs)
        if ceil_div(plan.outs, plan.chunk_outs) == out_chunks:  # or else it has been tried
            plan.chunk_rows = size_of_part(rows, chunks_per_group // out_chunks, unit.rows, largest.rows)
            count_chunks(plan)
            keep_if_faster(plan, threads, best)


cdef void divide_channels(Plan* plan, int64_t threads, Chunk unit) noexcept nogil:
    # For a pass whose splits are fixed: tries the chunks that give each thread one task, two tasks, and so on.
    cdef Chunk largest = Chunk(plan.chunk_groups, plan.chunk_outs, plan.chunk_rows)
    cdef Division best
    best.cycles = INFINITY
    count_chunks(plan)
    keep_if_faster(plan, threads, &best)
    cdef int64_t rounds = ceil_div(plan.tasks, threads)
    while rounds <= TASKS_TO_EVEN_OUT and leaves_threads_idle(plan, threads):
        try_chunks(plan, threads, rounds * threads // plan.splits, unit, largest, &best)
        adopt(plan, &best)
        count_chunks(plan)
        rounds += 1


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
    cdef double channels = plan.chunk_outs * plan.chunk_groups
    cdef bint has_few_pixels = pixels_of(plan.blocks.extent) < 2 * channels * plan.filter_factor
    if has_few_pixels and shrink_channels(plan, group_unit, out_unit):
        return True
    return (divide_blocks(&plan.blocks, &plan.footprint, <double>round_up(plan.tasks, threads) / plan.tasks)
            or shrink_channels(plan, group_unit, out_unit))


cdef void divide_image(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil:
    # Step by step, until the tasks come out even. An earlier step may still be the faster.
    cdef Division best
    best.cycles = INFINITY
    while True:
        plan.splits = plan.blocks.count
        count_chunks(plan)
        keep_if_faster(plan, threads, &best)
        if not (leaves_threads_idle(plan, threads) and divide_image_further(plan, threads, group_unit, out_unit)):
            break
    adopt(plan, &best)
    plan.splits = plan.blocks.count
    count_chunks(plan)


cdef inline void even_out_batch(Blocking* blocks) noexcept nogil:
    # 32 images in 10 blocks have up to 4 in each, and so do 8 blocks, which are all alike.
    set_parts(blocks, BATCH, ceil_div(blocks.size[BATCH], blocks.extent[BATCH]))


cdef void fix_blocks(Plan* plan) noexcept nogil:
    # Chooses the blocks from the shape alone. A long pass gets several, so that a team has some to share.
    if plan.cycles > FIXED_BLOCKS * plan.tuning.split_cycles:
        while plan.blocks.count < FIXED_BLOCKS and pixels_of(plan.blocks.extent) > SMALL_BLOCK_PIXELS:
            divide_blocks(&plan.blocks, &plan.footprint, 2)
    even_out_batch(&plan.blocks)
    plan.splits = plan.blocks.count


cdef void parallelize_image(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil:
    cdef bint measures = plan.job.output.epilogue.measures
    # Statistics and the gradient of a border are sums over blocks, so those blocks must not follow the threads.
    if measures or plan.job.output.border:
        fix_blocks(plan)
        divide_channels(plan, threads, Chunk(group_unit, out_unit, plan.chunk_rows))
    else:
        divide_image(plan, threads, group_unit, out_unit)

    # So far each block is a split. Where there are many, they are joined into runs.
    cdef int64_t moments_bytes = plan.job.geometry.groups * plan.outs * sizeof(Moments)
    cdef int64_t polls = <int64_t>min(plan.cycles / CYCLES_BETWEEN_POLLS, <double>INT32_MAX)
    if measures:
        plan.splits = clamp(PARTIAL_BYTES // moments_bytes, 1, min(plan.splits, <int64_t>MAX_MEASURED_SPLITS))
    else:
        plan.splits = min(plan.splits, ceil_div(max(TASKS_PER_THREAD * threads, polls), chunks_of(plan)))
    count_chunks(plan)


cdef void split_sum(Plan* plan, double cheap_splits, int64_t max_splits, int64_t finest_chunks) noexcept nogil:
    # Fixes, from the shape alone, the splits of dw's sum over pixels. There are as many as are nearly free. If the
    # filter makes only `finest_chunks` chunks at best, there are also enough for a large team.
    cdef const Geometry* shape = &plan.job.geometry
    cdef double partial_bytes = shape.groups * (
        <double>plan.ins * plan.outs * plan.taps * plan.simd.real_bytes + sizeof(double) * shape.out_channels)
    cdef double for_large_team = 2 * ceil_div(LARGE_TEAM, finest_chunks) - 1  # so that rounding down leaves enough
    cdef double wanted = min(max(cheap_splits, min(for_large_team, <double>LARGE_TEAM)), <double>max_splits,
                             plan.cycles / plan.tuning.split_cycles, PARTIAL_BYTES / partial_bytes)
    even_out_batch(&plan.blocks)
    plan.splits = 1  # a power of 2, which the usual teams share evenly, or else the most
    while 2 * plan.splits <= wanted:
        plan.splits *= 2
    if wanted == max_splits:
        plan.splits = max_splits
    while plan.blocks.count < plan.splits:
        if not divide_blocks(&plan.blocks, &plan.footprint, <double>plan.splits / plan.blocks.count):
            break
    if plan.blocks.count < 2 * plan.splits:  # some splits would be twice as long as others
        plan.splits = plan.blocks.count


cdef void parallelize_dw(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit,
                         int64_t row_unit) noexcept nogil:
    divide_channels(plan, threads, Chunk(group_unit, out_unit, row_unit))  # since the splits are fixed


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
