# Counts of a layer's work, and the limits of a core, from which the algorithms make their estimates.
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.runtime.integers cimport ceil_div


cdef enum:
    LONG_FILTER_TAPS = 64


cdef inline double vectors_for_outs(const Plan* plan) noexcept nogil:
    # What it costs to multiply one value by all output channels of a group, side by side in vectors: in FMAs at the
    # peak rate. A single vector needs a load for each FMA, and stays well below that rate.
    cdef int64_t vectors = ceil_div(plan.outs, plan.simd.lanes)
    return vectors if vectors > 1 else 1 / plan.tuning.one_vector_speed


cdef inline double phases_of(const Geometry* shape) noexcept nogil:
    # A strided convolution is a polyphase filter: so many classes of taps read different pixels of x.
    cdef double phases = 1
    cdef int axis
    for axis in range(3):
        phases *= min(shape.axis[axis].kernel, shape.axis[axis].stride)
    return phases


cdef inline int64_t phase_length(const Axis* conv, bint backward) noexcept nogil:
    # The results along an axis that the same taps reach, or 1 if there are none.
    return max(ceil_div(conv.input, conv.stride) if backward else conv.output, 1)


cdef inline double terms_per_result(const Plan* plan) noexcept nogil:
    # The length of the sum behind one element of y or dx, on average. A pixel of dx meets only one phase of the taps.
    return <double>plan.ins * plan.taps / (phases_of(&plan.job.geometry) if plan.pack.backward else 1)


cdef inline int64_t result_length(const Plan* plan, int axis) noexcept nogil:
    cdef const Axis* conv = &plan.job.geometry.axis[axis]
    return conv.input if plan.pack.backward else conv.output


cdef inline double product_vectors(const Plan* plan) noexcept nogil:
    # The products in the formula of one group with stride 1, in full vectors.
    cdef double results = <double>plan.job.geometry.batch * result_length(plan, 0) * result_length(plan, 1)
    return results * result_length(plan, 2) * plan.taps * plan.ins * plan.outs / plan.simd.lanes


cdef inline double load_bound_cycles(const Plan* plan) noexcept nogil:
    # Under a long filter with few outputs, what is loaded serves too few products to keep the FMA units busy. A plain
    # sum of one group then takes a cycle for each vector of products, and along a single signal more. Elsewhere, 0.
    if plan.taps < LONG_FILTER_TAPS or 2 * plan.outs > plan.simd.lanes:
        return 0
    cdef bint is_signal = plan.ins * plan.outs == 1 and plan.taps == plan.job.geometry.axis[2].kernel
    return product_vectors(plan) / (plan.tuning.signal_speed if is_signal else 1)
