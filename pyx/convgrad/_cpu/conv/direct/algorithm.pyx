"""The direct sum, which takes any pass: its variants and microkernels."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.bfloat16_dot cimport BFLOAT16_DOT
from convgrad._cpu.conv.direct.channel_lanes cimport CHANNEL_LANES, CHANNEL_LANES_IN_PLACE
from convgrad._cpu.conv.direct.dw cimport direct_dw_block, plan_direct_dw
from convgrad._cpu.conv.direct.fma cimport FMA
from convgrad._cpu.conv.direct.group_lanes cimport GROUP_LANES
from convgrad._cpu.conv.direct.image cimport direct_block, pack_direct_filter
from convgrad._cpu.conv.direct.input_lanes cimport INPUT_LANES
from convgrad._cpu.conv.direct.pixel_lanes cimport PIXEL_LANES
from convgrad._cpu.conv.direct.planner cimport plan_direct_fused_dx, plan_direct_image
from convgrad._cpu.conv.direct.state cimport Cost, Direct, GemmConfig, Variant, adopt_variant, block_overhead
from convgrad._cpu.conv.direct.summed_pixel_lanes cimport SUMMED_PIXEL_LANES
from convgrad._cpu.conv.job cimport NAN_CONFINED, WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport Algorithm, Estimate, Plan

cdef enum:
    VARIANT_COUNT = 6
    CONFIG_COUNT = 2

# In both lists a tie goes to the earlier one.
cdef const Variant* variants[VARIANT_COUNT]
variants[:] = [&GROUP_LANES, &CHANNEL_LANES, &CHANNEL_LANES_IN_PLACE, &PIXEL_LANES, &INPUT_LANES, &SUMMED_PIXEL_LANES]
cdef const GemmConfig* configs[CONFIG_COUNT]
configs[:] = [&FMA, &BFLOAT16_DOT]


cdef const GemmConfig* fastest_config(const Plan* plan, const Variant* variant) noexcept nogil:
    cdef const GemmConfig* best = NULL
    cdef const GemmConfig* config
    for config in configs:
        if config.find_microkernel(plan, variant) and (not best or config.estimate(plan) < best.estimate(plan)):
            best = config
    return best


cdef bint accepts(Plan* plan, int variant) noexcept nogil:
    return variants[variant].accepts(plan)


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    cdef int index
    cdef double cycles
    cdef Cost cost
    for index in range(VARIANT_COUNT):
        if variants[index].accepts(plan):
            cost = variants[index].estimate(plan)
            cycles = cost.fmas * fastest_config(plan, variants[index]).estimate(plan)
            estimates[index] = Estimate(cycles, cost.overhead + block_overhead(plan, variants[index]), cycles)


cdef void adopt_choice(Plan* plan) noexcept nogil:
    adopt_variant(plan, variants[plan.variant], fastest_config(plan, variants[plan.variant]))


cdef void plan_image(Plan* plan, int64_t threads) noexcept nogil:
    adopt_choice(plan)
    plan_direct_image(plan, threads)


cdef void plan_fused_dx(Plan* plan, const int64_t* extent) noexcept nogil:
    adopt_choice(plan)
    plan_direct_fused_dx(plan, extent)


cdef void plan_dw(Plan* plan, int64_t threads) noexcept nogil:
    adopt_choice(plan)
    plan_direct_dw(plan, threads)


cdef const char* names[VARIANT_COUNT + 1]  # the last stays NULL
for _index in range(<int>VARIANT_COUNT):
    names[<int>_index] = variants[<int>_index].name
cdef Algorithm algorithm = Algorithm(
    name=b"direct", variants=&names[0], accuracy=NAN_CONFINED, tolerates=WHOLE_NUMBERS, state_bytes=sizeof(Direct),
    accepts=accepts, estimate=estimate, plan_image=plan_image, plan_dw=plan_dw, plan_fused_dx=plan_fused_dx,
    prepare=pack_direct_filter, begin_task=NULL, image_block=direct_block, dw_block=direct_dw_block,
    inverse_transform_dw=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
