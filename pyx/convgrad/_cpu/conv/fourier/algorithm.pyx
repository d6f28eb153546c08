"""Convolution by FFT, for long filters without stride or dilation: when it applies, and when it pays.

It takes one input and one output channel at a time, with pixels in the lanes.

    state         the plan, and a drawing of overlap-save
    planner       the size of the transforms
    tiles         filling a pair of tiles, and the transforms, over the SIMD kernels of kernels/fourier.h
    image         y and dx, with spectra for the filter and levels for the image
    dw            dw
    plain_sums    what the transforms cannot make accurately enough; marks says which results those are
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.fourier.dw cimport fourier_dw_block, inverse_transform_fourier_dw
from convgrad._cpu.conv.fourier.image cimport fourier_block
from convgrad._cpu.conv.fourier.planner cimport choose_tiles, plan_fourier
from convgrad._cpu.conv.fourier.spectra cimport transform_filter
from convgrad._cpu.conv.fourier.state cimport Fourier, fourier_of
from convgrad._cpu.conv.fourier.tiles cimport fill_twiddle_tables
from convgrad._cpu.conv.job cimport ERROR_BOUNDED, NONNEGATIVE, ZERO_TAPS
from convgrad._cpu.conv.plan cimport Algorithm, Estimate, Plan, pattern_of
from convgrad._cpu.conv.roofline cimport LONG_FILTER_TAPS, load_bound_cycles
from convgrad._cpu.conv.worker cimport pack_filter
from convgrad._cpu.runtime.team cimport Team

cdef enum:
    MAX_INS = 256  # input channels, whose results are added up in one accumulator with no flush into float64


cdef bint suits_layer(const Plan* plan) noexcept nogil:
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.input == 0 or conv.stride > 1 or (conv.kernel > 1 and conv.dilation > 1):
            return False
    return plan.ins <= MAX_INS


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    return suits_layer(plan) and choose_tiles(plan) < INFINITY


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    # Short filters never pay, and the search for their tiles would slow a small call.
    if plan.taps < LONG_FILTER_TAPS or not suits_layer(plan):
        return
    cdef double cycles = choose_tiles(plan)
    cdef double break_even = cycles
    if not plan.for_dw and pattern_of(plan) >= NONNEGATIVE:
        # Only a transform shows which results are too small beside its noise. If all are, it was in vain.
        break_even /= plan.tuning.fourier_risked_share
    # Where a plain sum is bound by its loads, that bound is its true time, and the transforms have to beat it.
    cdef bint loses_to_plain_sum = 0 < load_bound_cycles(plan) <= break_even
    if not loses_to_plain_sum:
        estimates[0] = Estimate(cycles, 0, break_even)


cdef void prepare(const Plan* plan, Team* team) noexcept nogil:
    fill_twiddle_tables(plan, team.shared + plan.shared_at)
    if not plan.for_dw:
        pack_filter(plan, team, transform_filter, fourier_of(plan).spectra)


cdef const char* variants[2]
variants[:] = [b"fourier", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"fourier", variants=&variants[0], accuracy=ERROR_BOUNDED, tolerates=ZERO_TAPS, state_bytes=sizeof(Fourier),
    accepts=accepts, estimate=estimate, plan_image=plan_fourier, plan_dw=plan_fourier, plan_fused_dx=NULL,
    prepare=prepare, begin_task=NULL, image_block=fourier_block, dw_block=fourier_dw_block,
    inverse_transform_dw=inverse_transform_fourier_dw,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
