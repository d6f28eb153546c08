from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue
from convgrad._cpu.tensor.prologue cimport Source, Staging
from convgrad._cpu.tensor.strided cimport AXES, Box, Order, Strided


# Along one axis a pack is `segments` evenly spaced samples of the source. Tap j reads segment
# j % segments, and the next output reads `out_step` places further on.
cdef struct PackAxis:
    Axis conv
    int64_t sources  # the source's size
    int64_t spacing
    int64_t segments
    int64_t out_step
    int64_t halo
    int64_t phases  # classes of taps that reach the same outputs; 1 going forward
    int64_t tap_spacing  # between the taps of a phase

cdef struct Pack:
    bint backward
    PackAxis axis[3]
    Strided layout
    int64_t segment_step[3]
    int64_t size
    bint is_cleared  # by its owner, around what fill_pack writes
    bint padded_lanes  # that are multiplied too, and so are zeroed: stale bytes may be subnormal, which is slow

# Which cells a pack's last packing filled; the others still hold zeros.
cdef struct PackState:
    bint known
    int64_t cells[12]
    Staging* stages  # the packing thread's, for `fetch`

# The outputs of a block that one class of taps reaches: start + i * spacing, from the block's corner.
cdef struct Phase:
    int64_t first_tap[3]
    int64_t taps[3]
    int64_t spacing[3]
    Box box

cdef void shape_pack(Pack* pack, const Axis* axes, bint backward, bint unit_steps, const int64_t* extent) noexcept nogil
cdef void shape_plain_pack(Pack* pack, const Axis* axes) noexcept nogil
cdef int64_t pack_length(const Pack* pack, int axis, int64_t outputs) noexcept nogil
cdef int64_t lay_out_pack(Pack* pack, const Strided* like, Order order, const int64_t* extent,
                          int64_t lanes) noexcept nogil
cdef void prefetch_pack(PrefetchQueue* ahead, const Pack* pack, const Source* source, const Box* box,
                        const Box* last) noexcept nogil
cdef void fill_pack(const Simd* simd, const Pack* pack, const Source* source, const Box* box, char* buffer,
                    PackState* filled) noexcept nogil
cdef Box inside_pack(const Pack* pack, const Box* box) noexcept nogil
cdef int64_t first_source(const Pack* pack, int axis, int64_t first_output, int64_t tap) noexcept nogil
cdef int64_t tap_offset(const Pack* pack, int axis, int64_t first_output, int64_t tap) noexcept nogil
cdef bint find_phase(const Pack* pack, const Box* box, int64_t index, Phase* phase) noexcept nogil
cdef Strided phase_array(const Strided* block, const Phase* phase) noexcept nogil


cdef inline int64_t phase_count(const Pack* pack) noexcept nogil:
    return pack.axis[0].phases * pack.axis[1].phases * pack.axis[2].phases


cdef inline bint leaves_gaps(const Pack* pack) noexcept nogil:
    # Whether some outputs are reached by no tap.
    cdef int axis
    for axis in range(3):
        if pack.backward and pack.axis[axis].phases < pack.axis[axis].conv.stride:
            return True
    return False


cdef inline int64_t output_step(const Pack* pack, int axis) noexcept nogil:
    return pack.axis[axis].out_step * pack.layout.step[AXES - 3 + axis]
