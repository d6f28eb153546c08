/* The interface between the Cython drivers and the SIMD kernels: each kernel's arguments, and the table of kernels.
 *
 * There is one table for each instruction set and each `real`, the type that sums are kept in: float64 for float64
 * data, and float32 for the rest. A "vector" is one SIMD register of `lanes` reals. A `char *` points at reals unless
 * its comment says otherwise. Steps, pitches and offsets are in bytes, also where a formula uses them as subscripts. */
#ifndef CONVGRAD_SIMD_H
#define CONVGRAD_SIMD_H

#include <stdint.h>

#include "convgrad.h"

/* How a kernel treats its destination. */
typedef enum {
    WRITE, /* overwrites it */
    ADD,   /* adds to it */
    STREAM /* overwrites it with non-temporal stores, which bypass the cache */
} Mode;

/* The feature bits of an x86 processor. They are all 0 on other architectures. */
typedef struct {
    uint32_t leaf1_ecx;   /* ECX of CPUID leaf 1 */
    uint32_t leaf7_ebx;   /* EBX of leaf 7, subleaf 0 */
    uint32_t leaf7_ecx;   /* and its ECX */
    uint32_t leaf7_1_eax; /* EAX of leaf 7, subleaf 1 */
    uint32_t xcr0;        /* the sets of registers that the operating system saves */
} Features;

/* A Prefetch counts cache lines in fixed point, with this many bits after the point. */
enum { PREFETCH_FRACTION_BITS = 16 };

/* A cursor over memory that a kernel prefetches a little at a time while it computes. Prefetches in one burst would
 * stall it, and some would be dropped. The memory is a stack of sheets, each of evenly spaced runs of bytes:
 *
 *     |<- run_step ->|                             |<- sheet_gap ->|
 *     [run_bytes]....[run_bytes]....[run_bytes]....                 [run_bytes]....[run_bytes]....[run_bytes]
 *     `------- a sheet, with sheet_runs = 3 -------'                `------------ a later sheet ------------'
 */
typedef struct {
    uintptr_t next;       /* the address of the next line to prefetch */
    uintptr_t run_end;    /* the address just past the current run */
    int64_t run_bytes;    /* the length of each run */
    int64_t run_step;     /* bytes from the start of one run to that of the next */
    int64_t runs;         /* left in the current sheet, with the current one; 0 when there is nothing to prefetch */
    int64_t sheet_runs;   /* runs in a whole sheet */
    int64_t sheet_gap;    /* bytes added to `run_step` between two sheets */
    int64_t later_sheets; /* sheets after the current one */
    int64_t lines_due;    /* in fixed point: lines that the work so far has earned, and that are not yet prefetched */
    int64_t rate;         /* in fixed point: lines earned by each vector of products */
} Prefetch;

/* One step along a GEMM's K axis. */
typedef struct {
    int64_t a; /* byte offset of its element within any row of A */
    int64_t b; /* byte offset of its row of B */
} Term;

/* One MR x NR tile of an indirect GEMM, for m < MR and n < NR:
 *
 *     c[c_rows[m]][n] = the sum over k < count of a[a_rows[m] + terms[k].a] * b[terms[k].b][n]
 *
 * The tables of offsets let A be an image, with no im2col copy: in a forward pass, a row is an output pixel, and a term
 * is one tap of one input channel. The NR elements of a row of B or C are adjacent.
 *
 * The `inner` microkernel has the summed axis in its lanes. A term is then `length` adjacent reals of both operands,
 * and NR counts reals of C and rows of B:
 *
 *     c[c_rows[m]][n] = the sum over k < count and i < length of
 *                       a[a_rows[m] + terms[k].a][i] * b[n * b_step + terms[k].b][i]
 */
typedef struct {
    const char *a;
    const int64_t *a_rows; /* MR byte offsets from `a` */
    const char *b;
    char *c;
    const int64_t *c_rows; /* MR byte offsets from `c`; with STREAM, each row must be aligned to a vector */
    const Term *terms;
    int64_t count;        /* K, the number of terms */
    Mode mode;            /* for c */
    Prefetch *next_block; /* the operands of the next block; never NULL */
    Prefetch *next_panel; /* the next panel of this block's own operands; never NULL */
    /* After so many terms the accumulators go to c and start from 0, which limits rounding error. */
    int64_t terms_per_run;
    /* For `inner` alone, which takes all terms in one run, and prefetches no panel. */
    int64_t length;
    int64_t b_step;
} Gemm;

