# Counts of a layer's work, and the limits of a core, from which the algorithms make their estimates.
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.plan cimport Plan, output_pixels
from convgrad._cpu.kernels.simd cimport Microkernel
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, gcd
from convgrad._cpu.runtime.processor cimport cache_size


cdef enum:
    LONG_FILTER_TAPS = 64
    MAX_COUNTED_TAPS = 1024  # along an axis, for counting their products to be cheap


cdef inline int64_t panel_vectors(const Microkernel* microkernel, int64_t vectors) noexcept nogil:
    # The most in a panel, among so many. Where pairs are usual, threes are taken if they leave no vector alone.
    cdef bint pairs_leave_one = microkernel.usual_nr == 2 and vectors % 2
    return 3 if pairs_leave_one and vectors % 3 != 1 and microkernel.max_mr[3] else microkernel.usual_nr


cdef inline double fmas_for(const Plan* plan, int64_t vectors) noexcept nogil:
    # What it costs to multiply one value by so many vectors, in FMAs at the peak rate. A panel of a single vector needs
    # a load for each FMA, and stays well below that rate.
    cdef bint has_lone_vector = vectors == 1 or (panel_vectors(plan.simd.broadcast, vectors) == 2 and vectors % 2)
    return vectors + has_lone_vector * (1 / plan.tuning.one_vector_speed - 1)


cdef inline double vectors_for_outs(const Plan* plan) noexcept nogil:
    # The same for all output channels of a group, side by side.
    return fmas_for(plan, ceil_div(plan.outs, plan.simd.lanes))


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


cdef inline int64_t taps_per_phase(const Plan* plan) noexcept nogil:
    # At most.
    cdef const Axis* conv
    cdef int64_t taps = 1
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        taps *= ceil_div(conv.kernel, conv.stride // gcd(conv.stride, conv.dilation) if plan.pack.backward else 1)
    return taps


cdef inline double terms_per_result(const Plan* plan) noexcept nogil:
    # The length of the sum behind one element of y or dx, on average. A pixel of dx meets only one phase of the taps.
    return <double>plan.ins * plan.taps / (phases_of(&plan.job.geometry) if plan.pack.backward else 1)


cdef inline int64_t result_length(const Plan* plan, int axis) noexcept nogil:
    cdef const Axis* conv = &plan.job.geometry.axis[axis]
    return conv.input if plan.pack.backward else conv.output


cdef inline double result_pixels(const Plan* plan) noexcept nogil:
    return <double>plan.job.geometry.batch * result_length(plan, 0) * result_length(plan, 1) * result_length(plan, 2)


cdef inline double pixel_tap_pairs(const Plan* plan, bint backward) noexcept nogil:
    # The products of one input channel with one output channel, in a sum that gathers. They include those with padding.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double pairs = <double>plan.job.geometry.batch * plan.taps
    cdef int axis
    for axis in range(3):
        pairs *= <double>axes[axis].input / axes[axis].stride if backward else axes[axis].output
    return pairs


cdef inline double summed_pixels(const Plan* plan, bint backward) noexcept nogil:
    # The pixels of the result that some tap reaches.
    return pixel_tap_pairs(plan, backward) / plan.taps * (phases_of(&plan.job.geometry) if backward else 1)


cdef inline double image_elements(const Plan* plan) noexcept nogil:
    # Of x and y, as far as the windows reach them. Each takes a cycle or so to come from memory, or to go there.
    cdef const Geometry* shape = &plan.job.geometry
    return shape.groups * (summed_pixels(plan, True) * shape.in_channels + output_pixels(plan) * shape.out_channels)


cdef inline bint has_near_images(const Plan* plan) noexcept nogil:
    # Whether what a pass for y or dx reads and writes is small enough to be found in L3. The x that dw reads was saved
    # long before.
    cdef double size = image_elements(plan) * plan.source.array.itemsize
    return not plan.for_dw and size < plan.tuning.near_images_l3 * cache_size(3)


cdef inline double weight_count(const Plan* plan) noexcept nogil:
    return <double>plan.ins * plan.outs * plan.taps


cdef inline double share_meeting_source(const Axis* conv, bint backward) noexcept nogil:
    # Of the products along an axis, those that take no padding.
    cdef double useful = 0
    cdef int64_t tap, shift
    if not 1 < conv.kernel <= MAX_COUNTED_TAPS or conv.input == 0:
        return 1
    for tap in range(conv.kernel):
        shift = conv.before - tap * conv.dilation
        useful += (clamp(ceil_div(shift + conv.input, conv.stride), 0, conv.output)
                   - clamp(ceil_div(shift, conv.stride), 0, conv.output))
    return max(useful / (<double>conv.input / conv.stride if backward else conv.output), 1) / conv.kernel


cdef inline double unpadded_share(const Plan* plan) noexcept nogil:
    # The same over all axes, going forward.
    cdef const Axis* axes = plan.job.geometry.axis
    return (share_meeting_source(&axes[0], False) * share_meeting_source(&axes[1], False)
            * share_meeting_source(&axes[2], False))


cdef inline double product_vectors(const Plan* plan) noexcept nogil:
    # The products in the formula of one group with stride 1, in full vectors.
    return result_pixels(plan) * weight_count(plan) / plan.simd.lanes


cdef inline double load_bound_cycles(const Plan* plan) noexcept nogil:
    # Under a long filter with few outputs, what is loaded serves too few products to keep the FMA units busy. A plain
    # sum of one group then takes a cycle for each vector of products, and along a single signal more. Elsewhere, 0.
    if plan.taps < LONG_FILTER_TAPS or 2 * plan.outs > plan.simd.lanes:
        return 0
    cdef bint is_signal = plan.ins * plan.outs == 1 and plan.taps == plan.job.geometry.axis[2].kernel
    return product_vectors(plan) / (plan.tuning.signal_speed if is_signal else 1)
