from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue
from convgrad._cpu.tensor.prologue cimport Source, Staging
from convgrad._cpu.tensor.strided cimport AXES, DEPTH, Box, Order, Strided


# One spatial axis of a pack; pack.pyx has drawings. The pack holds `segments` runs of evenly spaced cells of the
# source. Tap j reads segment j % segments.
cdef struct PackAxis:
    Axis conv
    int64_t sources  # cells that the source has
    int64_t spacing  # cells of the source from one place of a segment to the next
    int64_t segments
    int64_t out_step  # places from what a tap reads for one output to what it reads for the next
    int64_t halo  # places that a segment has beyond those that one tap reads
    int64_t phases  # classes of taps that reach the same outputs; 1 going forward
    int64_t tap_spacing  # taps from one of a phase to the next

cdef struct Pack:
    bint backward  # the source is dy, and the outputs are dx
    PackAxis axis[3]
    Strided layout  # of one segment; it has no data
    int64_t segment_step[3]  # bytes from one segment to the next, along each axis
    int64_t size  # in bytes
    bint is_cleared  # its owner zeroes the padding, so fill_pack need not
    bint padded_lanes  # it has spare lanes that are multiplied too, and so are zeroed: stale subnormals would be slow

# Decides which places of a pack come from the source. Two blocks with the same outline fill the same places.
cdef struct Outline:
    int64_t before[3]  # cells by which the pack starts before the source
    int64_t after[3]  # cells by which it ends after the source
    int64_t count[AXES]  # the block's

# What one thread's buffer holds from its last fill_pack. The places that were not filled still hold zeros.
cdef struct PackState:
    bint known  # False if the buffer may hold anything
    Outline outline
    Staging* stages  # the thread's three, for a source with a `norm`

# The outputs of a block that one class of taps reaches; pack.pyx has an example.
cdef struct Phase:
    int64_t first_tap[3]
    int64_t taps[3]  # how many, each the axis's `tap_spacing` after the last
    int64_t spacing[3]  # outputs from one of the phase to the next
    Box box  # `start` is its first output, from the block's corner, and `count` is how many it has

cdef void shape_pack(Pack* pack, const Axis* axes, bint backward, bint unit_steps, const int64_t* extent) noexcept nogil
cdef void shape_plain_pack(Pack* pack, const Axis* axes) noexcept nogil
cdef int64_t pack_length(const Pack* pack, int axis, int64_t outputs) noexcept nogil
cdef int64_t lay_out_pack(Pack* pack, const Strided* like, Order order, const int64_t* extent,
                          int64_t lanes) noexcept nogil
cdef void prefetch_pack(PrefetchQueue* queue, const Pack* pack, const Source* source, const Box* box,
                        const Box* previous) noexcept nogil
cdef void fill_pack(const Simd* simd, const Pack* pack, const Source* source, const Box* box, char* buffer,
                    PackState* state) noexcept nogil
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
    # Bytes from what a tap reads for one output to what it reads for the next.
    return pack.axis[axis].out_step * pack.layout.step[DEPTH + axis]
