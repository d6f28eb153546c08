# Reading an operand where it lies, without packing it. A pack whose size is 0 is such a view of its source.
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.pack cimport Pack, first_source
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport AXES, DEPTH, Box, offset_of, real_kind


cdef inline bint is_pointwise(const Plan* plan) noexcept nogil:
    # One tap, which never reads padding.
    cdef const Axis* conv
    cdef int axis
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.kernel > 1 or conv.before or (conv.output - 1) * conv.stride >= conv.input:
            return False
    return True


cdef inline bint can_read_in_place(const Plan* plan, const Source* source) noexcept nogil:
    # Whether packing would only copy its values: it has none to convert or to compute.
    return source.array.kind == real_kind(plan.simd) and not (source.norm or source.border)


cdef inline bint reads_in_place(const Pack* pack) noexcept nogil:
    return pack.size == 0


cdef inline void view_source_as_pack(Pack* pack, const Source* source) noexcept nogil:
    # Going backward, only for a pack of one tap. The view has no padding, so its user must leave out those taps.
    cdef int axis
    pack.layout, pack.size = source.array, 0
    for axis in range(3):
        pack.segment_step[axis] = pack.axis[axis].conv.dilation * source.array.step[DEPTH + axis]
        pack.layout.step[DEPTH + axis] *= pack.axis[axis].spacing


cdef inline const char* pack_in_place(const Pack* pack, const Source* source, const Box* box) noexcept nogil:
    # Where that view begins, for a block with the source's channels and the outputs' pixels.
    cdef Box corner = box[0]
    cdef int axis
    for axis in range(DEPTH, AXES):
        corner.start[axis] = first_source(pack, axis - DEPTH, box.start[axis], 0)
    return source.array.data + offset_of(&source.array, corner.start)
