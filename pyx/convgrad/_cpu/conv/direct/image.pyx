"""One block of y or dx as a plain sum of products.

    block[pixel][out] = sum over in, tap of pack[pixel + tap][in] * filter[in][tap][out]

dx is one such sum for each phase of the stride, so nothing is scattered and no zero is multiplied. At stride 2 under 3
taps, the even pixels of dx are a convolution of dy with taps 0 and 2, and the odd ones with tap 1. y has one phase.

    for each pack of input channels:       image.pyx
        for each phase:
            for each run of terms:         terms.pyx
                for each MR by NR tile:    the variant
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.conv.direct.packs cimport open_pack, prefetch_slices
from convgrad._cpu.conv.direct.state cimport Direct, PackedPhase, direct_of, pack_in_filter, slice_length
from convgrad._cpu.conv.direct.terms cimport flush_block
from convgrad._cpu.conv.gemm cimport SHORT_SUM_TERMS
from convgrad._cpu.conv.job cimport prefetch_output
from convgrad._cpu.conv.roofline cimport has_near_images
from convgrad._cpu.conv.store cimport finish_in_place, store_block
from convgrad._cpu.conv.worker cimport pack_filter
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.pack cimport find_phase, leaves_gaps, phase_count
from convgrad._cpu.tensor.prefetch cimport clear_queue, prefetch_box, spread_prefetches
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, DEPTH, GROUP, OUT, Strided, array_in, set_real, volume_of


cdef inline int64_t pack_count(const Plan* plan) noexcept nogil:
    return ceil_div(slice_length(plan), direct_of(plan).gemm.pack_ins)


cdef inline Box with_pack_channels(const Plan* plan, const Box* box, int64_t pack) noexcept nogil:
    # The box, with the input channels of the pack of this number.
    cdef int64_t pack_ins = direct_of(plan).gemm.pack_ins
    cdef Box read = box[0]
    read.start[CHANNEL] = pack * pack_ins
    read.count[CHANNEL] = min(pack_ins, slice_length(plan) - read.start[CHANNEL])
    return read


cdef Box weights_for(const Plan* plan, const Box* block, int64_t pack) noexcept nogil:
    # The part of the filter that makes a block's channels from the pack of this number.
    cdef Box box = with_pack_channels(plan, block, pack)
    cdef int axis
    box.start[OUT], box.count[OUT] = block.start[CHANNEL], block.count[CHANNEL]
    for axis in range(3):
        box.start[DEPTH + axis], box.count[DEPTH + axis] = 0, plan.job.geometry.axis[axis].kernel
    return box


cdef void pack_filter_part(const Plan* plan, int64_t part, char* shared, char* local) noexcept nogil:
    # Parts are [chunk of groups][panel][pack of input channels].
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t panels = ceil_div(plan.outs, plan.panel)
    cdef int64_t panel = part // pack_count(plan)
    cdef Box box
    box.start[CHANNEL], box.start[GROUP] = panel % panels * plan.panel, panel // panels * plan.chunk_groups
    box.count[CHANNEL] = min(plan.panel, plan.outs - box.start[CHANNEL])
    box.count[GROUP] = min(plan.chunk_groups, plan.job.geometry.groups - box.start[GROUP])
    box = weights_for(plan, &box, part % pack_count(plan))
    cdef Strided packed = array_in(
        &direct.filter, shared + panel * direct.panel_bytes + pack_in_filter(plan, box.start[CHANNEL]))
    direct.variant.pack_filter(plan, &box, &packed, local)


cdef void pack_direct_filter(const Plan* plan, Team* team) noexcept nogil:
    cdef int64_t panels = plan.group_chunks * ceil_div(plan.outs, plan.panel)
    if not (plan.for_dw or direct_of(plan).packs_filter_as_used):
        pack_filter(plan, team, pack_filter_part, panels * pack_count(plan))


cdef void pack_own_panels(Worker* worker, const Box* block, int64_t pack) noexcept nogil:
    # For a filter that is packed as it is used.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef Box box = weights_for(plan, block, pack)
    cdef int64_t end = box.start[OUT] + box.count[OUT]
    cdef Strided packed = array_in(&direct.filter, worker.local + direct.panels_at)
    while box.start[OUT] < end:
        box.count[OUT] = min(plan.panel, end - box.start[OUT])
        direct.variant.pack_filter(plan, &box, &packed, worker.local)
        box.start[OUT] += plan.panel
        packed.data += direct.panel_bytes


cdef void queue_prefetches(Worker* worker, const Box* box, const Box* read, int64_t pack) noexcept nogil:
    # While a pack is multiplied, the next one's source is fetched, and its weights if they are yet to be packed. With
    # the last pack comes this block's output.
    cdef const Plan* plan = worker.plan
    cdef bint is_last = pack + 1 == pack_count(plan)
    cdef Box following = with_pack_channels(plan, &worker.next if is_last else box, 0 if is_last else pack + 1)
    cdef double products = <double>volume_of(box.count) * read.count[CHANNEL]
    cdef int axis
    clear_queue(&worker.block_prefetch)
    if direct_of(plan).packs_filter_as_used:  # its few pixels are in the cache already
        if following.count[BATCH]:
            following = weights_for(plan, &worker.next if is_last else box, 0 if is_last else pack + 1)
            prefetch_box(&worker.block_prefetch, &plan.w, &following)
    elif (direct_of(plan).reads_windows_in_place or plan.ins * plan.taps <= SHORT_SUM_TERMS) and has_near_images(plan):
        return
    elif following.count[BATCH]:
        prefetch_slices(worker, &plan.pack, plan.source, &following, read)
    if is_last:
        prefetch_output(&worker.block_prefetch, &plan.job.output, plan.mode, box)
    for axis in range(3 if plan.pack.backward else 0):
        products /= plan.pack.axis[axis].conv.stride
    spread_prefetches(&worker.block_prefetch, products * plan.taps / plan.simd.lanes)


cdef void direct_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef double* totals = <double*>(worker.local + plan.sums.totals_at)
    cdef int64_t accumulators = plan.sums.size // block.itemsize
    cdef int64_t pack, index
    cdef PackedPhase packed
    require(volume_of(box.count) > 0 and box.count[CHANNEL] <= plan.chunk_outs)
    if leaves_gaps(&plan.pack):
        memset(block.data, 0, plan.block_bytes)
    if plan.sums.is_long:
        memset(worker.local + plan.sums.at, 0, plan.sums.size)
        memset(totals, 0, accumulators * sizeof(double))

    packed.block = box
    for pack in range(pack_count(plan)):
        if pack and not keep_going(worker.team, worker.thread):
            return
        packed.read = with_pack_channels(plan, box, pack)
        packed.pack = open_pack(worker, &plan.pack, plan.source, &packed.read, plan.pack_at, worker.packs)
        if direct.packs_filter_as_used:
            pack_own_panels(worker, box, pack)
        queue_prefetches(worker, box, &packed.read, pack)
        for index in range(phase_count(&plan.pack)):
            packed.index = index
            if find_phase(&plan.pack, box, index, &packed.phase):
                direct.variant.add_phase(worker, &packed)
        if plan.sums.is_long:
            flush_block(worker)

    if direct.writes_in_place:
        finish_in_place(worker, box)
        return
    for index in range(accumulators if plan.sums.is_long else 0):
        set_real(plan.simd, worker.local + plan.sums.at, index, totals[index])
    if direct.variant.gather_block:
        block = direct.variant.gather_block(worker, box)
    store_block(worker, box, &block)
