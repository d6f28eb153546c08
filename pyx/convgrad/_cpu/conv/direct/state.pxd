# The direct sum is an implicit GEMM (../gemm.pyx). Two records say how a pass runs it, and each has a file of its own:
#
#     Variant      which axis lies in the lanes of a vector    channel_lanes.pyx, group_lanes.pyx, input_lanes.pyx,
#                                                             pixel_lanes.pyx, summed_pixel_lanes.pyx
#     GemmConfig   the microkernel, and how its operands       fma.pyx, bfloat16_dot.pyx
#                  are packed
#
# algorithm.pyx lists them. The other files here know none of them by name. ../integer/ runs some of the variants
# with products of integers, which the files here hand to ../integer_gemm.pyx.
from libc.stdint cimport int64_t

from convgrad._cpu.conv.gemm cimport GemmPlan
from convgrad._cpu.conv.move_costs cimport shared_line_cycles
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.worker cimport pack_filter
from convgrad._cpu.kernels.simd cimport Microkernel
from convgrad._cpu.runtime.integers cimport ceil_div, clamp
from convgrad._cpu.tensor.pack cimport Pack, PackState, Phase
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, GROUP, Box, Order, Strided, is_planar


cdef enum:
    VARIANT_STATE_WORDS = 16
    # In a chunk of dw whose lanes are summed. So few leave room for many pixels, and its dy is quick to read again.
    SUMMED_LANES_INS = 16

# What a variant would take for one group.
cdef struct Cost:
    double fmas  # at the peak rate, that its products are worth; infinity to decline
    double overhead  # in cycles, as in an Estimate

# One phase of a block of y or dx, over the input channels that are in the pack.
cdef struct PackedPhase:
    const Box* block
    Box read  # the block's pixels, with those input channels
    const char* pack
    Phase phase
    int64_t index  # of the phase

cdef struct Variant:
    const char* name
    int lane_axis  # CHANNEL, GROUP or WIDTH
    bint sums_lanes  # the lanes hold the summed axis, so a term is a tap with all channels, or for dw a row of pixels
    bint (*accepts)(const Plan* plan) noexcept nogil
    Cost (*estimate)(const Plan* plan) noexcept nogil

    # Planning, in this order. The first is for dw too, and the rest for y and dx.
    # Sets `order`, `pack_order` and `outs_per_vector`, and may change the plan's `chunk_groups`.
    void (*configure)(Plan* plan) noexcept nogil
    # Sets `gemm.pack_ins`, and may change the other fields for y and dx, and the blocks' alignment.
    void (*plan_terms)(Plan* plan, int64_t* alignment) noexcept nogil
    # Sets `filter`, `panel_bytes` and the plan's `panel`, to a multiple of which it rounds its `chunk_outs`.
    void (*lay_out_filter)(Plan* plan) noexcept nogil
    # Whether the microkernel could, and should, use an array of reals where it lies: the source only under a filter of
    # one tap. Either may be NULL, for never.
    bint (*can_read)(const Plan* plan, const Strided* source) noexcept nogil
    bint (*can_write)(const Plan* plan, const Strided* output) noexcept nogil
    # May give `plan.sums` a place apart from the block. Returns the GEMM's rows for a block of this extent.
    int64_t (*lay_out_sums)(Plan* plan, const int64_t* extent) noexcept nogil

    # Running y or dx. The first packs a box of the filter into its place in a panel.
    void (*pack_filter)(const Plan* plan, const Box* box, const Strided* packed, char* local) noexcept nogil
    void (*add_phase)(Worker* worker, const PackedPhase* packed) noexcept nogil
    # Makes one dense block of the finished sums. NULL if they are one already.
    Strided (*gather_block)(Worker* worker, const Box* box) noexcept nogil

cdef struct GemmConfig:
    const char* name  # for `explain`; NULL for the usual one
    # The terms that one instruction sums. The summed axis is divided into so many equal slices, and the same element of
    # each is packed into one lane. That axis is the input channels, or for dw the batch.
    int64_t kr
    # NULL if the processor, the types or the variant do not suit.
    const Microkernel* (*find_microkernel)(const Plan* plan, const Variant* variant) noexcept nogil
    # The cycles of one core for one vector of products.
    double (*estimate)(const Plan* plan) noexcept nogil
    # Fills a pack for a box of the first slice. `buffer` has room for `kr` packs, and `states` has as many entries.
    void (*pack_image)(const Plan* plan, const Pack* pack, const Source* source, const Box* box, char* buffer,
                       PackState* states) noexcept nogil
    # Packs a box of the first slice of the filter. Its place in `packed` is `runs` stretches without a gap, one for
    # each output channel if there are several. `spare` has room for `kr - 1` such boxes.
    void (*pack_weights)(const Plan* plan, const Box* box, const Strided* packed, int64_t runs,
                         char* spare) noexcept nogil

