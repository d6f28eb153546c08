# What the passes and the algorithms share: an algorithm's interface, the plan of a pass, and a thread's state in it.
#
# A pass computes y, dx or dw for a Job. Its pixels are tiled into blocks that fit L2, and its channels into chunks.
# A task is what a thread takes from the queue: one chunk of channels, over one split, which is a run of blocks.
#
#                    split 0             split 1
#               block 0   block 1   block 2   block 3
#             +---------+---------+---------+---------+
#     chunk 0 |      task 0       |      task 2       |
#             +---------+---------+---------+---------+
#     chunk 1 |      task 1       |      task 3       |
#             +---------+---------+---------+---------+
#
# Where the pixels are summed over, as in dw, each split leaves a partial result, as in a split-K GEMM. The shape alone
# then fixes the blocks and splits, and only the chunks follow the number of threads. So the bits never do.
#
# A field whose name ends in `_at` is an offset in bytes into the thread's local scratch, unless it says otherwise.
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.job cimport FEWER_DIGITS, Accuracy, Job, Pattern
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.kernels.simd cimport Mode, Simd
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint
from convgrad._cpu.tensor.pack cimport Pack, PackState
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue
from convgrad._cpu.tensor.prologue cimport Source, Staging
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    # Rounding errors grow with the length of a sum, so a long one is taken in runs.
    MAX_RUN_TERMS = 640  # the terms that an accumulator takes before it starts again; a GEMM's KC
    RUNS_PER_FLUSH = 256  # the runs that are added up in reals, before their sum is flushed into float64 totals

cdef enum:
    MAX_VARIANTS = 8  # of one algorithm
    STATE_BYTES = 1280  # for an algorithm's own part of a plan
    MAX_PACKS = 4  # that a thread holds at a time

# What a variant would take for one group of a pass, in cycles of one core.
cdef struct Estimate:
    double cycles  # for its products and transforms, on ordinary data; infinity to decline the pass
    # For a plain sum: the cycles for all the rest, mostly to move its operands. They help to choose among the plain
    # sums. A transform has to move its operands too, and is compared with one by `cycles` alone.
    double overhead
    # For a transform, or integers: it is worth its risks only where the best more accurate way would take more cycles
    # than this. The risks are an error in the estimate, and data on which it has to do some of its work twice.
    double break_even

# A way to compute passes, in one or more variants. Each folder here exports one, and chooser.pyx picks among them.
cdef struct Algorithm:
    const char* name
    const char** variants  # their names, then NULL
    Accuracy accuracy
    Pattern tolerates  # the most demanding that changes neither its estimates nor its plans
    size_t state_bytes  # that it uses of Plan.state

    # Whether the variant can compute the pass at all, however slowly. This and `estimate` may use Plan.state as
    # scratch.
    bint (*accepts)(Plan* plan, int variant) noexcept nogil
    # Fills in the entries of the variants that it offers for the pass. All come set to infinity.
    void (*estimate)(Plan* plan, Estimate* estimates) noexcept nogil

    # These fix the blocks and tasks of a pass for `plan.variant`, and lay out its scratch.
    void (*plan_image)(Plan* plan, int64_t threads) noexcept nogil
    void (*plan_dw)(Plan* plan, int64_t threads) noexcept nogil
    # Plans dx for blocks that the dw pass hands over, which have all channels and at most this extent. May be NULL.
    void (*plan_fused_dx)(Plan* plan, const int64_t* extent) noexcept nogil

    # Fills the plan's shared scratch before any block, as with a packed filter. It may use the team. May be NULL.
    void (*prepare)(const Plan* plan, Team* team) noexcept nogil
    # Runs at the start of each task. May be NULL.
    void (*begin_task)(Worker* worker, const Box* first_block) noexcept nogil
    # Computes a block of y or dx, and hands it to store.pyx.
    void (*image_block)(Worker* worker, const Box* box) noexcept nogil
    # Adds a block's pixels to the task's chunk of dw.
    void (*dw_block)(Worker* worker, const Box* box) noexcept nogil
    # For an algorithm that sums dw in a transformed domain: brings those sums back into `plan.sums`. Else NULL.
    void (*inverse_transform_dw)(Worker* worker, const Box* box) noexcept nogil

