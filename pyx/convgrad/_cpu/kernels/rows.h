/* The elementwise kernels of PReLU, normalisation and activation. simd.h describes their operands, a Row, and defines
 * t, g and d.
 *
 *     prelu        out = x > 0 ? x : alpha * x
 *     prelu_grad   out = x > 0 ? dy : alpha * dy, and sums[0] += x > 0 ? 0 : x * dy; either may be NULL
 *     normalize    out = activation(t)
 *     activate     out = activation(x), for a ReLU of any kind
 *     relu_grad    out = dy times the derivative of a ReLU, which the mask holds
 *     norm_sums    sums[0] += g, sums[1] += g * d and sums[2] += d; out = g unless it is NULL;
 *                  under PReLU also sums[3] += t > 0 ? 0 : t * dy
 *     norm_grad    out = GAIN * g + DEVIATION_GAIN * d + OFFSET; just GAIN * g if DEVIATION_GAIN is NULL
 *
 * Each is a function `<name>_vector` over one vector, which RUN_ROW inlines into the loops. In all of them `at` is the
 * index of the vector's first element, from the start of the first run, and `count` is its number of lanes. */

#define ROW_PREFETCH_BYTES 1024 /* how far ahead the operands are prefetched; a tuning value */

enum { ALPHA = 0 };      /* PReLU's only coefficient */
enum { NOT_SMOOTH = 0 }; /* no smooth activation has this number */

/* A Row in progress. Where all of a run's elements share their coefficients, those and the sums stay in registers. */
typedef struct {
    Row row;
    vec shared[COEFFICIENTS]; /* the current run's coefficients, unless `per_element` */
    vec sums[ROW_SUMS];       /* the current run's sums, likewise */
    int per_element;          /* the Row's own flag, as a constant */
    int32_t smooth_kind;      /* a constant: the smooth activation that this loop is compiled for, or NOT_SMOOTH */
    int64_t total;            /* elements in all of the runs */
    int64_t start;            /* the index of the current run's first element */
} RowState;

/* Broadcasts the run's first `coefficients`, and clears its sums. Here and in end_run the loops' bounds are constants,
 * or Clang would unroll them too late to keep the state in registers. */
INLINE void begin_run(RowState *s, int64_t run, int coefficients) {
    UNROLLED for (int i = 0; i < COEFFICIENTS; i++) {
        if (i < coefficients && s->row.coefficients[i])
            s->shared[i] = splat(load_real(s->row.coefficients[i] + run * REAL_BYTES));
    }
    UNROLLED for (int i = 0; i < ROW_SUMS; i++) s->sums[i] = (vec){0};
}

/* Adds the first `sums` of the run's sums to the Row's. */
INLINE void end_run(const RowState *s, int64_t run, int sums) {
    UNROLLED for (int i = 0; i < ROW_SUMS; i++) {
        if (i < sums && s->row.sums[i])
            ((double *)s->row.sums[i])[run] += sum_lanes(s->sums[i]);
    }
}

INLINE vec load_elements(const char *values, int64_t at, int64_t count) {
    return load_some(values + at * REAL_BYTES, count);
}

INLINE vec coefficient(const RowState *s, int which, int64_t at, int64_t count) {
    return s->per_element ? load_elements(s->row.coefficients[which], at - s->start, count) : s->shared[which];
}

INLINE void store_out(const RowState *s, vec value, int64_t at, int64_t count) {
    store_some(s->row.out + at * REAL_BYTES, value, count, s->row.mode);
}

INLINE void add_to_sum(RowState *s, int which, vec term, int64_t at, int64_t count) {
    if (s->per_element)
        store_some(s->row.sums[which] + (at - s->start) * REAL_BYTES, term, count, ADD);
    else
        s->sums[which] += is_full_vector(count) ? term : keep_bits((1u << count) - 1, term);
}

/* dy where the mask's bit is set, and elsewhere 0, or dy * slope for a leaky ReLU. With no mask it is dy. */
INLINE vec masked_dy(const RowState *s, int64_t at, int64_t count) {
    vec dy = load_elements(s->row.dy, at, count);
    if (!s->row.mask)
        return dy;
    uint64_t first = s->row.first_bit + at, last = first + count - 1;
    const uint8_t *mask = s->row.mask;
    uint32_t bits = 0;
    if (at + 32 <= s->total) {
        memcpy(&bits, mask + first / 8, sizeof bits); /* the row has 32 more bits, so all four bytes exist */
    } else { /* near the end, only the bytes that hold the vector's bits: at most 2 for 8 lanes, and 3 for 16 */
        bits = mask[first / 8] | (uint32_t)mask[last / 8] << 8 * (last / 8 - first / 8);
        if (LANES > 8)
            bits |= (uint32_t)mask[min_int(first / 8 + 1, last / 8)] << 8;
    }
    bits >>= first % 8;
    if (s->row.activation.kind == CONVGRAD_ACT_LEAKY_RELU)
        return fmadd(keep_bits(~bits, dy), splat(s->row.activation.slope), keep_bits(bits, dy));
    return keep_bits(bits, dy);
}

