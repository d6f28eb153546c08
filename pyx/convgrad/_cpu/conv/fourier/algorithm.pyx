"""The Fourier scheme, for long filters without stride or dilation: when it applies, and when it pays."""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.fourier.dw cimport collect_dw, correlate_block
from convgrad._cpu.conv.fourier.image cimport fourier_block
from convgrad._cpu.conv.fourier.planner cimport choose_tiles, plain_sum_cycles, plan_fourier
from convgrad._cpu.conv.fourier.spectra cimport transform_filter
from convgrad._cpu.conv.fourier.state cimport Fourier
from convgrad._cpu.conv.fourier.tiles cimport fill_tables
from convgrad._cpu.conv.job cimport NONNEGATIVE, ZERO_TAPS
from convgrad._cpu.conv.plan cimport ERROR_BOUNDED, Algorithm, Plan, pattern_of

cdef enum:
    MIN_TAPS = 64  # below this it never pays, and searching for its tiles would slow a small call
    MAX_INS = 256  # whose results one accumulator adds up


cdef bint suits(const Plan* plan) noexcept nogil:
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.input == 0 or conv.stride > 1 or (conv.kernel > 1 and conv.dilation > 1):
            return False
    return plan.ins <= MAX_INS


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    return suits(plan) and choose_tiles(plan) < INFINITY


cdef double estimate(Plan* plan, double to_beat, int* variant) noexcept nogil:
    # With few outputs the others' estimates only rank them against each other, so their products are counted here.
    cdef double plain = plain_sum_cycles(plan)
    cdef double cycles = choose_tiles(plan) if plan.taps >= MIN_TAPS and suits(plan) else INFINITY
    if 2 * plan.outs > plan.simd.lanes:
        plain = to_beat
    elif plan.ins * plan.outs == 1 and plan.taps == plan.job.geometry.axis[2].kernel:
        plain /= plan.tuning.signal_speed
    variant[0] = 0
    if not plan.for_dw and pattern_of(plan) >= NONNEGATIVE and cycles > plan.tuning.risked_share * plain:
        return INFINITY  # only a transform shows which results are too faint, and these may be all
    return to_beat * cycles / plain if cycles < plain else INFINITY


cdef const char* variants[2]
variants[:] = [b"fourier", NULL]
cdef Algorithm algorithm = Algorithm(
    variants=&variants[0], accuracy=ERROR_BOUNDED, tolerates=ZERO_TAPS, state_bytes=sizeof(Fourier), accepts=accepts,
    estimate=estimate, plan_image=plan_fourier, plan_dw=plan_fourier, plan_fused_dx=NULL, prepare=fill_tables,
    pack_filter=transform_filter, begin_task=NULL, image_block=fourier_block, screen_block=NULL,
    dw_block=correlate_block, collect=collect_dw, next=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
