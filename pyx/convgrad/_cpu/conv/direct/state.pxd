from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, takes_pairs
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.pack cimport Pack
from convgrad._cpu.tensor.strided cimport Strided


# The variants: what the lanes of a vector hold.
cdef enum:
    CHANNEL_LANES
    PIXEL_LANES
    GROUP_LANES

cdef struct Direct:
    bint reads_in_place, writes_in_place
    int cut_axes  # a bit for each along which a block is cut into strips
    int row_axes  # under pixel lanes, the innermost axes whose taps are rows of the product
    int64_t inner_taps  # of those axes
    Pack dy_pack
    Strided phases, filter
    int64_t phase_bytes, panel_bytes
    int64_t second_pack_at, dy_pack_at, second_dy_pack_at, partials_at, shifts_at, spare_filter_at


cdef inline Direct* direct_of(const Plan* plan) noexcept nogil:
    return <Direct*>plan.state


cdef inline int64_t outs_per_vector(const Plan* plan) noexcept nogil:
    return plan.simd.lanes if plan.variant == CHANNEL_LANES else 1


cdef inline int64_t summed_channels(const Plan* plan) noexcept nogil:
    return ceil_div(plan.ins, 2) if takes_pairs(plan) else plan.ins