/* The largest NR of any microkernel, in vectors. */
enum { MAX_NR_VECTORS = 4 };

enum { SHORT_SUM_MR = 6 };

/* A GEMM microkernel, for every size of tile whose accumulators fit the registers. */
typedef struct {
    void (*run)(const Gemm *, int mr, int nr); /* for a tile of `mr` rows by `nr` vectors */
    int64_t usual_nr;                          /* of a panel, where C is wide */
    int64_t max_mr[MAX_NR_VECTORS + 1];        /* indexed by nr; 0 if there is no tile so wide */
    /* NULL unless the microkernel takes two bfloat16 terms at once. Packs first[i] and second[i], which are bfloat16
     * values held as float32, into the low and high halves of first[i]. */
    void (*pair)(char *first, const char *second, int64_t count);
    /* NULL, or the same as `run` for several tiles of SHORT_SUM_MR rows. It is the faster for a few terms, which have
     * to be one run. It prefetches no panel. */
    void (*run_short)(const Gemm *, int64_t tiles, int nr);
} Microkernel;

/* A factor of a GEMM, or part of one. A line is a row of A or a column of B, and its value for a term lies at
 * data[lines[line] + terms[term]]. */
typedef struct {
    const char *data;
    const int64_t *lines; /* byte offsets */
    int64_t line_count;
    const int64_t *terms; /* byte offsets */
    int64_t term_count;
    int is_read_along_terms; /* a vector takes several terms of a line, and not one term of several lines */
} Factor;

/* A streak is a series of evenly spaced offsets, whose values one vector can take. This is the length of the one at the
 * start of a table, from 1 to `most`. */
static inline int64_t streak_length(const int64_t *offsets, int64_t most) {
    int64_t length = 1;
    while (length < most && offsets[length] - offsets[length - 1] == offsets[1] - offsets[0])
        length++;
    return length;
}

/* The step of a table that is one streak of several offsets; else 0. */
static inline int64_t even_step(const int64_t *offsets, int64_t count) {
    return count > 1 && streak_length(offsets, count) == count ? offsets[1] - offsets[0] : 0;
}

/* The most terms that share a step, once they are quantised. The error bounds of algorithm="fast" rest on this. */
enum { MAX_QUANTIZED_TERMS = 256 };
/* The most that the Euclidean norm of such a line may be, in steps. Rounding, in any mode, adds less than 16 to it. */
enum { MAX_QUANTIZED_NORM = 46320 };
/* The scratch of the kernels that quantise has room for as many rows as any vector has lanes. */
enum { QUANTIZING_ROW_BYTES = 4 * MAX_QUANTIZED_TERMS + 64, QUANTIZING_BYTES = 16 * QUANTIZING_ROW_BYTES };

/* Where and how one run of a Factor is quantised. */
typedef struct {
    char *to;
    int64_t pitch;           /* bytes from a row of A to the next; or for B, from one word of its lines to the next */
    char *work;              /* QUANTIZING_BYTES of scratch */
    int coarsens_tiny_lines; /* a line too small for a step of its own gets the smallest, and so fewer digits */
} Quantizing;

/* One stretch of a GEMM that skips the zeros of a factor, for each of its lines and for n < NR:
 *
 *     sums[line][n] += the sum over the marked terms of factor[line][term] * panel[term][n]
 *
 * The rows of `panel` and of `carried` are NR vectors each, end to end. */
typedef struct {
    Factor factor;         /* with at most MARK_BITS terms */
    int64_t term_step;     /* the even_step of those */
    const uint64_t *marks; /* a word for each line, with a bit for each term */
    uint64_t unskipped;    /* terms that count as marked in every line */
    const char *panel;
    char *carried; /* the sums between one stretch and the next */
    int resumes;   /* the sums start from `carried`, and not from 0 */
    char *c;       /* where they go if they are finished, as in a Gemm; or NULL, for `carried` */
    const int64_t *c_rows;
    Mode mode;
    Prefetch *next_block; /* the operands of the next block; never NULL */
} SparseGemm;

/* Taps of a Stencil that lie one position apart in the pack, and `tap_step` apart in the weights. */
typedef struct {
    int64_t pack;   /* byte offset from a position to the cell under the first tap */
    int64_t weight; /* byte offset of the first tap in `weights` and in `sums` */
    int64_t length; /* in taps: 1, 2 or 3, or else 5 or 7 where the table's `stencil_run` is 7 */
} Run;

