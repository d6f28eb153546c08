"""Turns a checked convolution into the passes that compute it, and runs them in order."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.dw_pass cimport plan_dw_pass, run_dw_pass
from convgrad._cpu.conv.image_pass cimport plan_image_pass, run_image_pass
from convgrad._cpu.conv.job cimport GENERAL, WHOLE_NUMBERS, EstimateCache, Pattern
from convgrad._cpu.conv.patterns cimport find_dw_pattern, find_image_pattern
from convgrad._cpu.conv.plan cimport ERROR_BOUNDED, NAN_CONFINED, Plan
from convgrad._cpu.conv.unread cimport may_skip_cells
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.integers cimport ceil_div, clamp
from convgrad._cpu.runtime.processor cimport get_tuning, simd_for, write_mode
from convgrad._cpu.tensor.loops cimport Loops, add_loop, begin_loops, merge_loops
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, DEPTH, GROUP, OUT, UNPACK, WIDTH, Strided, filter_array, image_array, move, real_array, volume_of,
    write_value,
)


cdef void begin_job(Job* job, const Geometry* geometry, const Image* x, const Image* w, const Image* y, bint backward,
                    bint direct_only) noexcept nogil:
    # Takes the operands that are read: x going forward, y as dy going backward, and x again for dw.
    memset(job, 0, sizeof(Job))
    job.geometry, job.backward, job.direct_only = geometry[0], backward, direct_only
    job.kind = y.kind if backward else x.kind
    job.simd = simd_for(job.kind)
    if x and x.present:
        job.x.array = image_array(x, geometry.groups)
    if geometry.border.mode:
        job.x.border = &job.geometry.border
        job.output.border = job.x.border if backward else NULL
    if w.present:
        job.w = filter_array(w, geometry.groups)
    if backward:
        job.dy.array = image_array(y, geometry.groups)


cdef void want_image(Job* job, const Image* result, bint accumulate) noexcept nogil:
    job.output.array = image_array(result, job.geometry.groups)
    job.output.channels = result.shape[1] // job.geometry.groups
    cdef double size = job.output.array.itemsize
    cdef int axis
    for axis in range(5):
        size *= result.shape[axis]
    job.output.mode, job.wants_image = write_mode(size, accumulate), size > 0


cdef void want_dw(Job* job, const Image* dw) noexcept nogil:
    job.dw, job.wants_dw = filter_array(dw, job.geometry.groups), True


cdef inline bint maps_straight(const Axis* conv) noexcept nogil:
    return conv.kernel == 1 and conv.stride == 1 and conv.input == conv.output and conv.before == 0


cdef Axis without_idle_taps(const Axis* conv) noexcept nogil:
    # Drops taps that read padding at every output, with that padding. What is left is a layer that a caller could give.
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
    cdef double share = 1
    cdef int axis
    for axis in range(3):
        kept[axis] = without_idle_taps(&axes[axis])
        share *= <double>kept[axis].kernel / axes[axis].kernel
    # What is left of dw is written piecemeal, which few pixels do not pay for. dx goes the same way.
    cdef double pixels = <double>job.geometry.batch * axes[0].output * axes[1].output * axes[2].output
    cdef double scattering = get_tuning().scattering_pixels if job.backward else 0
    if share * (pixels + scattering) >= get_tuning().trimmed_share * (pixels + scattering / 8):
        return False
    filters[:] = [&job.w, &job.dw]
    for axis in range(3):
        for filter in filters:
            filter.data += (axes[axis].before - kept[axis].before) // axes[axis].dilation * filter.step[DEPTH + axis]
            filter.step[DEPTH + axis] *= kept[axis].kernel > 1
        axes[axis] = kept[axis]
    return True


cdef void join_rows(Job* job) noexcept nogil:
    # Where a pixel reads only itself and every image's rows follow on, they are one long row.
    cdef Axis* axes = job.geometry.axis
    cdef const Strided* images[4]
    cdef int axis, image
    images[:] = [&job.x.array, &job.dy.array, &job.output.array, &job.output.residual]
    if job.x.border or not maps_straight(&axes[2]) or axes[2].input < 2:
        return
    for axis in range(1, -1, -1):
        if not maps_straight(&axes[axis]):
            return
        for image in range(4):
            if axes[axis].input > 1 and images[image].step[DEPTH + axis] != images[image].step[WIDTH] * axes[2].input:
                return
        axes[2].input = axes[2].output = axes[2].input * axes[axis].input
        axes[axis].input = axes[axis].output = 1


cdef void spread_single_output(Job* job) noexcept nogil:
    # With one output the stride is free. At the kernel's size, each pixel of dx takes its one tap,
    # where otherwise it would take them all, nearly all on padding.
    cdef Axis* axes = job.geometry.axis
    cdef int axis
    for axis in range(3):
        if axes[axis].output > 1 or axes[axis].dilation > 1:
            return
    for axis in range(3):
        axes[axis].stride = max(axes[axis].stride, axes[axis].kernel)


cdef inline bint transforms_image(const Schedule* schedule) noexcept nogil:
    return schedule.has_image and schedule.image.algorithm.accuracy == ERROR_BOUNDED


cdef inline bint transforms_dw(const Schedule* schedule) noexcept nogil:
    return schedule.has_dw and schedule.filter.algorithm.accuracy == ERROR_BOUNDED


cdef void plan_passes(Schedule* schedule, Team* team, Pattern image_pattern, Pattern dw_pattern) noexcept nogil:
    cdef Job* job = &schedule.job
    job.image_pattern, job.dw_pattern, schedule.has_image = image_pattern, dw_pattern, job.wants_image
    if schedule.has_dw:
        plan_dw_pass(&schedule.filter, &schedule.image, job, team)
        schedule.has_image &= not schedule.filter.writes_image
        if schedule.filter.algorithm.accuracy < NAN_CONFINED:
            schedule.plain_job = job[0]
            schedule.plain_job.wants_image = schedule.plain_job.dbias.present = False
            plan_dw_pass(&schedule.plain, NULL, &schedule.plain_job, team)
    if schedule.has_image:
        plan_image_pass(&schedule.image, job, team)
        schedule.max_image_splits = max(schedule.max_image_splits, schedule.image.splits)


cdef void size_other_plans(Schedule* schedule, Team* team) noexcept nogil:
    # Tells the team what the transforming passes would need for other values. It keeps the general plans.
    cdef Job job = schedule.job
    cdef Team sizing = team[0]
    cdef Plan other, fused_dx
    cdef Pattern covered = schedule.image.algorithm.tolerates if transforms_image(schedule) else WHOLE_NUMBERS
    while covered != WHOLE_NUMBERS:
        job.image_pattern = <Pattern>(covered + 1)
        plan_image_pass(&other, &job, &sizing)
        schedule.max_image_splits = max(schedule.max_image_splits, other.splits)
        covered = max(job.image_pattern, other.algorithm.tolerates)
    if transforms_dw(schedule):
        job.dw_pattern = WHOLE_NUMBERS
        plan_dw_pass(&other, &fused_dx, &job, &sizing)
    team.max_shared_bytes, team.max_local_bytes = sizing.max_shared_bytes, sizing.max_local_bytes


cdef void plan_for_operands(Schedule* schedule, Team* team) noexcept nogil:
    # Plans for general operands first. Only if that takes a transform are they looked at, and perhaps planned for anew.
    cdef int64_t shared_bytes = team.shared_bytes, local_bytes = team.local_bytes
    plan_passes(schedule, team, GENERAL, GENERAL)
    if not (transforms_image(schedule) or transforms_dw(schedule)) or schedule.job.relative_tolerance:
        return
    size_other_plans(schedule, team)
    if team.context.dry_run:
        return
    cdef Pattern of_image = find_image_pattern(&schedule.image) if transforms_image(schedule) else GENERAL
    cdef Pattern of_dw = find_dw_pattern(&schedule.job) if transforms_dw(schedule) else GENERAL
    if of_image != GENERAL or of_dw != GENERAL:
        team.shared_bytes, team.local_bytes = shared_bytes, local_bytes
        plan_passes(schedule, team, of_image, of_dw)


cdef void plan_job(Schedule* schedule, Team* team) noexcept nogil:
    cdef Job* job = &schedule.job
    cdef const Geometry* shape = &job.geometry
    team.filter_bytes += (shape.groups * shape.out_channels * shape.in_channels * job.simd.real_bytes
                          * shape.axis[0].kernel * shape.axis[1].kernel * shape.axis[2].kernel)
    schedule.whole_dw = job.dw
    schedule.whole_kernel[:] = [shape.axis[0].kernel, shape.axis[1].kernel, shape.axis[2].kernel]
    schedule.is_trimmed = trim_filter(job)
    join_rows(job)
    if job.backward:
        spread_single_output(job)
        job.output.skipped_by = shape if may_skip_cells(shape) else NULL
    schedule.has_dw = (job.wants_dw or job.dbias.present) and shape.batch > 0
    schedule.max_image_splits, job.estimate_caches = 0, <EstimateCache*>memset(schedule.estimate_caches, 0, sizeof(schedule.estimate_caches))
    plan_for_operands(schedule, team)


cdef bint is_gapless(const Strided* array, const int64_t* count) noexcept nogil:
    cdef Loops loops
    cdef int axis
    begin_loops(&loops)
    for axis in range(AXES):
        add_loop(&loops, count[axis], array.step[axis], 0)
    merge_loops(&loops)
    return loops.rank == 1 and loops.each[0].step[0] == array.itemsize


cdef void write_zero_gradients(const Schedule* schedule) noexcept nogil:
    cdef const Job* job = &schedule.job
    cdef const Geometry* shape = &job.geometry
    cdef double zero = 0
    cdef Strided zeros = real_array(job.simd, <char*>&zero)
    cdef int64_t count[AXES]
    cdef int64_t channel
    count[OUT], count[GROUP], count[CHANNEL] = shape.out_channels, shape.groups, shape.in_channels
    for channel in range(3):
        count[DEPTH + channel] = schedule.whole_kernel[channel]
    if job.wants_dw and is_gapless(&schedule.whole_dw, count):
        memset(schedule.whole_dw.data, 0, volume_of(count) * schedule.whole_dw.itemsize)
    elif job.wants_dw:
        move(job.simd, &schedule.whole_dw, &zeros, count, UNPACK, WRITE)
    if job.dbias.present and shape.batch == 0:
        for channel in range(shape.groups * shape.out_channels):
            write_value(&job.dbias, channel, 0, False)


cdef void run_job(const Schedule* schedule, Team* team, Moments* moments) noexcept nogil:
    if (schedule.job.geometry.batch == 0 or schedule.is_trimmed) and not schedule.job.accumulate:
        write_zero_gradients(schedule)
    if schedule.has_dw and not run_dw_pass(&schedule.filter, team):
        run_dw_pass(&schedule.plain, team)
    if schedule.has_image:
        run_image_pass(&schedule.image, team, moments)
