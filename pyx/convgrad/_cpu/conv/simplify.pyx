"""Rewrites a job's geometry into one that gives the same results with less work."""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.runtime.integers cimport ceil_div, clamp
from convgrad._cpu.runtime.processor cimport get_tuning
from convgrad._cpu.tensor.strided cimport DEPTH, WIDTH, Strided

cdef enum:
    SCATTER_SLOWNESS = 8  # an entry of a trimmed dw takes so many times as long to write as one of a whole dw


cdef Axis without_idle_taps(const Axis* conv) noexcept nogil:
    # Drops the taps that read padding at every output, with that padding. For 2 pixels under 7 taps and a padding of 3:
    #
    #     padded input   . . . x x . . .
    #     output 0       0 1 2 3 4 5 6           taps 2 to 4 are kept, with a padding of 1
    #     output 1         0 1 2 3 4 5 6
    #
    # No padding may turn negative, so that what is left is a layer that a caller could give.
    cdef Axis kept = conv[0]
    cdef int64_t last_start = (conv.output - 1) * conv.stride
    cdef int64_t spare_after = last_start + (conv.kernel - 1) * conv.dilation + conv.stride - conv.before - conv.input
    cdef int64_t first = min(ceil_div(conv.before - last_start, conv.dilation), conv.before // conv.dilation)
    cdef int64_t end = max(ceil_div(conv.before + conv.input, conv.dilation),
                           conv.kernel - spare_after // conv.dilation)
    first = clamp(first, 0, conv.kernel - 1)
    kept.kernel, kept.before = clamp(end, first + 1, conv.kernel) - first, conv.before - first * conv.dilation
    if kept.kernel == 1:
        kept.dilation = 1
    return kept


cdef bint trim_filter(Job* job) noexcept nogil:
    # On an image smaller than the kernel, most taps may never meet a pixel. Returns whether any were dropped.
    cdef Axis* axes = job.geometry.axis
    cdef Axis kept[3]
    cdef Strided* filters[2]
    cdef Strided* filter
    cdef double kept_share = 1
    cdef int axis
    for axis in range(3):
        kept[axis] = without_idle_taps(&axes[axis])
        kept_share *= <double>kept[axis].kernel / axes[axis].kernel
    # What is left of dw is written in scattered pieces, which few pixels do not pay for. dx is decided alike, so that
    # it is the same with and without dw. The costs are per weight, in pixels.
    cdef double pixels = <double>job.geometry.batch * axes[0].output * axes[1].output * axes[2].output
    cdef double scattering = get_tuning().scattering_pixels if job.backward else 0
    cdef double trimmed_cost = kept_share * (pixels + scattering)
    cdef double whole_cost = pixels + scattering / SCATTER_SLOWNESS
    if trimmed_cost >= get_tuning().trimmed_share * whole_cost:
        return False
    filters[:] = [&job.w, &job.dw]
    for axis in range(3):
        for filter in filters:
            filter.data += (axes[axis].before - kept[axis].before) // axes[axis].dilation * filter.step[DEPTH + axis]
            filter.step[DEPTH + axis] *= kept[axis].kernel > 1  # an axis of length 1 has a step of 0
        axes[axis] = kept[axis]
    return True


cdef inline bint reads_own_pixel(const Axis* conv) noexcept nogil:
    return conv.kernel == 1 and conv.stride == 1 and conv.input == conv.output and conv.before == 0


cdef inline bint rows_follow_on(const Strided* image, int axis, int64_t width) noexcept nogil:
    # This holds for an absent image too, whose steps are all 0.
    return image.step[DEPTH + axis] == image.step[WIDTH] * width


cdef bint can_join(const Job* job, int axis) noexcept nogil:
    cdef int64_t width = job.geometry.axis[2].input
    return (rows_follow_on(&job.x.array, axis, width) and rows_follow_on(&job.dy.array, axis, width)
            and rows_follow_on(&job.output.array, axis, width)
            and rows_follow_on(&job.output.epilogue.added, axis, width))


cdef void join_rows(Job* job) noexcept nogil:
    # Under a 1x1 kernel, rows that follow each other in the memory of every image are one long row.
    cdef Axis* axes = job.geometry.axis
    cdef int axis
    if job.x.border or not reads_own_pixel(&axes[2]) or axes[2].input < 2:
        return
    for axis in range(1, -1, -1):
        if not reads_own_pixel(&axes[axis]) or (axes[axis].input > 1 and not can_join(job, axis)):
            return
        axes[2].input = axes[2].output = axes[2].input * axes[axis].input
        axes[axis].input = axes[axis].output = 1


cdef void widen_stride_of_single_output(Job* job) noexcept nogil:
    # With one output, any stride gives the same layer. At the kernel's size each pixel of dx takes only its one tap,
    # where otherwise it would take them all, nearly all on padding.
    cdef Axis* axes = job.geometry.axis
    cdef int axis
    for axis in range(3):
        if axes[axis].output > 1 or axes[axis].dilation > 1:
            return
    for axis in range(3):
        axes[axis].stride = max(axes[axis].stride, axes[axis].kernel)


cdef bint simplify_job(Job* job) noexcept nogil:
    cdef bint is_trimmed = trim_filter(job)
    join_rows(job)
    if job.backward:
        widen_stride_of_single_output(job)
    return is_trimmed
