"""The filter as a matrix of reals, with a row for each output channel. It is copied only if it is not one already."""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.im2col.state cimport im2col_of
from convgrad._cpu.conv.worker cimport pack_filter
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, DEPTH, GROUP, OUT, PACK, Box, array_at, array_in, move, real_array, real_kind,
)

cdef enum:
    ROWS_PER_PART = 16  # of the copy


cdef inline int64_t filter_length(const Geometry* shape, int axis) noexcept nogil:
    # Along CHANNEL or a spatial axis.
    return shape.in_channels if axis == CHANNEL else shape.axis[axis - DEPTH].kernel


cdef Strided dense_filter(const Plan* plan) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef Strided filter = real_array(plan.simd, NULL)
    cdef int64_t size = filter.itemsize
    cdef int axis
    for axis in range(AXES - 1, GROUP, -1):
        filter.step[axis] = size
        size *= filter_length(shape, axis)
    filter.step[OUT], filter.step[GROUP] = size, size * shape.out_channels
    return filter


cdef bint has_dense_rows(const Plan* plan) noexcept nogil:
    cdef Strided dense = dense_filter(plan)
    cdef int axis
    for axis in range(CHANNEL, AXES):
        if filter_length(&plan.job.geometry, axis) > 1 and plan.job.w.step[axis] != dense.step[axis]:
            return False
    return plan.job.w.kind == real_kind(plan.simd)


cdef void place_filter(Plan* plan) noexcept nogil:
    cdef Strided* filter = &im2col_of(plan).filter
    filter[0] = dense_filter(plan)
    if has_dense_rows(plan):
        filter.data, filter.step[OUT], filter.step[GROUP] = plan.w.data, plan.job.w.step[OUT], plan.w.step[GROUP]
    else:
        plan.shared_bytes = filter.step[GROUP] * plan.job.geometry.groups


cdef void copy_part(const Plan* plan, int64_t part, char* shared, char* local) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef Box box
    cdef int axis
    box.start[GROUP], box.count[GROUP] = part % shape.groups, 1
    box.start[OUT] = part // shape.groups * ROWS_PER_PART
    box.count[OUT] = min(<int64_t>ROWS_PER_PART, shape.out_channels - box.start[OUT])
    for axis in range(CHANNEL, AXES):
        box.start[axis], box.count[axis] = 0, filter_length(shape, axis)
    cdef Strided w = array_at(&plan.job.w, box.start)
    cdef Strided copy = array_in(&im2col_of(plan).filter, shared)
    copy = array_at(&copy, box.start)
    move(plan.simd, &w, &copy, box.count, PACK, WRITE)


cdef void copy_filter(const Plan* plan, Team* team) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    if not plan.for_dw and not has_dense_rows(plan):
        pack_filter(plan, team, copy_part, shape.groups * ceil_div(shape.out_channels, ROWS_PER_PART))


cdef Strided filter_of(const Worker* worker) noexcept nogil:
    cdef const Strided* filter = &im2col_of(worker.plan).filter
    return array_in(filter, worker.shared if worker.plan.shared_bytes else filter.data)
