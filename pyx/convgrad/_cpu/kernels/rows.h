/* The elementwise rows of PReLU and normalisation; simd.h describes a Row. */

/* A row in progress. Where all elements share their coefficients, those and the sums stay in registers. */
typedef struct {
    Row row;
    vec shared[COEFFICIENTS], sums[3];
    int each;
    int32_t curve; /* the activation, if it is known when compiling to be one without a mask; else 0 */
    int64_t total; /* the elements of all its runs */
    int64_t start; /* of the run in progress */
} RowState;

/* Here and in end_run the bounds are constants, or Clang would unroll too late to keep the state in registers. */
INLINE void begin_run(RowState *s, int64_t run, int coefficients) {
    UNROLLED for (int i = 0; i < COEFFICIENTS; i++) {
        if (i < coefficients && s->row.coefficients[i])
            s->shared[i] = splat(load_real(s->row.coefficients[i] + run * REAL_BYTES));
    }
    UNROLLED for (int i = 0; i < 3; i++) s->sums[i] = (vec){0};
}

INLINE void end_run(const RowState *s, int64_t run, int sums) {
    UNROLLED for (int i = 0; i < 3; i++) {
        if (i < sums && s->row.sums[i])
            ((double *)s->row.sums[i])[run] += sum_lanes(s->sums[i]);
    }
}

INLINE vec element(const char *values, int64_t at, int64_t count) { return load_some(values + at * REAL_BYTES, count); }

INLINE vec coefficient(const RowState *s, int which, int64_t at, int64_t count) {
    return s->each ? element(s->row.coefficients[which], at - s->start, count) : s->shared[which];
}

INLINE void emit(const RowState *s, vec value, int64_t at, int64_t count) {
    store_some(s->row.out + at * REAL_BYTES, value, count, s->row.mode);
}

INLINE void tally(RowState *s, int which, vec term, int64_t at, int64_t count) {
    if (s->each)
        store_some(s->row.sums[which] + (at - s->start) * REAL_BYTES, term, count, ADD);
    else
        s->sums[which] += is_whole(count) ? term : keep_bits((1u << count) - 1, term);
}

/* dy where the mask's bit is set, else 0 or a leaky ReLU's share of it. */
INLINE vec gated(const RowState *s, int64_t at, int64_t count) {
    vec dy = element(s->row.dy, at, count);
    if (!s->row.mask)
        return dy;
    uint64_t first = s->row.first_bit + at, last = first + count - 1;
    const uint8_t *mask = s->row.mask;
    uint32_t bits = 0;
    if (at + 32 <= s->total) {
        memcpy(&bits, mask + first / 8, 4); /* the row's own bits fill these bytes */
    } else {
        bits = mask[first / 8] | (uint32_t)mask[last / 8] << 8 * (last / 8 - first / 8);
        if (LANES > 8)
            bits |= (uint32_t)mask[least(first / 8 + 1, last / 8)] << 8;
    }
    bits >>= first % 8;
    if (s->row.activation.kind == CONVGRAD_ACT_LEAKY_RELU)
        return fused(keep_bits(~bits, dy), splat(s->row.activation.slope), keep_bits(bits, dy));
    return keep_bits(bits, dy);
}

#define RUN_AS(given, each, step, curve, coefficients, sums)                                                           \
    do {                                                                                                               \
        RowState state = {*(given), {{0}}, {{0}}, each, curve, (given)->count * ((given)->more + 1), 0};               \
        for (int64_t run = 0; run <= state.row.more; run++) {                                                          \
            int64_t at = state.start = run * state.row.count, end = at + state.row.count;                              \
            begin_run(&state, run, each ? 0 : coefficients);                                                           \
            for (; at + LANES <= end; at += LANES)                                                                     \
                step(&state, at, LANES);                                                                               \
            if (at < end)                                                                                              \
                step(&state, at, end - at);                                                                            \
            end_run(&state, run, each ? 0 : sums);                                                                     \
        }                                                                                                              \
    } while (0)

#define RUN_ROW(given, ...)                                                                                            \
    do {                                                                                                               \
        if ((given)->each)                                                                                             \
            RUN_AS(given, 1, __VA_ARGS__);                                                                             \
        else                                                                                                           \
            RUN_AS(given, 0, __VA_ARGS__);                                                                             \
    } while (0)

/* Rows are read once, in order, so the memory just ahead is what comes next. */
INLINE void look_ahead(const char *values, int64_t at) { prefetch(values, at * REAL_BYTES + 1024); }

/* out = x > 0 ? x : alpha * x */
INLINE void prelu_vector(RowState *s, int64_t at, int64_t count) {
    look_ahead(s->row.x, at);
    vec x = element(s->row.x, at, count);
    emit(s, choose(x > 0, x, coefficient(s, 0, at, count) * x), at, count);
}

/* out = x > 0 ? dy : alpha * dy, and sums[0] += x > 0 ? 0 : x * dy. Either may be NULL. */
INLINE void prelu_grad_vector(RowState *s, int64_t at, int64_t count) {
    look_ahead(s->row.x, at);
    look_ahead(s->row.dy, at);
    vec x = element(s->row.x, at, count), dy = element(s->row.dy, at, count);
    if (s->row.sums[0])
        tally(s, 0, choose(x > 0, (vec){0}, x * dy), at, count);
    if (s->row.out)
        emit(s, choose(x > 0, dy, coefficient(s, 0, at, count) * dy), at, count);
}

INLINE vec centred(const RowState *s, int64_t at, int64_t count) {
    return element(s->row.x, at, count) - coefficient(s, MEAN, at, count);
}