cdef struct Direct:
    const Variant* variant
    const GemmConfig* config
    GemmPlan gemm
    Order order  # of the block, and of a pack of dy
    Order pack_order  # of the pack that the filter slides over
    int64_t outs_per_vector

    # For y and dx.
    bint writes_in_place
    bint reads_windows_in_place  # the source is not packed, though the filter has several taps
    bint sums_tap_by_tap  # and not channel by channel; that is the order in memory of a source with channels last
    int64_t rows_per_out  # the sums that a pixel has for each output channel
    int64_t max_chunk_outs  # over all groups of a chunk
    int strip_axes  # a bit for each spatial axis along which a block is divided into strips
    Strided filter  # the layout of one packed panel; the panels lie in shared scratch as [chunk of groups][panel]
    int64_t panel_bytes
    # Or else a block packs its own panels at `panels_at`, for one pack of input channels at a time.
    bint packs_filter_as_used
    int64_t panels_at
    int64_t spare_weights_at

    # For dw.
    Pack dy_pack
    int64_t dy_pack_at

    int64_t variant_state[VARIANT_STATE_WORDS]  # the variant's own struct


cdef inline Direct* direct_of(const Plan* plan) noexcept nogil:
    return <Direct*>plan.state


cdef inline double block_overhead(const Plan* plan, const Variant* variant) noexcept nogil:
    # The cycles that one group's blocks take to start, which a variant's own estimate leaves out.
    if variant.lane_axis == GROUP:
        return plan.tuning.block_start_cycles / min(plan.job.geometry.groups, plan.simd.lanes)
    return plan.tuning.block_start_cycles + shared_line_cycles(plan)


cdef inline void adopt_variant(Plan* plan, const Variant* variant, const GemmConfig* config) noexcept nogil:
    # The first step of planning a pass.
    cdef Direct* direct = direct_of(plan)
    direct.variant, direct.config, direct.gemm.microkernel = variant, config, config.find_microkernel(plan, variant)
    plan.microkernel_name = config.name
    variant.configure(plan)


cdef inline int summed_axis(const Plan* plan) noexcept nogil:
    return BATCH if plan.for_dw else CHANNEL


cdef inline int64_t summed_length(const Plan* plan) noexcept nogil:
    return plan.job.geometry.batch if plan.for_dw else plan.ins


cdef inline int64_t slice_length(const Plan* plan) noexcept nogil:
    # The loops run over the first slice of the summed axis, which is all of it unless `kr` is over 1.
    return ceil_div(summed_length(plan), direct_of(plan).config.kr)


cdef inline Box in_slice(const Plan* plan, const Box* box, int64_t slice) noexcept nogil:
    # The box of another slice that goes with one of the first. It may be shorter, or empty.
    cdef int axis = summed_axis(plan)
    cdef Box moved = box[0]
    moved.start[axis] += slice * slice_length(plan)
    moved.count[axis] = clamp(summed_length(plan) - moved.start[axis], 0, box.count[axis])
    return moved


cdef inline bint has_filter_by_tap(const Plan* plan) noexcept nogil:
    # Whether the packed terms lie as [pack][tap][in], and not as [in][tap]. That is the order in which they are summed,
    # unless the filter is packed as it is used: it then stays in the cache, and its own order is the quicker to pack.
    cdef const Direct* direct = direct_of(plan)
    return direct.sums_tap_by_tap and not (direct.packs_filter_as_used and is_planar(&plan.job.w))


cdef inline int64_t lay_out_taps(const Plan* plan, Strided* filter, int64_t size) noexcept nogil:
    # Gives a packed filter the steps of its terms, which have `size` bytes each, and returns the bytes of all of them.
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t channels = direct.gemm.pack_ins if direct.packs_filter_as_used else slice_length(plan)
    cdef int64_t step = size * direct.gemm.pack_ins if has_filter_by_tap(plan) else size
    cdef int axis
    for axis in range(2, -1, -1):
        filter.step[DEPTH + axis] = step
        step *= plan.job.geometry.axis[axis].kernel
    filter.step[CHANNEL] = size if has_filter_by_tap(plan) else step
    return step * (ceil_div(channels, direct.gemm.pack_ins) if has_filter_by_tap(plan) else channels)


cdef inline int64_t pack_in_filter(const Plan* plan, int64_t first_channel) noexcept nogil:
    # Where the weights of a pack begin, in a row or a panel of the packed filter.
    cdef const Direct* direct = direct_of(plan)
    return first_channel * direct.filter.step[CHANNEL] * (plan.taps if has_filter_by_tap(plan) else 1)
