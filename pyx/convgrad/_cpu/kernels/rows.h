/* The elementwise rows of PReLU and batch norm; leaves.h describes a Row. */

/* A row in progress. Where all elements share their coefficients, those and the sums stay in registers. */
typedef struct {
    Row row;
    vec shared[4], sums[3];
    int each;
} RowState;

INLINE RowState begin_row(const Row *row, int each, int coefficients) {
    RowState state = {.row = *row, .each = each};
    UNROLLED for (int i = 0; i < coefficients; i++) {
        if (!each)
            state.shared[i] = splat(load_real(row->coefficients[i]));
    }
    return state;
}

INLINE void end_row(const RowState *s, int sums) {
    UNROLLED for (int i = 0; i < sums; i++) {
        if (!s->each && s->row.sums[i])
            store_some(s->row.sums[i], s->sums[i], LANES, ADD);
    }
}

INLINE vec element(const char *values, int64_t at, int64_t count) { return load_some(values + at * REAL_BYTES, count); }

INLINE vec coefficient(const RowState *s, int which, int64_t at, int64_t count) {
    return s->each ? element(s->row.coefficients[which], at, count) : s->shared[which];
}

INLINE void emit(const RowState *s, vec value, int64_t at, int64_t count) {
    store_some(s->row.out + at * REAL_BYTES, value, count, s->row.mode);
}

INLINE void tally(RowState *s, int which, vec term, int64_t at, int64_t count) {
    if (s->each)
        store_some(s->row.sums[which] + at * REAL_BYTES, term, count, ADD);
    else
        s->sums[which] += is_whole(count) ? term : keep_bits((1u << count) - 1, term);
}

/* dy where the mask's bit is set, else 0. */
INLINE vec gated(const RowState *s, int64_t at, int64_t count) {
    vec dy = element(s->row.other, at, count);
    if (!s->row.mask)
        return dy;
    uint64_t first = s->row.first_bit + at, last = first + count - 1;
    const uint8_t *mask = s->row.mask;
    uint32_t bits = 0;
    if (at + 32 <= s->row.count) {
        memcpy(&bits, mask + first / 8, 4); /* the row's own bits fill these bytes */
    } else {
        bits = mask[first / 8] | (uint32_t)mask[last / 8] << 8 * (last / 8 - first / 8);
        if (LANES > 8)
            bits |= (uint32_t)mask[least(first / 8 + 1, last / 8)] << 8;
    }
    return keep_bits(bits >> first % 8, dy);
}

#define RUN_ROW(row, step, coefficients, sums)                                                                         \
    do {                                                                                                               \
        if ((row)->each) {                                                                                             \
            RowState state = begin_row(row, 1, coefficients);                                                          \
            FOR_VECTORS(state.row.count, step, &state);                                                                \
        } else {                                                                                                       \
            RowState state = begin_row(row, 0, coefficients);                                                          \
            FOR_VECTORS(state.row.count, step, &state);                                                                \
            end_row(&state, sums);                                                                                     \
        }                                                                                                              \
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
    look_ahead(s->row.other, at);
    vec x = element(s->row.x, at, count), dy = element(s->row.other, at, count);
    if (s->row.sums[0])
        tally(s, 0, choose(x > 0, (vec){0}, x * dy), at, count);
    if (s->row.out)
        emit(s, choose(x > 0, dy, coefficient(s, 0, at, count) * dy), at, count);
}

/* out = (x - mean) * gain + bias + other, with the coefficients in that order. `other` may be NULL. */
INLINE void normalize_vector(RowState *s, int64_t at, int64_t count) {
    look_ahead(s->row.x, at);
    vec centred = element(s->row.x, at, count) - coefficient(s, 0, at, count);
    vec value = fused(centred, coefficient(s, 1, at, count), coefficient(s, 2, at, count));
    if (s->row.other) {
        look_ahead(s->row.other, at);
        value += element(s->row.other, at, count);
    }
    emit(s, value, at, count);
}

/* out = x <= 0 ? 0 : x, so NaN passes. A mask gets x > 0, from its bit 0 on. */
INLINE void rectify_vector(RowState *s, int64_t at, int64_t count) {
    vec x = element(s->row.x, at, count);
    emit(s, choose(x <= 0, (vec){0}, x), at, count);
    if (!s->row.mask)
        return;
    uint32_t bits = positive_bits(x);
    uint8_t *bytes = s->row.mask + (uint64_t)at / 8;
    bytes[0] = LANES >= 8 || at % 8 == 0 ? bits : bytes[0] | bits << at % 8;
    if (count > 8)
        bytes[1] = bits >> 8;
}

INLINE void gate_vector(RowState *s, int64_t at, int64_t count) { emit(s, gated(s, at, count), at, count); }

/* With g the gated dy and d = x - mean: sums += g, g * d and d; out = g unless it is NULL. */
INLINE void norm_sums_vector(RowState *s, int64_t at, int64_t count) {
    look_ahead(s->row.x, at);
    look_ahead(s->row.other, at);
    vec g = gated(s, at, count), centred = element(s->row.x, at, count) - coefficient(s, 0, at, count);
    tally(s, 0, g, at, count);
    tally(s, 1, g * centred, at, count);
    tally(s, 2, centred, at, count);
    if (s->row.out)
        emit(s, g, at, count);
}

/* out = gain * g + slope * (x - mean) + offset, with the coefficients mean, gain, slope, offset;
 * only gain * g where x is NULL. */
INLINE void norm_grad_vector(RowState *s, int64_t at, int64_t count) {
    vec rest = {0};
    if (s->row.x) {
        vec centred = element(s->row.x, at, count) - coefficient(s, 0, at, count);
        rest = fused(centred, coefficient(s, 2, at, count), coefficient(s, 3, at, count));
    }
    emit(s, fused(gated(s, at, count), coefficient(s, 1, at, count), rest), at, count);
}

static void prelu(const Row *row) { RUN_ROW(row, prelu_vector, 1, 0); }
static void prelu_grad(const Row *row) { RUN_ROW(row, prelu_grad_vector, 1, 1); }
static void normalize(const Row *row) { RUN_ROW(row, normalize_vector, 3, 0); }
static void norm_sums(const Row *row) { RUN_ROW(row, norm_sums_vector, 1, 3); }
static void norm_grad(const Row *row) { RUN_ROW(row, norm_grad_vector, 4, 0); }

static void rectify(const Row *row) {
    RowState state = begin_row(row, 0, 0);
    FOR_VECTORS(state.row.count, rectify_vector, &state);
}

static void gate(const Row *row) {
    RowState state = begin_row(row, 0, 0);
    FOR_VECTORS(state.row.count, gate_vector, &state);
}
