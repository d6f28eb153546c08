"""Plans y or dx by the direct sum: the size of a block, what is used in place, and the scratch."""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.direct.packs cimport place_source_pack
from convgrad._cpu.conv.direct.state cimport Direct, direct_of, slice_length
from convgrad._cpu.conv.direct.terms cimport drop_pack_from_footprint, longest_run
from convgrad._cpu.conv.factors cimport room_for_pixels
from convgrad._cpu.conv.gemm cimport GemmPlan, add_row_tables
from convgrad._cpu.conv.job cimport Output, can_stream_in_place, can_sum_in_place
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, RUNS_PER_FLUSH, begin_blocks, block_extent, uses_integers
from convgrad._cpu.conv.roofline cimport taps_per_phase
from convgrad._cpu.conv.skipping cimport suits_skipping
from convgrad._cpu.conv.tasks cimport count_chunks, parallelize_image
from convgrad._cpu.kernels.simd cimport ADD, MAX_QUANTIZED_TERMS, STREAM, Term
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, ceil_div
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport leaves_gaps
from convgrad._cpu.tensor.strided cimport AXES, CHANNEL, WIDTH, Strided, lay_out, real_kind, vector_bytes

cdef enum:
    MAX_ALIGNED_PHASES = 256  # up to which blocks of dx start on the stride, and so hold each phase equally often
    FEW_PIXELS_BLOCK_BYTES = 4 << 20
    PACKING_OVER_READING = 4  # how much longer it takes to pack a weight than to read a packed one


cdef void begin_image(Plan* plan) noexcept nogil:
    # Settles all that does not depend on the size of a block.
    cdef Direct* direct = direct_of(plan)
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double phases = <double>axes[0].stride * axes[1].stride * axes[2].stride
    cdef int64_t alignment[3]
    cdef int axis
    for axis in range(3):
        alignment[axis] = axes[axis].stride if plan.pack.backward and phases <= MAX_ALIGNED_PHASES else 1
    direct.rows_per_out, direct.max_chunk_outs = 1, plan.tuning.direct_chunk_channels
    direct.variant.plan_terms(plan, alignment)
    plan.sums.is_long = <double>slice_length(plan) * plan.taps > MAX_RUN_TERMS * RUNS_PER_FLUSH
    begin_blocks(plan, plan.pack.backward, alignment)


cdef inline double pixels_per_row(const Plan* plan) noexcept nogil:
    # Of a block, for each row of a phase's GEMM.
    cdef const Axis* axes = plan.job.geometry.axis
    return <double>axes[0].stride * axes[1].stride * axes[2].stride if plan.pack.backward else 1