# The accumulators of a task in local scratch: its chunk of dw, or a block of y or dx.
cdef struct Sums:
    int64_t at
    int64_t size  # in bytes
    bint is_long  # they take too many terms for reals, and so are flushed into totals now and then
    int64_t totals_at  # a float64 for each accumulator, if `is_long`

    # The rest is for dw.
    Strided layout  # [OUT][GROUP][WIDTH], where WIDTH counts rows: the pairs of an input channel and a tap
    int64_t lanes  # the adjacent accumulators that hold parts of one entry
    int64_t blocks_per_flush
    int64_t untransformed_at  # the same layout again, for blocks that a transforming algorithm has summed directly

# For dx under a padding mode: where the padding of other blocks is gathered. See border_gradient.pyx.
cdef struct BorderBuffer:
    Strided layout
    int64_t at
    int64_t size  # in bytes
    bint holds_totals  # those of border_sums.pyx, and not reals

# For a pass that skips zeros or multiplies integers. See factors.pyx.
cdef struct FactorTables:
    int64_t panel_bytes  # of B; 0 if all its columns are adjacent
    int64_t columns_at  # an int64_t for each column: its offset in B
    int64_t terms_at  # an int64_t for each term: its offset in A; and then the same for B

# For a pass that multiplies integers. See integer_gemm.pyx.
cdef struct Integers:
    bint has_adjacent_terms  # in A, which is then quantised along them
    int64_t turn_rows  # that are quantised at a time, at most
    int64_t row_pitch  # bytes from one of those to the next
    int64_t rows_at  # [row][run][pairs, step]
    int64_t panel_at  # [run][pairs, step][column]
    int64_t work_at
    int64_t a_rows_at  # the tables of the GEMM of those two
    int64_t terms_at
    int64_t energies_at  # for dw, in shared scratch; see integer_check.pyx

# For a pass that may skip zeros. See skipping.pyx, and for the second part sparse_gemm.pyx.
cdef struct Skipping:
    int64_t max_lines  # the rows or columns of a GEMM that there is room for; 0 if the pass skips nothing
    int64_t max_terms

    int64_t max_panel_lines
    int64_t max_stretch_terms
    int64_t marks_at  # [stretch][line]
    int64_t panel_at
    int64_t carried_at

cdef struct Plan:
    const Job* job
    const Simd* simd
    const Tuning* tuning

    # The pass, as a product. For dx the roles of the job's input and output channels are exchanged.
    bint for_dw  # it sums dw or the bias gradient
    bint writes_image  # it writes y or dx, which a pass for dw may do as well
    const Source* source  # the image that the filter slides over: x, or dy if `pack.backward`
    Strided w  # with the channels that the pass writes as OUT, and those that it reads as CHANNEL
    int64_t ins  # the channels of `source`, per group
    int64_t outs  # the channels of the other image, per group
    int64_t taps  # the positions in the kernel

    const Algorithm* algorithm
    int variant
    double cycles  # roughly, for the whole pass on one core; this decides how many threads pay
    const char* microkernel_name  # for `explain`, where it is not the usual one; or NULL
    const char* remark  # for `explain`, on a rare path; or NULL

    # Blocks and tasks; see the drawing above, and tasks.pyx.
    Blocking blocks
    Footprint footprint
    int64_t chunk_groups  # the groups in a chunk
    int64_t chunk_outs  # the output channels of each
    int64_t chunk_rows  # for dw, the rows of each; else all `ins * taps`
    int64_t group_chunks  # how many chunks there are along each of those three axes
    int64_t out_chunks
    int64_t row_chunks
    int64_t splits
    int64_t tasks
    double filter_factor  # by which getting the filter is dearer for each block than usual
    int64_t panel  # the channels of a chunk that the innermost loops take at a time; in a GEMM, NR

    # Local scratch.
    int64_t local_bytes
    Pack pack  # the padded copy of the part of `source` that a block reads
    int64_t pack_at
    Strided block  # the layout of a block's results, as reals
    int64_t block_at
    int64_t block_bytes
    Mode mode  # in which they are stored
    Sums sums
    BorderBuffer border
    FactorTables factors
    Skipping skipping
    Integers integers

    # Shared scratch.
    int64_t shared_at  # where this plan's part begins; not 0 in a `fused_dx`
    int64_t shared_bytes
    int64_t partials_at  # the splits' partial results, in shared scratch; see dw_sums.pyx

    bint is_memory_bound  # a pass for dw sets this if dx is best made while each block of dy is in the cache
    const Plan* fused_dx  # the plan that then does so, or NULL
    int64_t fused_dx_at  # its local scratch

    char state[STATE_BYTES]  # the algorithm's own struct, which starts as zeros; this must be the last field

