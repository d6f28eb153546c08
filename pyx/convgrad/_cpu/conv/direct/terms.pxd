from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.state cimport Direct, PackedPhase, direct_of, pack_in_filter
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, Plan, Worker
from convgrad._cpu.kernels.simd cimport Gemm, Term
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.tensor.blocking cimport Footprint
from convgrad._cpu.tensor.pack cimport Phase
from convgrad._cpu.tensor.strided cimport CHANNEL, GROUP, Box, Strided, array_at, array_in


# A variant's product of one run of terms, for all pixels and output channels of a phase.
ctypedef void (*PhaseProduct)(Worker* worker, const Gemm* gemm, const Strided* sums, const Phase* phase) noexcept nogil

cdef int64_t pack_ins_for(const Plan* plan, int64_t ins, int64_t max_ins, int64_t terms_per_channel,
                          int64_t groups) noexcept nogil
cdef void choose_pack_ins(Plan* plan, int64_t max_ins) noexcept nogil
cdef void add_terms(Worker* worker, const PackedPhase* packed, Gemm* gemm, int64_t taps, Term channel_step,
                    PhaseProduct product, const Strided* sums, const Phase* phase) noexcept nogil
cdef void drop_pack_from_footprint(const Plan* plan, Footprint* footprint) noexcept nogil
cdef void flush_block(Worker* worker) noexcept nogil


cdef inline const char* first_panel_of(const Worker* worker, const PackedPhase* packed) noexcept nogil:
    # The packed weights of the block's first output channels, from the pack's first input channel on.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t panel = (packed.block.start[GROUP] // plan.chunk_groups * ceil_div(plan.outs, plan.panel)
                          + packed.block.start[CHANNEL] // plan.panel)
    if direct.packs_filter_as_used:
        return worker.local + direct.panels_at
    return worker.shared + panel * direct.panel_bytes + pack_in_filter(plan, packed.read.start[CHANNEL])


cdef inline int64_t longest_run(const Plan* plan) noexcept nogil:
    return min(direct_of(plan).gemm.pack_ins * plan.taps, <int64_t>MAX_RUN_TERMS)


cdef inline Strided block_sums(const Worker* worker, const Box* box) noexcept nogil:
    # Where a block is summed, if that is in the block's own layout.
    cdef const Plan* plan = worker.plan
    if direct_of(plan).writes_in_place:
        return array_at(&plan.job.output.array, box.start)
    return array_in(&plan.block, worker.local + plan.sums.at)
