"""The Fourier scheme, for long filters without stride or dilation: when it applies, and when it pays."""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.fourier.dw cimport collect_dw, correlate_block
from convgrad._cpu.conv.fourier.image cimport fourier_block
from convgrad._cpu.conv.fourier.planner cimport choose_tiles, plan_fourier
from convgrad._cpu.conv.fourier.spectra cimport transform_filter
from convgrad._cpu.conv.fourier.state cimport Fourier, fourier_of
from convgrad._cpu.conv.fourier.tiles cimport fill_tables
from convgrad._cpu.conv.job cimport NONNEGATIVE, ZERO_TAPS
from convgrad._cpu.conv.plan cimport ERROR_BOUNDED, Algorithm, Estimate, Plan, pattern_of
from convgrad._cpu.conv.roofline cimport LONG_FILTER_TAPS, load_bound_cycles
from convgrad._cpu.conv.worker cimport pack_filter
from convgrad._cpu.runtime.team cimport Team

cdef enum:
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


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    # Short filters never pay, and the search for their tiles would slow a small call.
    if plan.taps < LONG_FILTER_TAPS or not suits(plan):
        return
    cdef double cycles = choose_tiles(plan)
    cdef double break_even = cycles
    if not plan.for_dw and pattern_of(plan) >= NONNEGATIVE:
        # Only a transform shows which results are too faint for it, and these may be all.
        break_even /= plan.tuning.risked_share
    # Where the formula's loads are the limit, it is only worth it if it does less than those.
    if not 0 < load_bound_cycles(plan) <= break_even:
        estimates[0] = Estimate(cycles, break_even)


cdef void prepare(const Plan* plan, Team* team) noexcept nogil:
    fill_tables(plan, team.shared + plan.shared_at)
    if not plan.for_dw:
        pack_filter(plan, team, transform_filter, fourier_of(plan).spectra)


cdef const char* variants[2]
variants[:] = [b"fourier", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"fourier", variants=&variants[0], accuracy=ERROR_BOUNDED, tolerates=ZERO_TAPS, state_bytes=sizeof(Fourier),
    accepts=accepts, estimate=estimate, plan_image=plan_fourier, plan_dw=plan_fourier, plan_fused_dx=NULL,
    prepare=prepare, begin_task=NULL, image_block=fourier_block, dw_block=correlate_block,
    inverse_transform_dw=collect_dw,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
