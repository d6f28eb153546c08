"""The GEMM on explicit windows, which state.pxd describes: when it applies, and what it costs."""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport ceil
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.im2col.dw cimport dw_block, plan_dw
from convgrad._cpu.conv.im2col.dx cimport dx_block, plan_dx
from convgrad._cpu.conv.im2col.filter cimport copy_filter, has_dense_rows
from convgrad._cpu.conv.im2col.forward cimport forward_block, plan_forward
from convgrad._cpu.conv.im2col.state cimport RUN_CHANNELS, Im2col, column_channels
from convgrad._cpu.conv.im2col.windows cimport pays_to_transpose
from convgrad._cpu.conv.job cimport NAN_CONFINED, WHOLE_NUMBERS
from convgrad._cpu.conv.move_costs cimport (
    Piece, element_cycles, other_image_cycles, part_of_pixel_cycles, run_cycles, shared_line_cycles,
)
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, Algorithm, Estimate, Plan, Worker, output_pixels
from convgrad._cpu.conv.roofline cimport fmas_for, result_pixels, taps_per_phase, unpadded_share, weight_count
from convgrad._cpu.kernels.simd cimport MIN_VECTOR_RUN
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.strided cimport CHANNELS_ADJACENT, PLANAR, Box, is_planar

cdef enum:
    MAX_TAPS = 4096  # since the columns hold a channel's taps whole
    # The sums of y and dx stay in reals, which limits their length.
    MAX_Y_TERMS = 1 << 18
    MAX_DX_CHANNELS = 1 << 14


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    if plan.taps > MAX_TAPS:
        return False
    if plan.pack.backward:  # a cell of dx adds up its windows one by one
        return plan.ins <= MAX_DX_CHANNELS and taps_per_phase(plan) <= MAX_RUN_TERMS
    return plan.for_dw or plan.ins * plan.taps <= MAX_Y_TERMS


cdef double window_cycles(const Plan* plan) noexcept nogil:
    # To gather or add all windows of a group, as windows.pyx does it.
    cdef const Axis* across = &plan.job.geometry.axis[2]
    cdef int64_t channels = column_channels(plan)
    cdef bint by_vector = (across.kernel >= MIN_VECTOR_RUN and across.dilation == 1
                           and (plan.pack.backward or is_planar(&plan.source.array)))
    cdef int64_t run = across.kernel if by_vector else max(across.kernel, channels, across.output)
    cdef double entry_cycles = run_cycles(plan, run, by_vector)
    cdef bint has_adjacent_channels = not (plan.pack.backward or is_planar(&plan.source.array))
    if has_adjacent_channels and pays_to_transpose(plan, channels, across.kernel):
        entry_cycles = element_cycles(plan, &plan.source.array, Piece(PLANAR, 1, channels, across.kernel, 1))
    elif has_adjacent_channels and plan.taps == 1 and channels >= MIN_VECTOR_RUN:
        entry_cycles = run_cycles(plan, channels, True)
    if has_adjacent_channels:
        entry_cycles += part_of_pixel_cycles(plan, channels, plan.job.geometry.in_channels)
    cdef int64_t clipped = min(2 * min(ceil_div(across.before, across.stride), across.kernel), across.output - 1)
    cdef double unpadded = unpadded_share(plan)
    cdef double clearing = 0 if plan.pack.backward else (1 - unpadded) * plan.tuning.copy_cycles / plan.simd.lanes
    return output_pixels(plan) * plan.job.geometry.in_channels * (
        plan.taps * (unpadded * entry_cycles + clearing)
        + plan.tuning.move_start_cycles * (1 + clipped) / across.output / channels)


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    if not accepts(plan, 0):
        return
    cdef const Geometry* shape = &plan.job.geometry
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t channels = column_channels(plan)
    cdef int64_t vectors = ceil_div(channels * plan.taps, plan.simd.lanes)  # in a row of the columns
    cdef double rounds = <double>shape.in_channels / channels  # for which the columns are filled
    cdef double dy_elements = output_pixels(plan) * shape.out_channels
    cdef double fmas = fmas_for(plan, vectors)
    cdef int64_t gatherings = ceil_div(plan.outs, tuning.direct_dw_chunk_channels) if plan.for_dw else 1  # one a chunk
    cdef double overhead = tuning.block_start_cycles + gatherings * window_cycles(plan) + shared_line_cycles(plan)
    cdef Piece dy_piece = Piece(PLANAR if is_planar(&plan.job.dy.array) else CHANNELS_ADJACENT, 1, shape.out_channels,
                                shape.axis[2].output, 1)
    if plan.for_dw:
        overhead += weight_count(plan) * tuning.weight_copy_cycles
        overhead += (ceil(output_pixels(plan) / tuning.direct_dw_run_pixels) * shape.out_channels * vectors * rounds
                     * tuning.sum_start_cycles)
    else:
        overhead += weight_count(plan) * (
            tuning.weight_read_cycles + (0 if has_dense_rows(plan) else tuning.weight_copy_cycles))
        overhead += other_image_cycles(plan, PLANAR, 1)
    if plan.pack.backward and not is_planar(&plan.job.output.array):  # a block has only the columns' channels
        overhead += result_pixels(plan) * plan.outs * part_of_pixel_cycles(plan, channels, plan.outs)
    if plan.pack.backward:
        overhead += output_pixels(plan) * ceil_div(plan.ins, RUN_CHANNELS) * vectors * rounds * tuning.sum_start_cycles
    if plan.for_dw or plan.pack.backward:
        overhead += dy_elements * rounds * element_cycles(plan, &plan.job.dy.array, dy_piece)
    else:
        fmas = vectors / tuning.inner_speed
        overhead += dy_elements * ceil(rounds) * tuning.fold_cycles
    cdef double cycles = dy_elements * rounds * fmas / FMAS_PER_CYCLE
    estimates[0] = Estimate(cycles, overhead, cycles)


cdef void plan_image(Plan* plan, int64_t threads) noexcept nogil:
    (plan_dx if plan.pack.backward else plan_forward)(plan, threads)


cdef void image_block(Worker* worker, const Box* box) noexcept nogil:
    (dx_block if worker.plan.pack.backward else forward_block)(worker, box)


cdef const char* variants[2]
variants[:] = [b"im2col tap lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"im2col", variants=&variants[0], accuracy=NAN_CONFINED, tolerates=WHOLE_NUMBERS, state_bytes=sizeof(Im2col),
    accepts=accepts, estimate=estimate, plan_image=plan_image, plan_dw=plan_dw, plan_fused_dx=NULL, prepare=copy_filter,
    begin_task=NULL, image_block=image_block, dw_block=dw_block, inverse_transform_dw=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
