from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry, Kind, Vector
from convgrad._cpu.conv.epilogue cimport Moments, Sink
from convgrad._cpu.kernels.leaves cimport Leaves, Mode, Product, Scheme, TileLeaf
from convgrad._cpu.runtime.team cimport PieceRunner, Team
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint
from convgrad._cpu.tensor.pack cimport Filled, Pack
from convgrad._cpu.tensor.prefetch cimport PrefetchQueue
from convgrad._cpu.tensor.prologue cimport Source, Staging
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    RUN_TERMS = 640  # the most terms that an accumulator takes before it starts again
    FOLD_RUNS = 256  # the most runs that are added up before their sum moves to float64
    MOST_CUTS = 64

# The operands of one convolution or of its gradients.
cdef struct Job:
    Geometry geometry
    const Leaves* leaves
    Kind kind
    bint backward  # the image result is dx, not y
    bint wants_image, wants_dw
    bint direct_only, accumulate
    Source x, dy
    Strided w, dw
    Sink sink
    Vector dbias

# What a pass keeps in the lanes of its vectors, and which kernel it runs.
cdef enum Algorithm:
    CHANNEL_LANES
    PIXEL_LANES
    GROUP_LANES
    DEPTHWISE_CHANNEL_LANES
    DEPTHWISE_ROW_LANES
    WINOGRAD
    BIAS_ONLY

# An axis that Winograd leaves alone has tiles of 1, and its taps are summed between the transforms.
cdef struct Tiling:
    Scheme scheme
    int down, across  # the transformed axes, 0 to 2; `down` is -1 in one dimension
    int64_t size[3]
    int64_t points, positions, summed_taps
    int64_t slots  # along a transformed axis: the points, and two more where tiles can be split
    int64_t split_sources  # from a whole tile's source to a split one's
    int64_t run  # the most terms that an accumulator takes
    double unevenness  # the largest ratio between the peaks of its windows that leaves a tile whole
    bint keeps_filter  # transformed once for all blocks, not in each
    Strided sources, results  # one position's
    Strided peaks  # one for each pixel of the pack
    int64_t source_step, result_step, filter_step  # from one position to the next

# Offsets into a thread's scratch.
cdef struct Places:
    int64_t pack, second_pack, dy_pack, second_dy_pack
    int64_t block, phases, totals
    int64_t a_rows, c_rows, taps, terms, shifts
    int64_t weights, sums
    int64_t sources, results, filter, peaks, routes, source_routes
    int64_t companion

# One pass over a job. A piece of work is one chunk of channels over one cut, a run of the blocks.
# The shape alone fixes whatever orders a sum; only chunks, and blocks that no sum crosses, follow the threads.
cdef struct Plan:
    const Job* job
    const Leaves* leaves
    Algorithm algorithm
    bint for_filter  # the result is dw
    bint writes_image
    const Source* source  # of the pack
    Strided w  # with the channels that the pass writes as OUT
    int64_t ins, outs, taps  # per group
    double cycles  # an estimate, on one core

    Blocking blocks
    Footprint footprint
    int64_t chunk_groups, chunk_outs, chunk_rows  # a row of dw is one tap of one input channel
    int64_t group_chunks, out_chunks, row_chunks, cuts, pieces

    Product product
    TileLeaf tile
    int64_t panel  # output channels per tile
    int row_axes  # under pixel lanes, the innermost axes whose taps are rows of the tile
    int64_t pack_ins  # input channels per pack
    bint reads_in_place, reads_x_in_place, writes_in_place, long_sums, checks_finite
    Mode mode  # of the image's store
    Pack pack, dy_pack
    Strided block, phases, filter, sums
    int64_t block_bytes, phase_bytes, panel_bytes, sums_bytes
    int64_t filter_pieces  # that pack the filter into shared scratch first
    int64_t stretch  # blocks of dw between folds
    Tiling tiling
    const Plan* companion  # makes dx while dy is in cache

    Places at
    int64_t shared_at, shared_bytes, own_bytes

# A thread at work on one piece. It stands at the start of the thread's scratch, since stacks may be tiny.
cdef struct Worker:
    const Plan* plan
    Team* team
    int thread
    char* own
    char* shared
    Filled filled[4]
    PrefetchQueue ahead, soon  # for the next block, and for the next panel
    Box next  # the block after this one; no pixels if there is none
    int64_t first_row, rows, next_row, next_rows
    bint fresh  # no block has been added to the sums
    int64_t tabled[4]  # the block size that the row tables are for
    Moments* moments
    Staging stages[2]

# Plans a pass. Any `thrift` rules out Winograd, and each further step of it shrinks the blocks.
ctypedef void (*Planner)(Plan* plan, Plan* companion, const Job* job, const Team* team, int thrift) noexcept nogil

cdef void plan_within_bound(Planner planner, Plan* plan, Plan* companion, const Job* job, Team* team) noexcept nogil
cdef void begin_plan(Plan* plan, const Job* job, bint backward, int thrift) noexcept nogil
cdef void begin_blocks(Plan* plan, bint of_input, const int64_t* quantum) noexcept nogil
cdef void count_chunks(Plan* plan) noexcept nogil
cdef void share_image(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil
cdef void cut_sum(Plan* plan, double terms, int64_t finest_chunks) noexcept nogil
cdef void share_filter(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit,
                       int64_t row_unit) noexcept nogil
cdef void block_extent(const Plan* plan, int64_t channels, int64_t* extent) noexcept nogil
cdef Worker* begin_worker(const Plan* plan, Team* team, int thread, char* own) noexcept nogil
cdef int64_t first_block(const Plan* plan, int64_t cut) noexcept nogil
cdef void enter_block(Worker* worker, int64_t piece, int64_t block, Box* box) noexcept nogil
cdef void run_plan(const Plan* plan, Team* team, PieceRunner run, const void* task) noexcept nogil


cdef inline int64_t chunks_of(const Plan* plan) noexcept nogil:
    return plan.group_chunks * plan.out_chunks * plan.row_chunks
