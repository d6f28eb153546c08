# The declarations of kernels/simd.h, which describes them.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t, uint8_t, uintptr_t


cdef extern from "kernels/simd.h" nogil:
    ctypedef enum Mode:
        WRITE
        ADD
        STREAM

    ctypedef struct Features:
        uint32_t leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax, xcr0

    enum:
        PREFETCH_FRACTION_BITS
        MAX_NR_VECTORS
        MAX_QUANTIZED_TERMS
        MAX_QUANTIZED_NORM
        QUANTIZING_BYTES
        ROW_SUMS
        MARK_BITS
        FLOAT_KINDS
        WINDOW_LOOPS
        MIN_VECTOR_RUN
        SHORT_SUM_MR
        STENCIL_POSITIONS
        WIDE_POSITIONS
        WIDE_VECTORS

    ctypedef struct Prefetch:
        uintptr_t next, run_end
        int64_t run_bytes, run_step, runs, sheet_runs, sheet_gap, later_sheets, lines_due, rate

    ctypedef struct Term:
        int64_t a, b

    ctypedef struct Gemm:
        const char* a
        const int64_t* a_rows
        const char* b
        char* c
        const int64_t* c_rows
        const Term* terms
        int64_t count
        Mode mode
        Prefetch* next_block
        Prefetch* next_panel
        int64_t terms_per_run, length, b_step

    ctypedef struct Microkernel:
        void (*run)(const Gemm*, int mr, int nr) noexcept nogil
        int64_t usual_nr
        int64_t max_mr[MAX_NR_VECTORS + 1]
        void (*pair)(char* first, const char* second, int64_t count) noexcept nogil
        void (*run_short)(const Gemm*, int64_t tiles, int nr) noexcept nogil

    ctypedef struct Factor:
        const char* data
        const int64_t* lines
        int64_t line_count
        const int64_t* terms
        int64_t term_count
        bint is_read_along_terms

    int64_t streak_length(const int64_t* offsets, int64_t most)
    int64_t even_step(const int64_t* offsets, int64_t count)

    ctypedef struct Quantizing:
        char* to
        int64_t pitch
        char* work
        bint coarsens_tiny_lines

    ctypedef struct SparseGemm:
        Factor factor
        int64_t term_step
        const uint64_t* marks
        uint64_t unskipped
        const char* panel
        char* carried
        bint resumes
        char* c
        const int64_t* c_rows
        Mode mode
        Prefetch* next_block

    ctypedef struct Run:
        int64_t pack, weight, length

    ctypedef struct Stencil:
        const char* pack
        int64_t pack_step
        const Run* runs
        int64_t run_count
        const char* weights
        char* sums
        int64_t tap_step, weight_step
        const char* x
        int64_t x_step
        char* out
        int64_t out_step
        int64_t lanes
        Mode mode
        Prefetch* next_block
        bint reads_ahead, reads_in_place, takes_wide_tiles

    ctypedef struct Move:
        char* packed
        int64_t pitch
        char* tensor
        int64_t row_step, column_step, rows, columns, itemsize
        Mode mode
        int64_t ahead

    ctypedef struct WindowLoop:
        int64_t count, to_step, from_step

    ctypedef struct WindowMove:
        char* to
        const char* source "from"
        WindowLoop loops[WINDOW_LOOPS]
        Mode mode

    ctypedef struct Transform:
        char* to
        int64_t to_row, to_column
        const char* source "from"
        int64_t from_row, from_column, vectors
        int outputs, row_taps, column_taps
        bint split, adds

    ctypedef enum Stage:
        FROM_INPUT
        FROM_FILTER
        FROM_OUTPUT
        TO_OUTPUT
        TO_FILTER

    ctypedef struct TapSums:
        char* sums
        const char* cells
        const int64_t* places
        int64_t vectors
        const char* weights
        const int64_t* offsets
        int64_t taps
        Mode mode
        bint takes_magnitudes

    ctypedef struct TapDots:
        char* sums
        const char* cells
        const char* dy
        const int64_t* places
        int64_t vectors, lanes
        const int64_t* offsets
        int64_t taps

    ctypedef struct ValueSummary:
        double magnitudes
        int64_t nonzeros
        bint has_negative, has_fraction

    ctypedef enum NumberType:
        NUMBER_BOOL
        NUMBER_INT8
        NUMBER_UINT8
        NUMBER_INT16
        NUMBER_UINT16
        NUMBER_INT32
        NUMBER_UINT32
        NUMBER_INT64
        NUMBER_UINT64
        NUMBER_FLOAT32
        NUMBER_FLOAT64

    ctypedef struct NumberFormat:
        NumberType type
        bint is_swapped

    ctypedef struct Activation:
        int32_t kind
        double slope

    enum:
        MEAN
        GAIN
        BIAS
        SLOPE
        RESCALE
        DEVIATION_GAIN
        OFFSET
        COEFFICIENTS
        FORWARD_COEFFICIENTS

    ctypedef struct Row:
        char* out
        const char* x
        const char* dy
        const char* residual
        const char* coefficients[COEFFICIENTS]
        char* sums[ROW_SUMS]
        uint8_t* mask
        int64_t first_bit, count, extra_runs
        bint per_element
        Mode mode
        Activation activation

    ctypedef struct EpilogueRows:
        const char* sums
        const char* added
        char* out
        int64_t sums_pitch, added_pitch, out_pitch, rows, count
        const char* coefficients[FORWARD_COEFFICIENTS]
        bint per_element
        Mode mode
        Activation activation

    ctypedef struct FftLine:
        char* data
        int64_t step, imaginary, length
        const char* roots
        char* work

    int radix_of(int64_t length)

    ctypedef enum FftRowsStage:
        TO_SPECTRUM
        FILTER_ROWS
        CORRELATE
        FROM_SPECTRUM

    ctypedef struct FftRows:
        FftLine line
        const char* twiddles
        char* spectrum
        char* sums
        double scale

    ctypedef void (*RowKernel)(const Row*) noexcept nogil
    ctypedef void (*MoveKernel)(const Move*) noexcept nogil
    ctypedef void (*RoundKernel)(char* values, int64_t count) noexcept nogil

    ctypedef struct Simd:
        const char* name
        Features needs
        int64_t real_bytes, lanes
        int64_t stencil_positions, stencil_run
        bint stencil_masks
        const Microkernel* broadcast
        const Microkernel* lanewise
        const Microkernel* dot
        const Microkernel* integer
        const Microkernel* inner
        int64_t sparse_nr
        int64_t (*mark_nonzeros)(uint64_t* marks, const Factor*) noexcept nogil
        bint (*pack_finite)(char* panel, const Factor*) noexcept nogil
        double (*quantize_rows)(const Quantizing*, const Factor*) noexcept nogil
        double (*quantize_columns)(const Quantizing*, const Factor*) noexcept nogil
        double (*sum_squares)(const char* values, int64_t count) noexcept nogil
        void (*sparse_gemm)(const SparseGemm*, int nr) noexcept nogil
        void (*store_carried_transposed)(const SparseGemm*, int64_t rows) noexcept nogil
        int64_t (*stencil)(const Stencil*, int64_t positions) noexcept nogil
        bint (*transform)(const Transform*, Stage) noexcept nogil
        MoveKernel load[FLOAT_KINDS]
        MoveKernel store[FLOAT_KINDS]
        MoveKernel load_opaque, store_opaque
        RoundKernel round[FLOAT_KINDS]
        void (*move_windows)(const WindowMove*) noexcept nogil
        void (*flush_sums)(double* totals, char* sums, int64_t count) noexcept nogil
        void (*sum_columns)(double*, const char*, int64_t pitch, int64_t rows, int64_t columns) noexcept nogil
        double (*sum_row)(const char* values, int64_t count) noexcept nogil
        void (*column_moments)(double*, double*, const char*, int64_t, int64_t, int64_t) noexcept nogil
        void (*row_moments)(double* mean, double* squares, const char* values, int64_t count) noexcept nogil
        bint (*all_finite)(const char* values, int64_t count) noexcept nogil
        void (*replace_non_finite)(char* values, const char* replacements, int64_t count) noexcept nogil
        void (*pixel_peaks)(char*, const char* values, int64_t pitch, int64_t pixels, int64_t channels) noexcept nogil
        void (*plane_peaks)(const Move*, int64_t plane_step, int64_t planes) noexcept nogil
        void (*window_peaks)(char* peaks, int64_t taps, int64_t tap_step, int64_t count) noexcept nogil
        double (*peak_below)(const char* values, int64_t count, double limit, int* exceeded) noexcept nogil
        void (*mark_at_least)(uint64_t* marks, const char* values, int64_t count, double threshold) noexcept nogil
        void (*scale_below)(char* values, int64_t count, double limit, double factor) noexcept nogil
        void (*add_marked)(char*, const char*, const uint64_t*, int64_t, int64_t, const double*) noexcept nogil
        ValueSummary (*summarize)(const char* values, int64_t count) noexcept nogil
        void (*mark_negative)(uint64_t* marks, const char* values, int64_t count) noexcept nogil
        void (*keep_marked)(char* values, const uint64_t* marks, int64_t count) noexcept nogil
        void (*round_to_whole)(char* values, int64_t count, double factor) noexcept nogil
        double (*energy)(const char* values, int64_t count, double factor) noexcept nogil
        double (*product_energy)(const char* x, const char* dy, int64_t count, const double* factors) noexcept nogil
        void (*sum_taps)(const TapSums*) noexcept nogil
        void (*dot_taps)(const TapDots*) noexcept nogil
        void (*widen_row)(char* to, const char* source, int64_t step, int64_t count, NumberFormat) noexcept nogil
        void (*narrow_row)(char* to, int64_t step, const char* source, int64_t count, NumberFormat) noexcept nogil
        void (*snap_to_whole)(char* sums, const char* magnitudes, int64_t count, double, double) noexcept nogil
        void (*fourier_line)(const FftLine*, bint inverse) noexcept nogil
        double (*fourier_rows)(const FftRows*, FftRowsStage) noexcept nogil
        RowKernel prelu, prelu_grad, normalize, activate, relu_grad, norm_sums, norm_grad
        void (*epilogue)(const EpilogueRows*) noexcept nogil