cdef void size_blocks(Plan* plan, int64_t threads) noexcept nogil:
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t channel_bytes = plan.chunk_groups * plan.simd.real_bytes  # of one pixel
    plan.chunk_outs = balanced_size(plan.outs, direct.max_chunk_outs // plan.chunk_groups, direct.outs_per_vector)
    plan.footprint.per_source = direct.gemm.pack_ins * channel_bytes * direct.config.kr
    plan.footprint.per_output = plan.chunk_outs * channel_bytes * direct.rows_per_out
    plan.footprint.per_output += 2 * sizeof(int64_t)  # its entries in the tables of rows
    if direct.reads_windows_in_place:
        drop_pack_from_footprint(plan, &plan.footprint)
    cdef double room = plan.tuning.direct_block_l2 * cache_size(2)
    if uses_integers(plan):
        room = room_for_pixels(plan, room, plan.tuning.integer_block_pixels * pixels_per_row(plan))
    elif suits_skipping(plan, direct.gemm.microkernel, plan.outs, longest_run(plan)):
        room = room_for_pixels(plan, room, plan.tuning.skipping_block_pixels)
    if direct.packs_filter_as_used:  # each block would pack it again
        room, plan.filter_factor = FEW_PIXELS_BLOCK_BYTES, PACKING_OVER_READING
    fit_blocks(&plan.blocks, &plan.footprint, room)
    parallelize_image(plan, threads, plan.chunk_groups, direct.outs_per_vector)


cdef void place_filter(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.variant.lay_out_filter(plan)
    count_chunks(plan)
    if direct.packs_filter_as_used:
        plan.remark = "filter packed as it is used"
        direct.panels_at = add_buffer(&plan.local_bytes, plan.chunk_outs // plan.panel * direct.panel_bytes)
    else:
        plan.shared_bytes = plan.group_chunks * ceil_div(plan.outs, plan.panel) * direct.panel_bytes + CACHE_LINE


cdef bint has_aligned_vectors(const Plan* plan, const Strided* array) noexcept nogil:
    cdef int64_t vector = vector_bytes(plan.simd)
    cdef int lane_axis = direct_of(plan).variant.lane_axis
    cdef int axis
    for axis in range(AXES):
        if axis != lane_axis and array.step[axis] % vector:
            return False
    if lane_axis == WIDTH and plan.blocks.size[WIDTH] % plan.simd.lanes:
        return False
    return <uintptr_t>array.data % vector == 0


cdef bint can_write_in_place(const Plan* plan) noexcept nogil:
    # The microkernel then stores straight into the output. It has to finish each sum in one run, and to reach each
    # pixel.
    cdef const Direct* direct = direct_of(plan)
    cdef const Output* output = &plan.job.output
    cdef bint is_one_run = plan.ins <= direct.gemm.pack_ins and direct.gemm.pack_ins * plan.taps <= MAX_RUN_TERMS
    if uses_integers(plan) and plan.mode == ADD:  # their shorter runs would be added in another order than in a block
        is_one_run &= plan.ins * plan.taps <= MAX_QUANTIZED_TERMS
    return (is_one_run and not leaves_gaps(&plan.pack) and can_sum_in_place(output)
            and output.array.kind == real_kind(plan.simd) and direct.variant.can_write != NULL
            and direct.variant.can_write(plan, &output.array))


cdef void place_buffers(Plan* plan, bint may_work_in_place) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef GemmPlan* gemm = &direct.gemm
    cdef const Output* output = &plan.job.output
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t extent[AXES]
    block_extent(plan, gemm.pack_ins, extent)
    place_source_pack(plan, extent, may_work_in_place)
    direct.writes_in_place = may_work_in_place and can_write_in_place(plan)
    if direct.writes_in_place and can_stream_in_place(output) and has_aligned_vectors(plan, &output.array):
        plan.mode = STREAM

    # The block has its place even if it goes unused, so that the scratch does not depend on the output's address.
    extent[CHANNEL] = plan.chunk_outs
    plan.sums.size = plan.block_bytes = lay_out(&plan.block, direct.order, extent, plan.simd.lanes)
    plan.sums.at = plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)
    cdef int64_t rows = direct.variant.lay_out_sums(plan, extent)
    if plan.sums.is_long:
        plan.sums.totals_at = add_buffer(&plan.local_bytes, plan.sums.size // size * sizeof(double))

    cdef int64_t pack_terms = gemm.pack_ins * plan.taps
    add_row_tables(plan, gemm, rows)
    gemm.taps_at = add_buffer(&plan.local_bytes, taps_per_phase(plan) * sizeof(Term))
    gemm.terms_at = add_buffer(&plan.local_bytes, longest_run(plan) * sizeof(Term))
    direct.spare_weights_at = add_buffer(&plan.local_bytes, (direct.config.kr - 1) * plan.panel * pack_terms * size)


cdef void plan_direct_image(Plan* plan, int64_t threads) noexcept nogil:
    begin_image(plan)
    size_blocks(plan, threads)
    place_filter(plan)
    place_buffers(plan, True)


cdef void plan_direct_fused_dx(Plan* plan, const int64_t* extent) noexcept nogil:
    # The other pass's blocks need not start on whole vectors, so nothing is used in place.
    begin_image(plan)
    memcpy(plan.blocks.extent, extent, sizeof(plan.blocks.extent))
    place_filter(plan)
    place_buffers(plan, False)
