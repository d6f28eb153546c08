"""The variant for dw of few output channels: a vector holds adjacent pixels of a row.

    C[in][tap][out] += sum over pixel of A[in][pixel + tap] * B[out][pixel]        MR rows of dw by NR output channels

The lanes are summed at the end, by the `inner` microkernel. Both packs are planar. dw.pyx has the loops.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.state cimport SUMMED_LANES_INS, Cost, Direct, direct_of
from convgrad._cpu.conv.gemm cimport INNER_RUN_BYTES
from convgrad._cpu.conv.in_place cimport is_pointwise
from convgrad._cpu.conv.move_costs cimport Packing, in_place_cycles, other_image_cycles, pack_cycles
from convgrad._cpu.conv.plan cimport Plan, output_pixels
from convgrad._cpu.conv.roofline cimport weight_count
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.strided cimport PLANAR, WIDTH, Strided, vector_bytes


cdef bint accepts(const Plan* plan) noexcept nogil:
    return plan.for_dw


cdef bint has_dense_rows(const Plan* plan, const Strided* image) noexcept nogil:
    return image.step[WIDTH] == image.itemsize


cdef bint can_read(const Plan* plan, const Strided* x) noexcept nogil:
    return has_dense_rows(plan, x) and plan.job.geometry.axis[2].stride == 1


cdef double move_cycles(const Plan* plan) noexcept nogil:
    cdef const Tuning* tuning = plan.tuning
    cdef double cycles = other_image_cycles(plan, PLANAR, 1) + weight_count(plan) * tuning.weight_transpose_cycles
    if is_pointwise(plan) and can_read(plan, &plan.source.array):
        return cycles + in_place_cycles(plan)
    return cycles + pack_cycles(plan, Packing(
        backward=False, order=PLANAR, unit_steps=True, groups=1, outs=plan.outs,
        channels=min(plan.ins, <int64_t>SUMMED_LANES_INS), l2_share=tuning.direct_dw_block_l2))


cdef Cost estimate(const Plan* plan) noexcept nogil:
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t width = plan.job.geometry.axis[2].output
    if plan.outs >= plan.simd.lanes or width == 0:  # the output channels then fill the lanes themselves
        return Cost(INFINITY, 0)
    cdef double terms = output_pixels(plan) / width * plan.ins * plan.taps  # a row of pixels, for a row of dw
    cdef double vectors = terms * ceil_div(width, plan.simd.lanes)
    cdef double tiles = ceil_div(plan.outs, plan.simd.inner.usual_nr)  # each of which loads the pack
    cdef double folds = vectors * plan.outs * vector_bytes(plan.simd) / INNER_RUN_BYTES + weight_count(plan)
    return Cost(vectors * (plan.outs / tuning.inner_speed + tiles * tuning.straddling_cycles * FMAS_PER_CYCLE),
                terms * tiles * tuning.inner_term_cycles + folds * tuning.fold_cycles + move_cycles(plan))


cdef void configure(Plan* plan) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    direct.order = direct.pack_order = PLANAR
    direct.outs_per_vector = 1


SUMMED_PIXEL_LANES = Variant(
    name=b"summed pixel lanes", lane_axis=WIDTH, sums_lanes=True, accepts=accepts, estimate=estimate,
    configure=configure, plan_terms=NULL, lay_out_filter=NULL, can_read=can_read, can_write=has_dense_rows,
    lay_out_sums=NULL, pack_filter=NULL, add_phase=NULL, gather_block=NULL,
)