# How far a block of dx under a padding mode has got. See border_gradient.pyx.
cdef struct BorderProgress:
    Box owned  # the pixels of dx that the block has to write
    bint is_visiting  # the algorithm is making part of another block, for the padding that repeats those pixels
    bint has_gathered  # something into the plan's BorderBuffer

# A thread at work on one task. It stands at the start of the thread's local scratch, since stacks may be tiny.
cdef struct Worker:
    const Plan* plan
    Team* team
    int thread
    char* local
    char* shared

    int64_t block  # the number of the one at hand
    bint is_first_block  # of the task or, for dw, since the sums were flushed; so they are to be written, not added to
    int64_t first_row  # the task's rows of dw
    int64_t rows
    Box next  # the block that this thread will most likely do next; it has no pixels if there is none
    int64_t next_row  # and that block's rows of dw
    int64_t next_rows

    PackState packs[MAX_PACKS]
    Staging stages[3]  # for packing through a prologue
    PrefetchQueue block_prefetch  # what the next block will read, and this one will write
    PrefetchQueue panel_prefetch  # the next panel of the filter
    int64_t listed_columns  # in the table at `factors.columns_at`
    double squared_steps  # for dw in integers: the sum over entries and runs of (row's step * column's step)^2

    Moments* moments  # this split's statistics of each channel, if the epilogue measures; else NULL
    BorderProgress border

    # For dw, on the blocks since the sums were flushed.
    bint has_transformed  # some were added in a transformed domain
    bint has_untransformed  # some were added at `sums.untransformed_at`
    int* needs_fallback  # shared by all threads; raised once a result of the algorithm cannot be trusted

    int64_t state[4]  # the algorithm's own, which each task starts as zeros

# Plans a pass. An `attempt` after 0 has to save memory: it takes a plain sum, and from 2 on ever smaller blocks.
ctypedef void (*Planner)(Plan* plan, Plan* fused_dx, const Job* job, const Team* team, int attempt) noexcept nogil

cdef void plan_within_bound(Planner planner, Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil
cdef void begin_plan(Plan* plan, const Job* job, bint backward, int attempt) noexcept nogil
cdef void orient(Plan* plan, bint backward) noexcept nogil
cdef void begin_footprint(const Plan* plan, bint over_x, Footprint* footprint, int64_t* size) noexcept nogil
cdef void begin_blocks(Plan* plan, bint over_x, const int64_t* alignment) noexcept nogil
cdef void block_extent(const Plan* plan, int64_t channels, int64_t* extent) noexcept nogil


cdef inline int64_t chunks_of(const Plan* plan) noexcept nogil:
    return plan.group_chunks * plan.out_chunks * plan.row_chunks


cdef inline double cycles_to_share(const Plan* plan) noexcept nogil:
    # For useful_threads and threads_for. A short pass stays on the calling thread.
    return plan.cycles if plan.cycles >= plan.tuning.conv_team_cycles else 0


cdef inline double output_pixels(const Plan* plan) noexcept nogil:
    # The pixels of y, also where the pass writes dx.
    cdef const Geometry* shape = &plan.job.geometry
    return <double>shape.batch * shape.axis[0].output * shape.axis[1].output * shape.axis[2].output


cdef inline bint uses_integers(const Plan* plan) noexcept nogil:
    return plan.algorithm.accuracy == FEWER_DIGITS


cdef inline Pattern pattern_of(const Plan* plan) noexcept nogil:
    return plan.job.dw_pattern if plan.for_dw else plan.job.image_pattern
