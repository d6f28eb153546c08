from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.strided cimport Order, Strided


# The part of an image that one move takes, and the order that it has in scratch.
cdef struct Piece:
    Order order
    int64_t groups
    int64_t channels  # of each
    int64_t width  # in pixels
    int64_t spacing  # of those, in the image

# How a variant would pack the image that its filter slides over.
cdef struct Packing:
    bint backward  # that image is dy
    Order order
    bint unit_steps  # as for shape_pack
    int64_t groups  # in a pack
    int64_t channels  # of each
    int64_t outs  # the channels of each group in the other image, which share the block's cache
    double l2_share  # for a block

cdef double run_cycles(const Plan* plan, int64_t length, bint is_adjacent) noexcept nogil
cdef double element_cycles(const Plan* plan, const Strided* image, Piece piece) noexcept nogil
# These are for one group.
cdef double pack_cycles(const Plan* plan, Packing packing) noexcept nogil
cdef double part_of_pixel_cycles(const Plan* plan, int64_t channels, int64_t all_channels) noexcept nogil
cdef double in_place_cycles(const Plan* plan) noexcept nogil
cdef double shared_line_cycles(const Plan* plan) noexcept nogil
cdef double other_image_cycles(const Plan* plan, Order order, int64_t groups) noexcept nogil


cdef inline const Strided* other_image(const Plan* plan) noexcept nogil:
    # The image that the filter does not slide over: the one that the pass writes, or for dw, dy.
    return &plan.job.dy.array if plan.for_dw else &plan.job.output.array
