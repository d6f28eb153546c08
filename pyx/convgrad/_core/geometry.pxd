from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_shape, convgrad_window
from convgrad._core.problem cimport Geometry, Image, Vector, View
from convgrad._core.status cimport Verdict
from convgrad._core.tensor cimport Operand


# Which axis of a caller's image is which.
cdef struct Frame:
    int axes  # how many are spatial
    bint batched
    int channel_axis
    int first_spatial_axis

cdef Frame frame_of(int axes, bint batched, int64_t layout) noexcept nogil

# `owner` starts the names of options in messages: "" or "shortcut.".
cdef void expect_window(Verdict* verdict, const char* owner, const convgrad_window* window, int axes) noexcept nogil
cdef void resolve_window(
    Verdict* verdict, const char* owner, const convgrad_window* window, int axes,
    const char* input_name, const int64_t* input, const char* kernel_name, const int64_t* kernel, Geometry* geometry,
) noexcept nogil
# The default size of the input that gives this output.
cdef void choose_size(
    Verdict* verdict, const convgrad_window* window, int axes, const int64_t* output, const int64_t* kernel,
    int64_t* size,
) noexcept nogil

# The last step of a check, as the geometry then no longer gives the shape of the input.
cdef void take_border(Verdict* verdict, int64_t mode, Geometry* geometry) noexcept nogil

# These two set `frame`, which is valid only if nothing was refused.
cdef void expect_filter(
    Verdict* verdict, const char* owner, const Operand* image, const Operand* w, int64_t groups, int64_t layout,
    Frame* frame,
) noexcept nogil
cdef void resolve_conv(
    Verdict* verdict, const char* owner, const Operand* x, const Operand* w, const convgrad_window* window,
    int64_t groups, int64_t layout, Frame* frame, Geometry* geometry,
) noexcept nogil

cdef void expect_channels(
    Verdict* verdict, const char* owner, const Operand* image, const Operand* w, int64_t groups, int64_t channels,
    const Frame* frame,
) noexcept nogil

cdef convgrad_shape input_shape(const Geometry* geometry, Frame frame) noexcept nogil
cdef convgrad_shape output_shape(const Geometry* geometry, Frame frame) noexcept nogil

# For views whose shapes have been checked, or that are not present.
cdef Image as_image(const View* view, Frame frame) noexcept nogil
cdef Image as_filter(const View* view) noexcept nogil
cdef Vector as_vector(const View* view) noexcept nogil
