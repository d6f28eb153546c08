"""The steps of planning that are the same for every algorithm."""

from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport STREAM, WRITE
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.runtime.processor cimport get_tuning
from convgrad._cpu.runtime.team cimport reserve, useful_threads
from convgrad._cpu.tensor.blocking cimport whole_block
from convgrad._cpu.tensor.strided cimport AXES, CHANNEL, GROUP, OUT, is_planar, real_array

cdef enum:
    # The scratch that one pass may take on one thread is so many bytes, and so many copies of the filter. That is well
    # inside the documented bound, which a call's passes share, and which should leave room for more threads.
    SCRATCH_ALLOWANCE = 28 << 20
    FILTER_COPIES = 12
    LAST_ATTEMPT = 8  # whose blocks are 1/128 of the usual


cdef void plan_within_bound(Planner planner, Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil:
    # Plans a pass so that its scratch keeps to the memory bound, and reserves that scratch. A block's footprint is only
    # an estimate, so the scratch itself decides. It is that of one thread, or the bits would follow the size of the
    # team. Threads that have no room are left out later.
    cdef Team alone = team[0]
    cdef int attempt
    alone.size = 1
    for attempt in range(LAST_ATTEMPT + 1):
        planner(plan, fused_dx, job, &alone, attempt)
        if plan.shared_bytes + plan.local_bytes <= SCRATCH_ALLOWANCE + FILTER_COPIES * team.filter_bytes:
            break
    if useful_threads(team, cycles_to_share(plan)) > 1:
        planner(plan, fused_dx, job, team, attempt)
    reserve(team, plan.shared_bytes, plan.local_bytes)


cdef void begin_plan(Plan* plan, const Job* job, bint backward, int attempt) noexcept nogil:
    # Sets all that the estimates need, and the defaults that an algorithm may change.
    cdef const Axis* axes = job.geometry.axis
    memset(plan, 0, sizeof(Plan) - STATE_BYTES)  # the chooser clears the state
    plan.job, plan.simd, plan.tuning = job, job.simd, get_tuning()
    plan.taps = axes[0].kernel * axes[1].kernel * axes[2].kernel
    orient(plan, backward)
    plan.footprint.cache_share = 1.0 / (1 << max(attempt - 1, 0))
    add_buffer(&plan.local_bytes, sizeof(Worker))
    # Prefetching the output behind the arithmetic is cheaper than streaming a finished block out to it.
    plan.mode = WRITE if job.output.mode == STREAM else job.output.mode
    plan.block = plan.sums.layout = real_array(job.simd, NULL)
    plan.sums.lanes, plan.filter_factor = 1, 1


cdef void orient(Plan* plan, bint backward) noexcept nogil:
    # Going forward the pass packs x, and its blocks are of y or dy. Going `backward` it packs dy, and they are of x.
    # All channels of a group start as one chunk.
    cdef const Job* job = plan.job
    plan.pack.backward, plan.source, plan.w = backward, &job.dy if backward else &job.x, job.w
    plan.ins, plan.outs = job.geometry.in_channels, job.geometry.out_channels
    if backward:
        plan.ins, plan.outs = plan.outs, plan.ins
        plan.w.step[OUT], plan.w.step[CHANNEL] = job.w.step[CHANNEL], job.w.step[OUT]
    plan.chunk_groups, plan.chunk_outs, plan.chunk_rows = 1, plan.outs, plan.ins * plan.taps


cdef void begin_footprint(const Plan* plan, bint over_x, Footprint* footprint, int64_t* size) noexcept nogil:
    # For blocks of x or of y, notes how much of the other image a block reads. Sets `size` to the spatial size of their
    # own image.
    cdef const Source* source = &plan.job.dy if over_x else &plan.job.x
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        size[axis] = conv.input if over_x else conv.output
        footprint.taps[axis] = conv.kernel
        footprint.density[axis] = 1.0 / conv.stride if over_x else min(conv.stride, conv.kernel * conv.dilation)
        footprint.halo[axis] = <double>(conv.kernel - 1) * conv.dilation / (conv.stride if over_x else 1)
    footprint.row_cost = (
        plan.tuning.planar_row_pixels if is_planar(&source.array) else plan.tuning.interleaved_row_pixels)


cdef void begin_blocks(Plan* plan, bint over_x, const int64_t* alignment) noexcept nogil:
    # Starts with one block over all of x or of y. The caller adds the bytes per pixel to the footprint, and then
    # divides the block. Blocks will start at multiples of `alignment`.
    cdef int64_t size[3]
    begin_footprint(plan, over_x, &plan.footprint, size)
    whole_block(&plan.blocks, plan.job.geometry.batch, size, alignment)


cdef void block_extent(const Plan* plan, int64_t channels, int64_t* extent) noexcept nogil:
    # The size of the largest block along all six axes, with a chunk's groups of so many channels.
    cdef int axis
    for axis in range(AXES):
        extent[axis] = plan.blocks.extent[axis]
    extent[GROUP], extent[CHANNEL] = plan.chunk_groups, channels
