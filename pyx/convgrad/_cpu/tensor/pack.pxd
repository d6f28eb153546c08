from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.tensor.strided cimport AXES, Box, Field, Order
from convgrad._cpu.kernels.leaves cimport Leaves
from convgrad._cpu.tensor.prefetch cimport Lookahead
from convgrad._cpu.tensor.prologue cimport Source, Strip


# Along one axis a window is `segments` evenly spaced samples of the source. Tap j reads segment
# j % segments, and the next output reads `out_step` places further on.
cdef struct WindowAxis:
    Axis conv
    int64_t sources  # the source's size
    int64_t spacing
    int64_t segments
    int64_t out_step
    int64_t halo
    int64_t phases  # classes of taps that reach the same outputs; 1 going forward
    int64_t tap_spacing  # between the taps of a phase

cdef struct Window:
    bint backward
    WindowAxis axis[3]
    Field layout
    int64_t segment_step[3]
    int64_t size
    bint padded_lanes

# Which cells a window's last packing filled; the others still hold zeros.
cdef struct Filled:
    bint known
    int64_t cells[12]
    Strip* strips  # the packing thread's, for `fetch`

# The outputs of a block that one class of taps reaches: start + i * spacing, from the block's corner.
cdef struct Phase:
    int64_t first_tap[3]
    int64_t taps[3]
    int64_t spacing[3]
    Box box

cdef void shape_window(Window* window, const Axis* axes, bint backward, bint unit_steps,
                       const int64_t* extent) noexcept nogil
cdef void shape_plain_window(Window* window, const Axis* axes) noexcept nogil
cdef int64_t window_length(const Window* window, int axis, int64_t outputs) noexcept nogil
cdef int64_t lay_out_window(Window* window, const Field* like, Order order, const int64_t* extent,
                            int64_t lanes) noexcept nogil
cdef void expect_window(Lookahead* ahead, const Window* window, const Source* source, const Box* box,
                        const Box* last) noexcept nogil
cdef void pack_window(const Leaves* leaves, const Window* window, const Source* source, const Box* box, char* buffer,
                      Filled* filled) noexcept nogil
cdef int64_t first_source(const Window* window, int axis, int64_t first_output, int64_t tap) noexcept nogil
cdef int64_t tap_offset(const Window* window, int axis, int64_t first_output, int64_t tap) noexcept nogil
cdef bint find_phase(const Window* window, const Box* box, int64_t index, Phase* phase) noexcept nogil
cdef Field phase_field(const Field* block, const Phase* phase) noexcept nogil


cdef inline int64_t phase_count(const Window* window) noexcept nogil:
    return window.axis[0].phases * window.axis[1].phases * window.axis[2].phases


cdef inline bint leaves_gaps(const Window* window) noexcept nogil:
    # Whether some outputs are reached by no tap.
    cdef int axis
    for axis in range(3):
        if window.backward and window.axis[axis].phases < window.axis[axis].conv.stride:
            return True
    return False


cdef inline int64_t output_step(const Window* window, int axis) noexcept nogil:
    return window.axis[axis].out_step * window.layout.step[AXES - 3 + axis]