/* In a full tile of the stencil, where it takes no sums. */
enum { STENCIL_POSITIONS = 8 };
enum { WIDE_POSITIONS = 3, WIDE_VECTORS = 4 }; /* in one of its wide tiles, which have several vectors at a position */

/* A depthwise convolution along a line of positions p. With v = pack[p + tap][lane], it computes either or both of
 *
 *     out[p][lane] = the sum over taps of weights[tap][lane] * v
 *     sums[tap][lane] += the sum over p of x[p][lane] * v
 *
 * Going backward the pack holds dy, so `out` is dx and `sums` is dw. */
typedef struct {
    const char *pack;
    int64_t pack_step; /* bytes from one position to the next */
    const Run *runs;   /* all of the filter's taps */
    int64_t run_count;
    const char *weights;
    char *sums;           /* laid out like the weights */
    int64_t tap_step;     /* bytes from one tap of a run to the next, in `weights` and `sums` */
    int64_t weight_step;  /* bytes from one vector of lanes to the next, likewise; 0 if all share one filter */
    const char *x;        /* NULL if `sums` is not wanted */
    int64_t x_step;       /* bytes from one position to the next */
    char *out;            /* NULL if it is not wanted */
    int64_t out_step;     /* bytes from one position to the next */
    int64_t lanes;        /* adjacent elements at each position; they may span many vectors */
    Mode mode;            /* for `out`; with STREAM, each position must be aligned to a vector */
    Prefetch *next_block; /* the operands of the next block; never NULL */
    int reads_ahead;      /* touches those with loads rather than prefetches; see read_ahead_for */
    int reads_in_place;   /* `pack` has no room after its `lanes`; this needs the table's `stencil_masks` */
    int takes_wide_tiles; /* see wide_tile; not with `sums`, nor with a `weight_step` of 0 */
} Stencil;

/* Copies a matrix between a strided tensor and a packed buffer. A load kernel fills `packed`; a store kernel reads it.
 *
 *     packed[row * pitch][column]  <->  tensor[row * row_step + column * column_step]
 */
typedef struct {
    char *packed;        /* reals; for the opaque kernels, elements of `itemsize` */
    int64_t pitch;       /* bytes from one packed row to the next */
    char *tensor;        /* of the type that the kernel was chosen for */
    int64_t row_step;    /* bytes from one row of the tensor to the next */
    int64_t column_step; /* bytes from one of its columns to the next */
    int64_t rows;
    int64_t columns;
    int64_t itemsize; /* bytes in an element of the tensor */
    Mode mode;        /* for the destination */
    int64_t ahead;    /* bytes from an element of the tensor to one worth prefetching; 0 if the caller knows of none */
} Move;
typedef void (*MoveKernel)(const Move *);

typedef struct {
    int64_t count;
    int64_t to_step;   /* in bytes */
    int64_t from_step; /* likewise */
} WindowLoop;

/* An innermost loop goes by the vector if both steps are one real, and it has at least MIN_VECTOR_RUN elements. For
 * fewer, a vector's mask and its partial store would cost more than they save. */
enum { WINDOW_LOOPS = 5, MIN_VECTOR_RUN = 4 };

/* Copies or adds reals over a nest of loops, outermost first. Outer loops may visit a place of `to` more than once, as
 * windows that overlap do, and it is then added to in the loops' order. */
typedef struct {
    char *to;
    const char *from;
    WindowLoop loops[WINDOW_LOOPS];
    Mode mode; /* WRITE or ADD */
} WindowMove;

/* Rounds reals in place to the nearest values that a 16-bit type can hold. */
typedef void (*RoundKernel)(char *values, int64_t count);

/* One Winograd transform of one tile, with channels in the lanes. Along each axis that has taps it belongs to
 * F(outputs, taps). transforms.h lists the shapes. Entry (r, c) of the result is at to[r * to_row + c * to_column]. */
