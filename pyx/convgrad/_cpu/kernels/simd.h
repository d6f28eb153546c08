/* The vector leaves that the Cython drivers call: one table per instruction set and `real`, the
 * type that sums are kept in. Every step and offset is in bytes; counts are in elements. */
#ifndef CONVGRAD_SIMD_H
#define CONVGRAD_SIMD_H

#include <stdint.h>

#include "convgrad.h"

/* How a leaf treats its destination. STREAM is WRITE past the cache. */
typedef enum { WRITE, ADD, STREAM } Mode;

/* What CPUID says of an x86 processor, and in XCR0 the registers that the system saves. */
typedef struct {
    uint32_t leaf1_ecx, leaf7_ebx, leaf7_1_eax, xcr0;
} Features;

/* Sheets of evenly spaced runs of memory that a leaf prefetches as it works: `rate` lines, in units of 2^-16, for
 * each vector of products. Prefetches in a burst would stall it, and some would be dropped. */
typedef struct {
    uintptr_t next, run_end;
    int64_t run_bytes, run_step, runs;
    int64_t sheet_runs, sheet_gap, later_sheets; /* the gap is added to the step from one sheet to the next */
    int64_t owed, rate;
} Prefetch;

typedef struct {
    int64_t a, b;
} Term;

/* c[c_rows[m]][n] = sum over k of a[a_rows[m] + terms[k].a] * b[terms[k].b][n] */
typedef struct {
    const char *a;
    const int64_t *a_rows;
    const char *b;
    char *c;
    const int64_t *c_rows;
    const Term *terms;
    int64_t count;
    Mode mode;
    Prefetch *ahead, *soon;
    int64_t run; /* each run of this many terms is summed apart, and then added to c */
} Gemm;

/* Runs a Gemm of a few rows by a few vectors in registers. */
typedef struct {
    void (*run)(const Gemm *, int rows, int vectors);
    int64_t vectors; /* at most */
    int64_t rows[5]; /* at most, for each number of vectors */
    /* NULL unless it takes two terms at once. Joins a packed operand's `second` half to its `first`. */
    void (*pair)(char *first, const char *second, int64_t count);
} Microkernel;

/* `length` taps that lie one position apart in the pack and `tap_step` apart in the weights. */
typedef struct {
    int64_t pack, weight, length;
} Run;

/* With v = pack[p + tap][lane]:  out[p][lane] = sum over taps of weights[tap] * v,
 * and  sums[tap] += sum over p of x[p][lane] * v.  `out` or `x` may be NULL. */
typedef struct {
    const char *pack;
    int64_t pack_step;
    const Run *runs;
    int64_t run_count;
    const char *weights;
    char *sums;
    int64_t tap_step;
    int64_t weight_step; /* from one vector of lanes to the next; 0 if they share a filter */
    const char *x;
    int64_t x_step;
    char *out;
    int64_t out_step;
    int64_t lanes;
    Mode mode;
    Prefetch *ahead;
    int reads_ahead; /* rather than prefetching */
} Stencil;

/* Moves packed[row * pitch][column] from or to tensor[row * row_step + column * column_step]. */
typedef struct {
    char *packed;
    int64_t pitch;
    char *tensor;
    int64_t row_step, column_step;
    int64_t rows, columns;
    int64_t itemsize; /* the tensor's */
    Mode mode;
    int64_t ahead; /* from an element of the tensor to one worth prefetching, or 0 */
} Move;
typedef void (*MoveKernel)(const Move *);
typedef void (*RoundKernel)(char *values, int64_t count);

/* One Winograd tile of `vectors` adjacent vectors of channels: F(outputs, taps) along each axis that has taps. */
typedef struct {
    char *to;
    int64_t to_row, to_column;
    const char *from;
    int64_t from_row, from_column;
    int64_t vectors;
    int outputs, row_taps, column_taps; /* transforms.h lists the shapes; row_taps is never the larger */
    int split;                          /* for FROM_INPUT and TO_OUTPUT of F(4, 3) */
    int adds;                           /* for TO_OUTPUT of F(2, r) */
} Transform;

/* y = A'[(G w G') * (B' x B)]A  and  dw = G'[(A dy A') * (B' x B)]G */
typedef enum { FROM_INPUT, FROM_FILTER, FROM_OUTPUT, TO_OUTPUT, TO_FILTER } Stage;

/* A Fourier transform of `length` complex vectors, in place. The real part of the k-th is at data[k * step], and its
 * imaginary part `imaginary` further on. The spectrum is in the order that the radices give, and nothing is scaled. */
typedef struct {
    char *data;
    int64_t step, imaginary;
    int64_t length;    /* has no prime factor above 5 */
    const char *roots; /* exp(-2 pi i k / length), as pairs of reals */
    char *work;        /* room for the complex vectors */
} Signals;

/* The radix of the first pass over this many points. */
static inline int radix_of(int64_t length) {
    if (length % 5 == 0 || length % 3 == 0)
        return length % 5 == 0 ? 5 : 3;
    return length == 2 ? 2 : __builtin_ctzll(length) % 3 ? 4 : 8;
}

