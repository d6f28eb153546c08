"""The direct sum with products of 16-bit integers, for algorithm="fast": when it applies, and when it pays.

Its blocks, packs and loops are those of ../direct/, for the variants that broadcast one factor. Only the GEMM differs.

    ../integer_gemm.pyx     quantises both factors and multiplies them
    ../integer_check.pyx    sends dw back to be summed in reals, if the rounding would show

Quantising costs a few cycles for each vector of either factor, so both sides of the product have to be long.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.channel_lanes cimport CHANNEL_LANES, CHANNEL_LANES_IN_PLACE
from convgrad._cpu.conv.direct.dw cimport direct_dw_block, plan_direct_dw
from convgrad._cpu.conv.direct.fma cimport FMA
from convgrad._cpu.conv.direct.image cimport direct_block, pack_direct_filter
from convgrad._cpu.conv.direct.pixel_lanes cimport PIXEL_LANES
from convgrad._cpu.conv.direct.planner cimport plan_direct_image
from convgrad._cpu.conv.direct.state cimport Cost, Direct, Variant, adopt_variant, block_overhead
from convgrad._cpu.conv.direct.strips cimport strips_share
from convgrad._cpu.conv.job cimport FEWER_DIGITS, GENERAL
from convgrad._cpu.conv.plan cimport Algorithm, Estimate, Plan, output_pixels
from convgrad._cpu.conv.roofline cimport phases_of, summed_pixels, terms_per_result
from convgrad._cpu.kernels.simd cimport MAX_QUANTIZED_TERMS
from convgrad._cpu.runtime.processor cimport integer_microkernel
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.strided cimport is_planar

cdef enum:
    VARIANT_COUNT = 3
    MIN_VECTORS = 2  # of input channels

cdef const Variant* variants[VARIANT_COUNT]
variants[:] = [&CHANNEL_LANES, &CHANNEL_LANES_IN_PLACE, &PIXEL_LANES]


cdef bint accepts(Plan* plan, int variant) noexcept nogil:
    return plan.simd.quantize_rows != NULL and integer_microkernel() != NULL and variants[variant].accepts(plan)


cdef bint could_gain(const Plan* plan, bint reads_in_place) noexcept nogil:
    # The terms have to lie side by side, in whole vectors. And each strip would quantise the filter again.
    return (plan.ins >= MIN_VECTORS * plan.simd.lanes and not (reads_in_place and is_planar(&plan.source.array))
            and output_pixels(plan) > 0 and strips_share(plan, reads_in_place) == 1)


cdef double cycles_per_fma(const Plan* plan) noexcept nogil:
    # For the products that one FMA would make, with their share of the quantising.
    cdef const Tuning* tuning = plan.tuning
    cdef bint backward = plan.pack.backward
    cdef double pixels = summed_pixels(plan, backward) / (phases_of(&plan.job.geometry) if backward else 1)
    cdef double rows = min(<double>plan.ins * plan.taps if plan.for_dw else pixels, <double>tuning.integer_block_pixels)
    cdef double columns = min(plan.outs, tuning.direct_chunk_channels)
    cdef double terms = min(output_pixels(plan) if plan.for_dw else terms_per_result(plan), <double>MAX_QUANTIZED_TERMS)
    cdef double for_sums = tuning.stepping_cycles / terms
    if plan.for_dw:
        for_sums += tuning.checking_cycles / output_pixels(plan)
    return 1 / (FMAS_PER_CYCLE * tuning.integer_speed) + tuning.quantizing_cycles * (1 / rows + 1 / columns) + for_sums


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    cdef double cycles
    cdef int index
    cdef Cost cost
    for index in range(VARIANT_COUNT):
        if accepts(plan, index) and could_gain(plan, variants[index] == &CHANNEL_LANES_IN_PLACE):
            cost = variants[index].estimate(plan)
            cycles = cost.fmas * cycles_per_fma(plan) + plan.tuning.integer_start_cycles / plan.job.geometry.groups
            estimates[index] = Estimate(cycles, cost.overhead + block_overhead(plan, variants[index]),
                                        cycles / plan.tuning.integer_share)


cdef void plan_image(Plan* plan, int64_t threads) noexcept nogil:
    adopt_variant(plan, variants[plan.variant], &FMA)  # the operands are packed as reals
    plan_direct_image(plan, threads)


cdef void plan_dw(Plan* plan, int64_t threads) noexcept nogil:
    adopt_variant(plan, variants[plan.variant], &FMA)
    plan_direct_dw(plan, threads)


cdef const char* names[VARIANT_COUNT + 1]
names[:] = [b"int16 channel lanes", b"int16 in-place channel lanes", b"int16 pixel lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"integer", variants=&names[0], accuracy=FEWER_DIGITS, tolerates=GENERAL, state_bytes=sizeof(Direct),
    accepts=accepts, estimate=estimate, plan_image=plan_image, plan_dw=plan_dw, plan_fused_dx=NULL,
    prepare=pack_direct_filter, begin_task=NULL, image_block=direct_block, dw_block=direct_dw_block,
    inverse_transform_dw=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
