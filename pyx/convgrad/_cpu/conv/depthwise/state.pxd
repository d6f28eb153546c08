# Depthwise layers have one input channel in each group, so there is no matrix to multiply. They run as a stencil, with
# one of three things in the lanes of its vectors:
#
#     channel lanes   a vector holds one pixel of adjacent groups, and the stencil slides along a row
#     row lanes       a vector holds adjacent pixels of a row, and the stencil slides down the plane
#     pixel lanes     the same, but each pixel has all groups, as in an image with channels last; for very few groups
from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.roofline cimport has_near_images
from convgrad._cpu.kernels.simd cimport WIDE_VECTORS
from convgrad._cpu.tensor.strided cimport Strided


cdef enum:
    MAX_SUMMED_WEIGHTS = 4096  # for one element of y or dx, which the stencil sums in a single run

cdef enum:
    CHANNEL_LANES
    ROW_LANES
    PIXEL_LANES

cdef struct Depthwise:
    bint reads_in_place  # the plan's source, with no pack
    bint reads_x_in_place  # for dw, whose source is dy
    bint writes_in_place
    Strided filter  # the layout of a chunk's packed weights, and of its sums for dw
    int64_t weights_at
    int64_t x_at  # a block of x, for dw
    int64_t tap_ranges_at  # a TapRange for each tap of each axis
    int64_t runs_at  # the stencil's runs of taps: those of the sliding axis, and then those of all axes

    # Under row lanes, the phases of a strided dx interleave along the lanes. Each is then made apart.
    Strided phase  # the layout of one
    int64_t phase_bytes  # or 0, where this does not apply
    int64_t phase_at

# One tap of one axis.
cdef struct TapRange:
    int64_t source  # its offset in the source, in bytes
    int64_t weight  # and in the packed weights
    int64_t first  # the first output for which it reads inside the source
    int64_t end  # and the one after the last


cdef inline Depthwise* depthwise_of(const Plan* plan) noexcept nogil:
    return <Depthwise*>plan.state


cdef inline bint by_rows(const Plan* plan) noexcept nogil:
    return plan.variant != CHANNEL_LANES


cdef inline int64_t lanes_per_pixel(const Plan* plan) noexcept nogil:
    # Where rows lie in the lanes.
    return plan.job.geometry.groups if plan.variant == PIXEL_LANES else 1


cdef inline bint takes_wide_tiles(const Plan* plan, int64_t channels, int64_t run_taps) noexcept nogil:
    # Under channel lanes. Short runs have few loads to share, and gain more from reading whole lines. Runs of two do so
    # only where memory is not the limit.
    return (not plan.for_dw and channels >= WIDE_VECTORS * plan.simd.lanes
            and (run_taps == 1 or (run_taps == 2 and has_near_images(plan))))


cdef inline bint has_short_sums(const Plan* plan) noexcept nogil:
    return <double>plan.job.geometry.out_channels * plan.taps <= MAX_SUMMED_WEIGHTS