/* d = (x - mean) * rescale. That is a power of 2 which keeps products with d, and the tilt, in the range of a real. */
INLINE vec deviation(const RowState *s, int64_t at, int64_t count) {
    return centred(s, at, count) * coefficient(s, RESCALE, at, count);
}

/* t = (x - mean) * gain + bias + residual, the activation's argument. The residual may be NULL. */
INLINE vec normalized(const RowState *s, int64_t at, int64_t count) {
    vec t = fused(centred(s, at, count), coefficient(s, GAIN, at, count), coefficient(s, BIAS, at, count));
    if (!s->row.residual)
        return t;
    look_ahead(s->row.residual, at);
    return t + element(s->row.residual, at, count);
}

/* g = dy * activation'(t) */
INLINE vec passed(const RowState *s, int64_t at, int64_t count) {
    if (!s->curve)
        return gated(s, at, count);
    return smooth_activation_grad(s->curve, normalized(s, at, count), element(s->row.dy, at, count));
}

/* out = activation(t). A mask gets its bits from `first_bit` on, and keeps those before. */
INLINE void emit_activated(RowState *s, vec t, int64_t at, int64_t count) {
    int32_t kind = s->curve ? s->curve : s->row.activation.kind;
    emit(s, s->curve ? smooth_activation(kind, t) : rectified_as(kind, s->row.activation.slope, t), at, count);
    if (s->curve || !s->row.mask)
        return;
    uint64_t first = s->row.first_bit + at;
    uint8_t *bytes = s->row.mask + first / 8;
    uint32_t bits = passing_bits(kind, t) & ((1u << count) - 1);
    if (first % 8)
        bits = bits << first % 8 | bytes[0];
    bytes[0] = bits;
    if (first % 8 + count > 8)
        bytes[1] = bits >> 8;
    if (first % 8 + count > 16)
        bytes[2] = bits >> 16;
}

INLINE void normalize_vector(RowState *s, int64_t at, int64_t count) {
    look_ahead(s->row.x, at);
    emit_activated(s, normalized(s, at, count), at, count);
}

/* Here t = x + bias. */
INLINE void add_bias_vector(RowState *s, int64_t at, int64_t count) {
    emit_activated(s, element(s->row.x, at, count) + coefficient(s, BIAS, at, count), at, count);
}

/* Here t is x itself. */
INLINE void activate_vector(RowState *s, int64_t at, int64_t count) {
    emit_activated(s, element(s->row.x, at, count), at, count);
}

INLINE void gate_vector(RowState *s, int64_t at, int64_t count) { emit(s, gated(s, at, count), at, count); }

/* sums += g, g * d and d; out = g unless it is NULL. */
INLINE void norm_sums_vector(RowState *s, int64_t at, int64_t count) {
    look_ahead(s->row.x, at);
    look_ahead(s->row.dy, at);
    vec g = passed(s, at, count), d = deviation(s, at, count);
    tally(s, 0, g, at, count);
    tally(s, 1, g * d, at, count);
    tally(s, 2, d, at, count);
    if (s->row.out)
        emit(s, g, at, count);
}

/* out = gain * g + tilt * d + offset; only gain * g where there is no tilt. */
INLINE void norm_grad_vector(RowState *s, int64_t at, int64_t count) {
    vec rest = {0};
    if (s->row.coefficients[TILT])
        rest = fused(deviation(s, at, count), coefficient(s, TILT, at, count), coefficient(s, OFFSET, at, count));
    emit(s, fused(passed(s, at, count), coefficient(s, GAIN, at, count), rest), at, count);
}

/* Each curve gets a loop of its own, with its constants in registers. The other activations share one. */
#define RUN_ACTIVATED(row, step, coefficients, curve_coefficients, sums)                                               \
    do {                                                                                                               \
        if ((row)->activation.kind == CONVGRAD_ACT_SILU)                                                               \
            RUN_ROW(row, step, CONVGRAD_ACT_SILU, curve_coefficients, sums);                                           \
        else if ((row)->activation.kind == CONVGRAD_ACT_GELU)                                                          \
            RUN_ROW(row, step, CONVGRAD_ACT_GELU, curve_coefficients, sums);                                           \
        else if ((row)->activation.kind == CONVGRAD_ACT_HARDSWISH)                                                     \
            RUN_ROW(row, step, CONVGRAD_ACT_HARDSWISH, curve_coefficients, sums);                                      \
        else                                                                                                           \
            RUN_ROW(row, step, 0, coefficients, sums);                                                                 \
    } while (0)

static void prelu(const Row *row) { RUN_ROW(row, prelu_vector, 0, 1, 0); }
static void prelu_grad(const Row *row) { RUN_ROW(row, prelu_grad_vector, 0, 1, 1); }
static void normalize(const Row *row) { RUN_ACTIVATED(row, normalize_vector, 3, 3, 0); }
static void add_bias(const Row *row) { RUN_ACTIVATED(row, add_bias_vector, 3, 3, 0); }
static void activate(const Row *row) { RUN_ACTIVATED(row, activate_vector, 0, 0, 0); }
static void gate(const Row *row) { RUN_ROW(row, gate_vector, 0, 0, 0); }
static void norm_sums(const Row *row) { RUN_ACTIVATED(row, norm_sums_vector, TILT, TILT, 3); }
static void norm_grad(const Row *row) { RUN_ACTIVATED(row, norm_grad_vector, COEFFICIENTS, COEFFICIENTS, 0); }
