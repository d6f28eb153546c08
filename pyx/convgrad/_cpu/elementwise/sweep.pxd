from libc.stdint cimport int64_t

from convgrad._cpu.kernels.simd cimport COEFFICIENTS, Mode, Row, RowKernel, Simd
from convgrad._cpu.runtime.integers cimport CACHE_LINE, gcd
from convgrad._cpu.runtime.team cimport TaskFunction, Team
from convgrad._cpu.tensor.linear cimport Linear


cdef enum:
    SEGMENT_ELEMENTS = 1024  # at most; the segments of all operands stay in L1 together
    TASK_ELEMENTS = 32768  # the fewest that pay for a second thread
    MAX_SUMS = 4  # for each channel, as in a Row
    MAX_PARTIAL_SUMS = 1 << 19  # of each kind, over all splits and channels; this bounds their scratch
    USUAL_MAX_SPLITS = 192  # which teams of most sizes share evenly
    CYCLES_PER_ELEMENT = 4  # roughly, in one pass

# A thread's scratch starts with a buffer for one segment of each of these, as reals. An operand goes through its buffer
# only if it is strided, or has another type. The thread's ChannelTables follow.
cdef enum:
    X_BUFFER
    DY_BUFFER
    RESIDUAL_BUFFER
    INTERMEDIATE_BUFFER
    RESULT_BUFFER
    BUFFER_COUNT

# The plan of an elementwise pass over [outer][channels][inner]: element i belongs to channel i // inner % channels.
# A task is one chunk of the channels, over one split of the elements.
cdef struct Sweep:
    const Simd* simd
    int64_t outer  # how often the channels repeat
    int64_t channels
    int64_t inner  # the adjacent elements of one channel, which are a run
    bint per_element  # the tables have an entry for each element of some runs, not one for each channel
    int64_t table_length  # in entries
    int64_t chunk_channels  # in a chunk
    int64_t chunks
    int64_t splits
    int64_t tasks  # numbered [split][chunk]
    int64_t writing_tasks  # for a pass that takes no sums, and has all channels; these may follow the threads
    int64_t buffers_bytes  # of local scratch, for all buffers
    int64_t tables_bytes  # and for one ChannelTables

# One task's coefficients and sums. Each is a table of `length` entries.
cdef struct ChannelTables:
    const Sweep* sweep
    char* memory  # the `tables_bytes` in which they lie
    int64_t first_channel  # of the task's chunk
    int64_t channels  # in it
    int64_t length
    int coefficient_count
    int sum_count
    const char* coefficients[COEFFICIENTS]  # as reals
    char* sums[MAX_SUMS]  # as reals; only if `per_element`, for otherwise the SIMD kernels add to the totals
    double* totals[MAX_SUMS]
    int64_t unflushed  # the elements that have been added to the sums since they were flushed into the totals

# The elements of a task, as evenly spaced ranges. There is just one unless the channels are divided into chunks.
cdef struct Span:
    int64_t first  # element
    int64_t length  # of each range, in elements
    int64_t period  # in elements, from the start of one range to the next's
    int64_t ranges

cdef void plan_sweep(Sweep* sweep, const Simd* simd, int64_t outer, int64_t channels, int64_t inner,
                     bint may_chunk) noexcept nogil
cdef void spread_writing(Sweep* sweep, int64_t threads) noexcept nogil
cdef int sweep_threads(const Sweep* sweep, Team* team, int64_t tasks) noexcept nogil
cdef void run_sweep(const Sweep* sweep, Team* team, TaskFunction run, const void* args, int64_t tasks) noexcept nogil
cdef Span flat_span(const Sweep* sweep, int64_t tasks, int64_t task) noexcept nogil
cdef Span span_of(const Sweep* sweep, int64_t task) noexcept nogil
cdef void begin_tables(ChannelTables* tables, const Sweep* sweep, int64_t task, char* memory,
                       int sum_count) noexcept nogil
cdef void add_coefficient(ChannelTables* tables, const char* per_channel) noexcept nogil
cdef void run_segment(ChannelTables* tables, RowKernel kernel, const Row* segment, int64_t first) noexcept nogil
cdef void total_sums(ChannelTables* tables) noexcept nogil
cdef void choose_output(const Sweep* sweep, Row* segment, const Linear* result, int64_t first, Mode mode,
                        char* local) noexcept nogil
cdef void store_output(const Sweep* sweep, const Row* segment, const Linear* result, int64_t first, Mode mode,
                       char* local) noexcept nogil


cdef inline int64_t element_count(const Sweep* sweep) noexcept nogil:
    return sweep.outer * sweep.channels * sweep.inner


cdef inline char* segment_buffer(const Sweep* sweep, char* local, int which) noexcept nogil:
    return local + which * (sweep.buffers_bytes // BUFFER_COUNT)


cdef inline char* tables_memory(const Sweep* sweep, char* local, int index) noexcept nogil:
    # For a thread's n-th ChannelTables.
    return local + sweep.buffers_bytes + index * sweep.tables_bytes


cdef inline int64_t repeats_to_fill_vectors(int64_t period) noexcept nogil:
    # How often so many elements must be repeated to make whole cache lines of float32, and so whole vectors of any
    # kind.
    cdef int64_t line_elements = CACHE_LINE // sizeof(float)
    return line_elements // gcd(period, line_elements)