typedef struct {
    char *to;
    int64_t to_row;    /* bytes from one row of the result to the next */
    int64_t to_column; /* bytes from one of its columns to the next */
    const char *from;
    int64_t from_row;    /* the same for the source */
    int64_t from_column; /* likewise */
    int64_t vectors;     /* adjacent whole vectors of channels in each entry */
    int outputs;         /* the m of F(m, r): 2 or 4 */
    int row_taps;        /* the r from row to row, at most `column_taps`; 0 for a tile of one row */
    int column_taps;     /* the r from column to column */
    int split;           /* treats F(4, 3) as two F(2, 3) along each axis; for FROM_INPUT and TO_OUTPUT only */
    int adds;            /* adds to the result; for TO_OUTPUT of F(2, r) only */
} Transform;

/* The transforms in  y = A'[(G w G') * (B' x B)]A  and  dw = G'[(A dy A') * (B' x B)]G,  where ' transposes. */
typedef enum {
    FROM_INPUT,  /* B' x B */
    FROM_FILTER, /* G w G' */
    FROM_OUTPUT, /* A dy A' */
    TO_OUTPUT,   /* A' [...] A */
    TO_FILTER    /* G' [...] G */
} Stage;

/* One FFT in each lane, in place. The spectrum is left in digit-reversed order, and neither direction is scaled. */
typedef struct {
    char *data;        /* the real part of point k is the vector at data[k * step] */
    int64_t step;      /* bytes from one point to the next */
    int64_t imaginary; /* bytes from a point's real part to its imaginary part */
    int64_t length;    /* in points; it has no prime factor above 5 */
    const char *roots; /* exp(-2 pi i k / length) for k < length, as pairs of reals */
    char *work;        /* scratch for 2 * length vectors */
} FftLine;

/* The radix of the first FFT pass over this many points: fives, threes, then fours until the rest is a power of 8. */
static inline int radix_of(int64_t length) {
    if (length % 5 == 0 || length % 3 == 0)
        return length % 5 == 0 ? 5 : 3;
    return length == 2 ? 2 : __builtin_ctzll(length) % 3 ? 4 : 8;
}

/* What fourier_rows does, where R is the spectrum of the rows. */
typedef enum {
    TO_SPECTRUM,  /* spectrum = scale * R; returns its energy, the sum of its squared magnitudes */
    FILTER_ROWS,  /* rows = the inverse transform of R * conj(spectrum) */
    CORRELATE,    /* sums += R * conj(spectrum) */
    FROM_SPECTRUM /* rows = the inverse transform of scale * sums */
} FftRowsStage;

/* FFTs along one row per lane, fused with the product in the spectrum. The rows are transposed into the lanes. */
typedef struct {
    FftLine line; /* here `step` leads from row to row, and a row's `length` points, whole vectors, are adjacent */
    /* The twiddle factors of the four-step method, as complex vectors, or NULL. Going forward, column c is multiplied
     * by twiddles[c % lanes] * twiddles[lanes + c / lanes], and going back by the conjugate of that. */
    const char *twiddles;
    char *spectrum; /* [length][real, imaginary][lane] */
    char *sums;     /* likewise */
    double scale;
} FftRows;

/* A direct correlation of one channel, at any chosen vectors v of its pixels. The terms are added in the taps' order.
 *
 *     sums[v] = the sum over taps t of weights[t] * cells[places[v] + offsets[t]]
 */
typedef struct {
    char *sums; /* `vectors` adjacent vectors */
    const char *cells;
    const int64_t *places; /* a byte offset for each vector */
    int64_t vectors;
    const char *weights;    /* a real for each tap */
    const int64_t *offsets; /* a byte offset for each tap */
    int64_t taps;
    Mode mode;            /* for `sums` */
    int takes_magnitudes; /* adds up the products' magnitudes instead */
} TapSums;

/* The gradient of TapSums with respect to its weights.
 *
 *     sums[t] += the sum over vectors v, and over their lanes, of dy[places[v]] * cells[places[v] + offsets[t]]
 */
typedef struct {
    char *sums; /* a real for each tap */
    const char *cells;
    const char *dy;        /* laid out like the cells */
    const int64_t *places; /* a byte offset for each vector */
    int64_t vectors;
    int64_t lanes;          /* how many of each vector's lanes count, from the first */
    const int64_t *offsets; /* a byte offset for each tap */
    int64_t taps;
} TapDots;

typedef struct {
    double magnitudes; /* the sum of the values' magnitudes */
    int64_t nonzeros;  /* how many values are not 0 */
    int has_negative;  /* some value is below 0 */
    int has_fraction;  /* some finite value is not a whole number */
} ValueSummary;