/* Transforms `lanes` rows, each in a lane: the line's step leads from row to row. With R their spectrum,
 *   TO_SPECTRUM    spectrum = scale * R                 FILTER_ROWS     the rows = the inverse of R * conj(spectrum)
 *   CORRELATE      sums += R * conj(spectrum)           FROM_SPECTRUM   the rows = the inverse of scale * sums
 * Spectra are [length][real, imaginary][lane]. Any `twists` multiply column c of the rows by twists[c % lanes] *
 * twists[lanes + c / lanes] going forward, and by the conjugate of that going back.
 * TO_SPECTRUM also returns the spectrum's energy, the sum of its squared magnitudes. */
typedef enum { TO_SPECTRUM, FILTER_ROWS, CORRELATE, FROM_SPECTRUM } RowsStage;
typedef struct {
    Signals line;
    const char *twists;
    char *spectrum, *sums;
    double scale;
} Rows;

/* sums[v] = the sum over t of weights[t] * cells[places[v] + offsets[t]], in that order, for each of some vectors v.
 * With `takes_magnitudes` it adds up the products' magnitudes instead. */
typedef struct {
    char *sums;
    const char *cells;
    const int64_t *places;
    int64_t vectors;
    const char *weights;
    const int64_t *offsets;
    int64_t taps;
    Mode mode;
    int takes_magnitudes;
} TapSums;

/* sums[t] += the sum over v, and over the first `lanes` of each vector, of dy[places[v]] * cells[places[v] +
 * offsets[t]] */
typedef struct {
    char *sums;
    const char *cells, *dy;
    const int64_t *places;
    int64_t vectors, lanes;
    const int64_t *offsets;
    int64_t taps;
} TapDots;

typedef struct {
    double magnitudes; /* their sum */
    int64_t nonzeros;
    int has_negative, has_fraction;
} ValueSummary;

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
    int32_t kind; /* as in convgrad.h */
    double slope;
} Activation;

/* A normalisation's coefficients; rows.h has their formulas. */
enum { MEAN, GAIN, BIAS, RESCALE, TILT, OFFSET, COEFFICIENTS };

/* A run of elements, and `more` of the same length that follow it directly. If `each`, every element of a run has its
 * own coefficients, the same in all runs. Otherwise every run has its own. */
typedef struct {
    char *out;
    const char *x;
    const char *dy, *residual;
    const char *coefficients[COEFFICIENTS];
    char *sums[3]; /* a real per element if `each`, else a double per run */
    uint8_t *mask;
    int64_t first_bit;
    int64_t count, more;
    int each;
    Mode mode;
    Activation activation;
} Row;
typedef void (*RowKernel)(const Row *);

typedef struct {
    const char *name;
    Features needs;
    int64_t real_bytes;
    int64_t lanes;
    int64_t stencil_positions, stencil_run;
    int stencil_masks; /* it reads no lane of the pack past `lanes` */

    const Microkernel *broadcast, *lanewise, *dot; /* gemm.h describes them; `dot` may be NULL */
    int64_t (*stencil)(const Stencil *, int64_t positions);
    int (*transform)(const Transform *, Stage);

    MoveKernel load[4], store[4]; /* by the tensor's kind; NULL where `real` is not its sum type */
    MoveKernel load_opaque, store_opaque;
    RoundKernel round[4];

    void (*flush_sums)(double *totals, char *sums, int64_t count);
    void (*sum_columns)(double *totals, const char *values, int64_t pitch, int64_t rows, int64_t columns);
    double (*sum_row)(const char *values, int64_t count);
    void (*column_moments)(double *means, double *squares, const char *values, int64_t pitch, int64_t rows,
                           int64_t columns);
    void (*row_moments)(double *mean, double *squares, const char *values, int64_t count);
    int (*all_finite)(const char *values, int64_t count);
    void (*replace_non_finite)(char *values, const char *replacements, int64_t count);
    void (*pixel_peaks)(char *peaks, const char *values, int64_t pitch, int64_t pixels, int64_t channels);
    void (*plane_peaks)(const Move *, int64_t plane_step, int64_t planes);
    void (*window_peaks)(char *peaks, int64_t taps, int64_t tap_step, int64_t count);
    double (*peak_below)(const char *values, int64_t count, double limit, int *exceeded);
    void (*mark_from)(uint64_t *marks, const char *values, int64_t count, double least);
    void (*scale_below)(char *values, int64_t count, double limit, double factor);
    void (*add_marked)(char *sums, const char *values, const uint64_t *marks, int64_t first, int64_t count,
                       const double factors[2]);
    ValueSummary (*summarize)(const char *values, int64_t count);
    void (*mark_negative)(uint64_t *marks, const char *values, int64_t count);
    void (*keep_marked)(char *values, const uint64_t *marks, int64_t count);
    void (*round_to_whole)(char *values, int64_t count, double factor);
    double (*energy)(const char *values, int64_t count, double factor);
    double (*product_energy)(const char *x, const char *dy, int64_t count, const double factors[2]);
    void (*sum_taps)(const TapSums *);
    void (*dot_taps)(const TapDots *);
    /* These three are NULL unless `real` is float64. */
    void (*widen_row)(char *to, const char *from, int64_t step, int64_t count, NumberFormat);
    void (*narrow_row)(char *to, int64_t step, const char *from, int64_t count, NumberFormat);
    void (*snap_to_whole)(char *sums, const char *magnitudes, int64_t count, double share, double slack);
    void (*fourier_line)(const Signals *, int inverse);
    double (*fourier_rows)(const Rows *, RowsStage);

    RowKernel prelu, prelu_grad, normalize, add_bias, activate, gate, norm_sums, norm_grad;
} Simd;

#endif
