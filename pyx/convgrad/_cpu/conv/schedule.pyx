"""Turns a checked convolution into the passes that compute it, and runs them in order."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_ALGORITHM_DIRECT, CONVGRAD_ALGORITHM_FAST
from convgrad._cpu.conv.chooser cimport is_forced
from convgrad._cpu.conv.dw_pass cimport plan_dw_pass, run_dw_pass
from convgrad._cpu.conv.image_pass cimport plan_image_pass, run_image_pass
from convgrad._cpu.conv.job cimport (
    ERROR_BOUNDED, FEWER_DIGITS, GENERAL, NAN_CONFINED, PLAIN_SUM, WHOLE_NUMBERS, Pattern,
)
from convgrad._cpu.conv.patterns cimport find_dw_pattern, find_image_pattern, values_suit_integers
from convgrad._cpu.conv.plan cimport uses_integers
from convgrad._cpu.conv.simplify cimport simplify_job
from convgrad._cpu.conv.unread cimport may_skip_pixels
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.processor cimport simd_for, write_mode
from convgrad._cpu.tensor.loops cimport Loops, add_loop, begin_loops, merge_loops
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, DEPTH, GROUP, OUT, UNPACK, filter_array, image_array, move, real_array, volume_of, write_value,
)


cdef void begin_job(Job* job, const Geometry* geometry, const Image* x, const Image* w, const Image* y, bint backward,
                    int algorithm) noexcept nogil:
    # Takes the operands that are read: x going forward, y as dy going backward, and x again for dw.
    memset(job, 0, sizeof(Job))
    job.geometry, job.backward = geometry[0], backward
    job.image_accuracy = job.dw_accuracy = (
        PLAIN_SUM if algorithm == CONVGRAD_ALGORITHM_DIRECT
        else FEWER_DIGITS if algorithm == CONVGRAD_ALGORITHM_FAST else ERROR_BOUNDED)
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
    cdef double result_bytes = job.output.array.itemsize
    cdef int64_t length
    for length in result.shape:
        result_bytes *= length
    job.output.mode, job.wants_image = write_mode(result_bytes, accumulate), result_bytes > 0


cdef void add_image(Job* job, const Image* added) noexcept nogil:
    if added.present:
        job.output.epilogue.added = image_array(added, job.geometry.groups)


cdef void want_dw(Job* job, const Image* dw) noexcept nogil:
    job.dw, job.wants_dw = filter_array(dw, job.geometry.groups), True


cdef inline bint transforms_image(const Schedule* schedule) noexcept nogil:
    return schedule.has_image and schedule.image.algorithm.accuracy == ERROR_BOUNDED


cdef inline bint transforms_dw(const Schedule* schedule) noexcept nogil:
    return schedule.has_dw and schedule.dw.algorithm.accuracy == ERROR_BOUNDED


cdef void plan_passes(Schedule* schedule, Team* team, Pattern image_pattern, Pattern dw_pattern) noexcept nogil:
    cdef Job* job = &schedule.job
    job.image_pattern, job.dw_pattern, schedule.has_image = image_pattern, dw_pattern, job.wants_image
    if schedule.has_dw:
        plan_dw_pass(&schedule.dw, &schedule.image, job, team)
        schedule.has_image &= not schedule.dw.writes_image
        if schedule.dw.algorithm.accuracy < NAN_CONFINED:
            schedule.fallback_job = job[0]
            schedule.fallback_job.wants_image = schedule.fallback_job.dbias.present = False
            plan_dw_pass(&schedule.fallback, NULL, &schedule.fallback_job, team)
    if schedule.has_image:
        plan_image_pass(&schedule.image, job, team)
        schedule.max_image_splits = max(schedule.max_image_splits, schedule.image.splits)


cdef void size_other_plans(Schedule* schedule, Team* team) noexcept nogil:
    # The scratch that a dry run reports may not depend on the operands' values. So this tells the team what the
    # transforming passes would need under every other pattern. The schedule keeps its general plans.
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
        job.dw_pattern = WHOLE_NUMBERS  # MOSTLY_ZEROS is found only where it gives the same plan
        plan_dw_pass(&other, &fused_dx, &job, &sizing)
    team.max_shared_bytes, team.max_local_bytes = sizing.max_shared_bytes, sizing.max_local_bytes


cdef inline bint keeps_integers(const Plan* plan, const Team* team) noexcept nogil:
    return team.context.dry_run or is_forced(plan) or values_suit_integers(plan)


cdef void settle_integers(Schedule* schedule, Team* team, int64_t shared_bytes, int64_t local_bytes) noexcept nogil:
    # Once the passes are planned for algorithm="fast". One keeps its integers if its values suit them, and any other
    # goes on as under "auto". The team had reserved so many bytes before.
    cdef Job* job = &schedule.job
    cdef bint for_image = schedule.has_image and uses_integers(&schedule.image)
    cdef bint for_dw = schedule.has_dw and uses_integers(&schedule.dw)
    cdef bint image_keeps = for_image and keeps_integers(&schedule.image, team)
    cdef bint dw_keeps = for_dw and keeps_integers(&schedule.dw, team)
    job.image_accuracy = job.dw_accuracy = ERROR_BOUNDED
    if for_image or for_dw:
        team.shared_bytes, team.local_bytes = shared_bytes, local_bytes
        plan_passes(schedule, team, GENERAL, GENERAL)
    if image_keeps or dw_keeps:
        size_other_plans(schedule, team)  # other values would have kept the plans of "auto"
        job.image_accuracy = FEWER_DIGITS if image_keeps else ERROR_BOUNDED
        job.dw_accuracy = FEWER_DIGITS if dw_keeps else ERROR_BOUNDED
        team.shared_bytes, team.local_bytes = shared_bytes, local_bytes
        plan_passes(schedule, team, GENERAL, GENERAL)


cdef void plan_for_operands(Schedule* schedule, Team* team) noexcept nogil:
    # Plans for general operands first. Only if that takes a transform are their values looked at, and if they show a
    # pattern the passes are planned again.
    cdef int64_t shared_bytes = team.shared_bytes, local_bytes = team.local_bytes
    plan_passes(schedule, team, GENERAL, GENERAL)
    if schedule.job.image_accuracy == FEWER_DIGITS:
        settle_integers(schedule, team, shared_bytes, local_bytes)
    if not (transforms_image(schedule) or transforms_dw(schedule)) or schedule.job.relative_tolerance:
        return
    size_other_plans(schedule, team)
    if team.context.dry_run:
        return
    cdef Pattern of_image = find_image_pattern(&schedule.image) if transforms_image(schedule) else GENERAL
    cdef Pattern of_dw = find_dw_pattern(&schedule.dw) if transforms_dw(schedule) else GENERAL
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
    schedule.is_trimmed = simplify_job(job)
    if job.backward:
        job.output.skipped_by = shape if may_skip_pixels(shape) else NULL
    schedule.has_dw = (job.wants_dw or job.dbias.present) and shape.batch > 0
    schedule.max_image_splits, job.estimate_caches = 0, schedule.estimate_caches
    memset(schedule.estimate_caches, 0, sizeof(schedule.estimate_caches))
    plan_for_operands(schedule, team)


cdef bint is_gapless(const Strided* array, const int64_t* count) noexcept nogil:
    cdef Loops loops
    cdef int axis
    begin_loops(&loops)
    for axis in range(AXES):
        add_loop(&loops, count[axis], array.step[axis], 0)
    merge_loops(&loops)
    return loops.rank == 1 and loops.nest[0].step[0] == array.itemsize


cdef void write_zero_gradients(const Schedule* schedule) noexcept nogil:
    # For an empty batch, and for the taps that were trimmed.
    cdef const Job* job = &schedule.job
    cdef const Geometry* shape = &job.geometry
    cdef double zero = 0
    cdef Strided zeros = real_array(job.simd, <char*>&zero)
    cdef int64_t count[AXES]
    cdef int64_t channel
    cdef int axis
    count[OUT], count[GROUP], count[CHANNEL] = shape.out_channels, shape.groups, shape.in_channels
    for axis in range(3):
        count[DEPTH + axis] = schedule.whole_kernel[axis]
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
    if schedule.has_dw and not run_dw_pass(&schedule.dw, team):
        run_dw_pass(&schedule.fallback, team)
    if schedule.has_image:
        run_image_pass(&schedule.image, team, moments)