/* The loops over a Row, which call `step` for each vector. All but `given` are constants: `coefficients` and `sums` are
 * how many of each the step uses, from the first. */
#define RUN_AS(given, per_element, step, smooth_kind, coefficients, sums)                                              \
    do {                                                                                                               \
        assert((given)->count >= 0 && (given)->extra_runs >= 0);                                                       \
        RowState state = {                                                                                             \
            *(given), {{0}}, {{0}}, per_element, smooth_kind, (given)->count * ((given)->extra_runs + 1), 0};          \
        for (int64_t run = 0; run <= state.row.extra_runs; run++) {                                                    \
            int64_t at = state.start = run * state.row.count, end = at + state.row.count;                              \
            begin_run(&state, run, per_element ? 0 : coefficients);                                                    \
            for (; at + LANES <= end; at += LANES)                                                                     \
                step(&state, at, LANES);                                                                               \
            if (at < end)                                                                                              \
                step(&state, at, end - at);                                                                            \
            end_run(&state, run, per_element ? 0 : sums);                                                              \
        }                                                                                                              \
    } while (0)

#define RUN_ROW(given, ...)                                                                                            \
    do {                                                                                                               \
        if ((given)->per_element)                                                                                      \
            RUN_AS(given, 1, __VA_ARGS__);                                                                             \
        else                                                                                                           \
            RUN_AS(given, 0, __VA_ARGS__);                                                                             \
    } while (0)

/* Rows are read once, in order, so the memory just ahead is what comes next. */
INLINE void prefetch_row(const char *values, int64_t at) { prefetch(values, at * REAL_BYTES + ROW_PREFETCH_BYTES); }

INLINE void prelu_vector(RowState *s, int64_t at, int64_t count) {
    prefetch_row(s->row.x, at);
    vec x = load_elements(s->row.x, at, count);
    store_out(s, leaky_relu(x, coefficient(s, ALPHA, at, count)), at, count);
}

INLINE void prelu_grad_vector(RowState *s, int64_t at, int64_t count) {
    prefetch_row(s->row.x, at);
    prefetch_row(s->row.dy, at);
    vec x = load_elements(s->row.x, at, count), dy = load_elements(s->row.dy, at, count);
    if (s->row.sums[0])
        add_to_sum(s, 0, blend(x > 0, (vec){0}, x * dy), at, count);
    if (s->row.out)
        store_out(s, blend(x > 0, dy, coefficient(s, ALPHA, at, count) * dy), at, count);
}

INLINE vec centred(const RowState *s, int64_t at, int64_t count) {
    return load_elements(s->row.x, at, count) - coefficient(s, MEAN, at, count);
}

/* d = (x - MEAN) * RESCALE */
INLINE vec deviation(const RowState *s, int64_t at, int64_t count) {
    return centred(s, at, count) * coefficient(s, RESCALE, at, count);
}

/* t = (x - MEAN) * GAIN + BIAS + residual, the activation's argument */
INLINE vec normalized(const RowState *s, int64_t at, int64_t count) {
    vec t = fmadd(centred(s, at, count), coefficient(s, GAIN, at, count), coefficient(s, BIAS, at, count));
    if (!s->row.residual)
        return t;
    prefetch_row(s->row.residual, at);
    return t + load_elements(s->row.residual, at, count);
}

/* g = dy * activation'(t) */
INLINE vec activation_grad(const RowState *s, int64_t at, int64_t count) {
    if (!s->smooth_kind)
        return masked_dy(s, at, count);
    vec t = normalized(s, at, count), dy = load_elements(s->row.dy, at, count);
    if (s->smooth_kind == CONVGRAD_ACT_PRELU)
        return blend(t > 0, dy, dy * coefficient(s, SLOPE, at, count));
    return smooth_activation_grad(s->smooth_kind, t, dy);
}

/* out = activation(t). A ReLU also writes the vector's bits to the mask, if there is one. If they start within a byte,
 * they are ORed into it: the vector before has set that byte's lower bits, and left the rest 0. */