/* The element types of ndimage's arrays. Callers rely on the order: integers from the narrowest, and then floats. */
typedef enum {
    NUMBER_BOOL,
    NUMBER_INT8,
    NUMBER_UINT8,
    NUMBER_INT16,
    NUMBER_UINT16,
    NUMBER_INT32,
    NUMBER_UINT32,
    NUMBER_INT64,
    NUMBER_UINT64,
    NUMBER_FLOAT32,
    NUMBER_FLOAT64
} NumberType;

typedef struct {
    NumberType type;
    int is_swapped; /* its bytes are in the other order */
} NumberFormat;

typedef struct {
    int32_t kind; /* a CONVGRAD_ACT_* of convgrad.h */
    double slope; /* of a leaky ReLU, below 0 */
} Activation;

/* The coefficients of a normalisation, each with a value per channel. With g = dy * activation'(t):
 *
 *     t = (x - MEAN) * GAIN + BIAS + residual       y = activation(t)
 *     d = (x - MEAN) * RESCALE                      dx = GAIN * g + DEVIATION_GAIN * d + OFFSET
 *
 * SLOPE is PReLU's, below 0. RESCALE is a power of 2 that keeps DEVIATION_GAIN, and products with d, within the range
 * of a real. */
enum { MEAN, GAIN, BIAS, SLOPE, RESCALE, DEVIATION_GAIN, OFFSET, COEFFICIENTS };
enum { FORWARD_COEFFICIENTS = SLOPE + 1 }; /* those that y needs */

/* The most sums that a RowKernel takes at once. */
enum { ROW_SUMS = 4 };

/* The operands of an elementwise kernel: one or more runs of `count` elements, end to end. rows.h says which operands
 * each kernel uses. Two runs of three elements have these channels, and so these coefficients and sums:
 *
 *     channels first (a run is part of a plane):  0 0 0  1 1 1
 *     channels last (a run is a pixel):           0 1 2  0 1 2
 */
typedef struct {
    char *out;
    const char *x;
    const char *dy;
    const char *residual;                   /* added before the activation; NULL for none */
    const char *coefficients[COEFFICIENTS]; /* each a real per channel; PReLU's alpha is the first */
    char *sums[ROW_SUMS];                   /* added to; per channel a real if channels are last, or else a double */
    uint8_t *mask;                          /* a bit per element, set where a ReLU's derivative is 1; or NULL */
    int64_t first_bit;                      /* the index in the mask of the first element's bit */
    int64_t count;                          /* elements in a run */
    int64_t extra_runs;                     /* runs after the first */
    int per_element;                        /* channels are last: coefficients go by element rather than by run */
    Mode mode;                              /* for `out` */
    Activation activation;
} Row;
typedef void (*RowKernel)(const Row *);

/* The operands of a convolution's epilogue: rows of `count` adjacent reals. A row is either the channels of a pixel, or
 * pixels of one channel, which is then the same for all rows. */
typedef struct {
    const char *sums;
    const char *added;                          /* NULL for none */
    char *out;                                  /* may be either of those two */
    int64_t sums_pitch, added_pitch, out_pitch; /* bytes from a row to the next */
    int64_t rows, count;
    /* From the first element's channel on. Without a GAIN there is no MEAN, and without a BIAS neither. */
    const char *coefficients[FORWARD_COEFFICIENTS];
    int per_element; /* a row is a pixel */
    Mode mode;       /* for `out` */
    Activation activation;
} EpilogueRows;

/* Marks are a bit for each value: bit i % MARK_BITS of marks[i / MARK_BITS] belongs to values[i]. */
enum { MARK_BITS = 64 };

/* How many float types a tensor can have. Arrays by kind are in the order float32, float64, float16, bfloat16. */
enum { FLOAT_KINDS = 4 };

