from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.job cimport Job, Pattern
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.kernels.simd cimport Microkernel, Mode, Simd
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.team cimport TaskFunction, Team
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint
from convgrad._cpu.tensor.pack cimport Pack, PackState
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue
from convgrad._cpu.tensor.prologue cimport Source, Staging
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    MAX_RUN_TERMS = 640  # the most terms that an accumulator takes before it starts again
    RUNS_PER_FLUSH = 256  # the most runs that are added up before their sum moves to float64
    MAX_SPLITS = 64
    TERMS_PER_SPLIT = 1024  # storing and merging a cut of dw then costs about 1% of computing it
    STATE_BYTES = 1280

# What an algorithm promises. Each level includes those before it.
cdef enum Accuracy:
    ERROR_BOUNDED  # the documented bounds for "auto"
    PLAIN_SUM  # a plain sum of products, as "direct" asks
    NAN_CONFINED  # and a NaN reaches only the entries of dw whose formula reads it

# A way to compute passes, in one or more variants. The hooks that may be NULL are marked.
cdef struct Algorithm:
    const char** variants  # their names, then NULL
    Accuracy accuracy
    Pattern tolerates  # the most demanding that changes neither its estimate nor its plan
    size_t state_bytes
    # Whether the variant can compute the pass at all.
    bint (*accepts)(Plan* plan, int variant) noexcept nogil
    # Picks its best variant, and returns that one's cycles for a group; or infinity if it is no match for `to_beat`.
    double (*estimate)(Plan* plan, double to_beat, int* variant) noexcept nogil
    # Cuts the pass into tasks, and carves its scratch.
    void (*plan_image)(Plan* plan, int64_t threads) noexcept nogil
    void (*plan_dw)(Plan* plan, int64_t threads) noexcept nogil
    # Plans dx for the blocks that another pass hands over, which have all channels and at most this extent. Or NULL.
    void (*plan_fused_dx)(Plan* plan, const int64_t* extent) noexcept nogil
    # Fills tables in shared scratch, before all else. Or NULL.
    void (*prepare)(const Plan* plan, char* shared) noexcept nogil
    # Runs for each of the plan's `filter_tasks`, before any block. Or NULL.
    void (*pack_filter)(const Plan* plan, int64_t task, char* shared, char* local) noexcept nogil
    void (*begin_task)(Worker* worker, const Box* first_block) noexcept nogil  # or NULL
    void (*image_block)(Worker* worker, const Box* box) noexcept nogil
    # Looks at a block of dw in all channels of a group, before any is summed, if the plan `screens`. Or NULL.
    void (*screen_block)(Worker* worker, const Box* box) noexcept nogil
    void (*dw_block)(Worker* worker, const Box* box) noexcept nogil
    # Leaves in the plan's `sums` what the blocks since the last fresh one have added in the transformed domain.
    # NULL if there is no such domain.
    void (*collect)(Worker* worker, const Box* box) noexcept nogil
    Algorithm* next

# Offsets into a thread's scratch.
cdef struct Places:
    int64_t pack, block, a_rows, c_rows, taps, terms, fused_dx, folded
    int64_t partials  # but this one is into shared scratch

# Where a task of dw is summed.
cdef struct Sums:
    Strided layout  # a row of dw is a step along WIDTH
    int64_t at, size, totals_at
    int64_t plain_at  # the sums, in the same layout, of blocks that an algorithm with `collect` has not transformed
    int64_t lanes  # that hold parts of one entry
    int64_t blocks_per_flush  # blocks between folds
    bint is_long  # it is folded into float64 totals

# One pass over a job. A task of work is one chunk of channels over one cut, a run of the blocks.
# The shape alone fixes whatever orders a sum; only chunks, and blocks that no sum crosses, follow the threads.
cdef struct Plan:
    const Job* job
    const Simd* simd
    const Tuning* tuning
    const Algorithm* algorithm
    int variant
    bint for_dw, writes_image  # dw is a result; y or dx is
    const Source* source  # of the pack
    Strided w  # with the channels that the pass writes as OUT
    int64_t ins, outs, taps  # per group
    double cycles  # an estimate, on one core
    const char* remark  # for `explain`, on a rare path; or NULL

    Blocking blocks
    Footprint footprint
    int64_t chunk_groups, chunk_outs, chunk_rows  # a row of dw is one tap of one input channel
    int64_t group_chunks, out_chunks, row_chunks, splits, tasks
    int64_t filter_tasks  # that pack the filter into shared scratch first

    const Microkernel* microkernel
    int64_t run  # the most terms that it sums at a time; 0 for all
    int64_t panel, pack_ins  # output channels per product, and input channels per pack
    Pack pack
    Strided block, folded
    bint folds_in_totals  # `folded` holds those of border_sums.pyx
    int64_t block_bytes, folded_bytes
    Mode mode  # of the image's store
    Sums sums
    bint screens  # the algorithm's `screen_block` has to run first
    bint is_memory_bound  # memory is the limit, so dx is best made while dy is in the cache
    const Plan* fused_dx  # which does that

    Places at
    int64_t shared_at, shared_bytes, local_bytes
    char state[STATE_BYTES]  # the algorithm's own struct