INLINE void store_activated(RowState *s, vec t, int64_t at, int64_t count) {
    int32_t kind = s->smooth_kind ? s->smooth_kind : s->row.activation.kind;
    vec y = s->smooth_kind == CONVGRAD_ACT_PRELU ? leaky_relu(t, coefficient(s, SLOPE, at, count))
            : s->smooth_kind                     ? smooth_activation(kind, t)
                                                 : any_relu(kind, s->row.activation.slope, t);
    store_out(s, y, at, count);
    if (s->smooth_kind || !s->row.mask)
        return;
    uint64_t first = s->row.first_bit + at;
    uint8_t *bytes = s->row.mask + first / 8;
    uint32_t bits = relu_mask_bits(kind, t) & ((1u << count) - 1);
    if (first % 8)
        bits = bits << first % 8 | bytes[0];
    bytes[0] = bits;
    if (first % 8 + count > 8)
        bytes[1] = bits >> 8;
    if (first % 8 + count > 16)
        bytes[2] = bits >> 16;
}

INLINE void normalize_vector(RowState *s, int64_t at, int64_t count) {
    prefetch_row(s->row.x, at);
    store_activated(s, normalized(s, at, count), at, count);
}

INLINE void activate_vector(RowState *s, int64_t at, int64_t count) {
    store_activated(s, load_elements(s->row.x, at, count), at, count);
}

INLINE void relu_grad_vector(RowState *s, int64_t at, int64_t count) {
    store_out(s, masked_dy(s, at, count), at, count);
}

INLINE void norm_sums_vector(RowState *s, int64_t at, int64_t count) {
    prefetch_row(s->row.x, at);
    prefetch_row(s->row.dy, at);
    vec g = activation_grad(s, at, count), d = deviation(s, at, count);
    if (s->smooth_kind == CONVGRAD_ACT_PRELU) {
        vec t = normalized(s, at, count);
        add_to_sum(s, 3, blend(t > 0, (vec){0}, t * load_elements(s->row.dy, at, count)), at, count);
    }
    add_to_sum(s, 0, g, at, count);
    add_to_sum(s, 1, g * d, at, count);
    add_to_sum(s, 2, d, at, count);
    if (s->row.out)
        store_out(s, g, at, count);
}

INLINE void norm_grad_vector(RowState *s, int64_t at, int64_t count) {
    vec rest = {0};
    if (s->row.coefficients[DEVIATION_GAIN])
        rest = fmadd(deviation(s, at, count), coefficient(s, DEVIATION_GAIN, at, count),
                     coefficient(s, OFFSET, at, count));
    store_out(s, fmadd(activation_grad(s, at, count), coefficient(s, GAIN, at, count), rest), at, count);
}

/* Each smooth activation gets loops of its own, with its constants in registers. The other activations share theirs. */
#define RUN_ACTIVATED(row, step, coefficients, sums)                                                                   \
    do {                                                                                                               \
        if ((row)->activation.kind == CONVGRAD_ACT_SILU)                                                               \
            RUN_ROW(row, step, CONVGRAD_ACT_SILU, coefficients, sums);                                                 \
        else if ((row)->activation.kind == CONVGRAD_ACT_GELU)                                                          \
            RUN_ROW(row, step, CONVGRAD_ACT_GELU, coefficients, sums);                                                 \
        else if ((row)->activation.kind == CONVGRAD_ACT_HARDSWISH)                                                     \
            RUN_ROW(row, step, CONVGRAD_ACT_HARDSWISH, coefficients, sums);                                            \
        else if ((row)->activation.kind == CONVGRAD_ACT_PRELU)                                                         \
            RUN_ROW(row, step, CONVGRAD_ACT_PRELU, coefficients, sums);                                                \
        else                                                                                                           \
            RUN_ROW(row, step, NOT_SMOOTH, coefficients, sums);                                                        \
    } while (0)

/* The last two arguments are how many coefficients, and how many sums, the kernel uses. */
static void prelu(const Row *row) { RUN_ROW(row, prelu_vector, NOT_SMOOTH, ALPHA + 1, 0); }
static void prelu_grad(const Row *row) { RUN_ROW(row, prelu_grad_vector, NOT_SMOOTH, ALPHA + 1, 1); }
static void normalize(const Row *row) { RUN_ACTIVATED(row, normalize_vector, SLOPE + 1, 0); }
static void activate(const Row *row) { RUN_ROW(row, activate_vector, NOT_SMOOTH, 0, 0); }
static void relu_grad(const Row *row) { RUN_ROW(row, relu_grad_vector, NOT_SMOOTH, 0, 0); }
static void norm_sums(const Row *row) { RUN_ACTIVATED(row, norm_sums_vector, RESCALE + 1, ROW_SUMS); }
static void norm_grad(const Row *row) { RUN_ACTIVATED(row, norm_grad_vector, COEFFICIENTS, 0); }