typedef struct {
    const char *name;          /* of the instruction set, as in isa_<name>.h */
    Features needs;            /* the bits that a processor must have to run these kernels */
    int64_t real_bytes;        /* 4 or 8; 0 in the empty table of a header that does not apply */
    int64_t lanes;             /* reals in a vector */
    int64_t stencil_positions; /* in a full tile of `stencil` where it adds to `sums` */
    int64_t stencil_run;       /* the most taps in a Run */
    int stencil_masks;         /* `stencil` can leave the pack's lanes past the Stencil's `lanes` unread */

    /* The rest are described where they are defined. gemm.h: */
    const Microkernel *broadcast; /* an element of A is a real */
    const Microkernel *lanewise;  /* an element of A is a vector, with another matrix in each lane */
    /* These two may be NULL. Some tables have nothing else, and add them to the table of another instruction set. */
    const Microkernel *dot;     /* an element is two bfloat16 */
    const Microkernel *integer; /* an element is two int16, or in the last term of each run a step */

    /* inner.h */
    const Microkernel *inner;

    /* factors.h */
    int (*pack_finite)(char *panel, const Factor *);

    /* quantize.h; NULL unless `real` is float32 */
    double (*quantize_rows)(const Quantizing *, const Factor *);
    double (*quantize_columns)(const Quantizing *, const Factor *);
    double (*sum_squares)(const char *values, int64_t count);

    /* sparse.h */
    int64_t sparse_nr; /* the most vectors in a row of a panel */
    int64_t (*mark_nonzeros)(uint64_t *marks, const Factor *);
    void (*sparse_gemm)(const SparseGemm *, int nr);
    void (*store_carried_transposed)(const SparseGemm *, int64_t rows);

    /* stencil.h and transforms.h */
    int64_t (*stencil)(const Stencil *, int64_t positions);
    int (*transform)(const Transform *, Stage);

    /* moves.h and opaque.h. The arrays go by the tensor's kind, and have NULL where `real` is not its sum type. */
    MoveKernel load[FLOAT_KINDS], store[FLOAT_KINDS];
    MoveKernel load_opaque, store_opaque;
    RoundKernel round[FLOAT_KINDS]; /* NULL too for a kind that needs no rounding */

    /* windows.h */
    void (*move_windows)(const WindowMove *);

    /* sums.h */
    void (*flush_sums)(double *totals, char *sums, int64_t count);
    void (*sum_columns)(double *totals, const char *values, int64_t pitch, int64_t rows, int64_t columns);
    double (*sum_row)(const char *values, int64_t count);
    void (*column_moments)(double *means, double *squares, const char *values, int64_t pitch, int64_t rows,
                           int64_t columns);
    void (*row_moments)(double *mean, double *squares, const char *values, int64_t count);

    /* finite.h */
    int (*all_finite)(const char *values, int64_t count);
    void (*replace_non_finite)(char *values, const char *replacements, int64_t count);

    /* peaks.h */
    void (*pixel_peaks)(char *peaks, const char *values, int64_t pitch, int64_t pixels, int64_t channels);
    void (*plane_peaks)(const Move *, int64_t plane_step, int64_t planes);
    void (*window_peaks)(char *peaks, int64_t taps, int64_t tap_step, int64_t count);

    /* marks.h */
    double (*peak_below)(const char *values, int64_t count, double limit, int *exceeded);
    void (*mark_at_least)(uint64_t *marks, const char *values, int64_t count, double threshold);
    void (*scale_below)(char *values, int64_t count, double limit, double factor);
    void (*add_marked)(char *sums, const char *values, const uint64_t *marks, int64_t first, int64_t count,
                       const double factors[2]);

    /* screening.h */
    ValueSummary (*summarize)(const char *values, int64_t count);
    void (*mark_negative)(uint64_t *marks, const char *values, int64_t count);
    void (*keep_marked)(char *values, const uint64_t *marks, int64_t count);
    void (*round_to_whole)(char *values, int64_t count, double factor);
    double (*energy)(const char *values, int64_t count, double factor);
    double (*product_energy)(const char *x, const char *dy, int64_t count, const double factors[2]);

    /* taps.h */
    void (*sum_taps)(const TapSums *);
    void (*dot_taps)(const TapDots *);

    /* conversions.h; NULL unless `real` is float64 */
    void (*widen_row)(char *to, const char *from, int64_t step, int64_t count, NumberFormat);
    void (*narrow_row)(char *to, int64_t step, const char *from, int64_t count, NumberFormat);
    void (*snap_to_whole)(char *sums, const char *magnitudes, int64_t count, double relative, double absolute);

    /* fourier.h */
    void (*fourier_line)(const FftLine *, int inverse);
    double (*fourier_rows)(const FftRows *, FftRowsStage);

    /* rows.h */
    RowKernel prelu, prelu_grad, normalize, activate, relu_grad, norm_sums, norm_grad;

    /* epilogue.h */
    void (*epilogue)(const EpilogueRows *);
} Simd;

#endif