# A thread at work on one task. It stands at the start of the thread's scratch, since stacks may be tiny.
cdef struct Worker:
    const Plan* plan
    Team* team
    int thread
    char* local
    char* shared
    PackState packs[4]
    PrefetchQueue block_prefetch, panel_prefetch  # for the next block, and for the next panel
    int64_t block  # the number of the one at hand
    Box next  # the block after this one; no pixels if there is none
    int64_t first_row, rows, next_row, next_rows
    bint sums_are_empty  # no block has been added to the sums
    bint has_transformed, has_plain  # whether those since the last fresh one have added to either kind of sums
    int* needs_fallback  # raised once some sum of dw is not finite
    int64_t tabled[4]  # the block size that the row tables are for
    Moments* moments
    Box owned  # under a border, the cells of dx that the block being made has to write
    bint is_visiting  # other blocks, for their share in those
    bint has_brought  # some of that into the plan's `folded`
    Staging stages[3]

# Plans a pass. Any `attempt` asks for a plain sum, and each further step of it shrinks the blocks.
ctypedef void (*Planner)(Plan* plan, Plan* fused_dx, const Job* job, const Team* team, int attempt) noexcept nogil

cdef void plan_within_bound(Planner planner, Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil
cdef void begin_plan(Plan* plan, const Job* job, bint backward, int attempt) noexcept nogil
cdef void orient(Plan* plan, bint backward) noexcept nogil
cdef void begin_blocks(Plan* plan, bint of_input, const int64_t* alignment) noexcept nogil
cdef void count_chunks(Plan* plan) noexcept nogil
cdef void parallelize_image(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil
cdef void split_sum(Plan* plan, double terms, int64_t finest_chunks) noexcept nogil
cdef void parallelize_dw(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit,
                         int64_t row_unit) noexcept nogil
cdef void block_extent(const Plan* plan, int64_t channels, int64_t* extent) noexcept nogil
cdef Worker* begin_worker(const Plan* plan, Team* team, int thread, char* local) noexcept nogil
cdef int64_t first_block(const Plan* plan, int64_t split) noexcept nogil
cdef void enter_block(Worker* worker, int64_t task, int64_t block, Box* box) noexcept nogil
cdef char* plain_sums(Worker* worker) noexcept nogil
cdef void run_plan(const Plan* plan, Team* team, TaskFunction run, const void* args) noexcept nogil


cdef inline int64_t chunks_of(const Plan* plan) noexcept nogil:
    return plan.group_chunks * plan.out_chunks * plan.row_chunks


cdef inline bint takes_pairs(const Plan* plan) noexcept nogil:
    return plan.microkernel.pair != NULL


cdef inline double channel_lanes_cost(const Plan* plan) noexcept nogil:
    # Of one term for all output channels, in vectors of products at full speed.
    cdef int64_t vectors = ceil_div(plan.outs, plan.simd.lanes)
    return vectors if vectors > 1 else 1 / plan.tuning.one_vector_speed


cdef inline double phases_of(const Geometry* shape) noexcept nogil:
    # The classes of taps that read apart going forward, and write apart going backward.
    cdef double phases = 1
    cdef int axis
    for axis in range(3):
        phases *= min(shape.axis[axis].kernel, shape.axis[axis].stride)
    return phases


cdef inline int64_t phase_length(const Axis* conv, bint backward) noexcept nogil:
    # The results along an axis that the same taps reach, or 1 if there are none.
    return max(ceil_div(conv.input, conv.stride) if backward else conv.output, 1)


cdef inline double output_pixels(const Plan* plan) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    return <double>shape.batch * shape.axis[0].output * shape.axis[1].output * shape.axis[2].output


cdef inline Pattern pattern_of(const Plan* plan) noexcept nogil:
    return plan.job.dw_pattern if plan.for_dw else plan.job.image_pattern
