/* The depthwise stencil; simd.h gives its formula and operands.
 *
 * A call keeps a tile of a few positions in registers. Each run of taps slides along the tile, so a vector of the pack
 * is loaded once per run, and feeds both the output and the filter's sums. With 4 positions and a run of 3 taps, 6
 * loads feed 12 FMAs:
 *
 *     pack:     v0  v1  v2  v3  v4  v5
 *     out[0]    w0  w1  w2
 *     out[1]        w0  w1  w2
 *     out[2]            w0  w1  w2
 *     out[3]                w0  w1  w2
 */

/* Going backward, each position takes two registers (out and x), as does each tap (weights and sums), and the pack's
 * vector takes one: 2 * 8 + 2 * 7 + 1 = 31 of 32, or 2 * 4 + 2 * 3 + 1 = 15 of 16. Without sums each takes
 * one, which leaves room for STENCIL_POSITIONS everywhere. */
#define SUMMING_POSITIONS (REGISTERS == 32 ? 8 : 4)
#define STENCIL_RUN (REGISTERS == 32 ? 7 : 3)
/* In AVX-512 a masked load costs nothing, so all loads have a mask. AVX2 has a second copy of the kernel for that. */
#define STENCIL_MASKS (VECTOR_BYTES >= 32)
#define ALWAYS_MASKS (VECTOR_BYTES == 64)

/* A call takes several tiles if each is a single vector wide, since that is too little work to pay for a call. */
#define NARROW_TILES 8
#define LONG_PIXEL_VECTORS 4

/* The constants that a copy of the kernel is compiled for. */
typedef struct {
    int positions; /* in the tile */
    int has_out;   /* it computes `out` */
    int has_sums;  /* it adds to `sums` */
    int masks;     /* it loads only the lanes that are in use */
    int is_wide;   /* it takes wide tiles as far as the lanes go */
} StencilForm;

/* Adds one run of `length` taps to the tile `out`, and to the Stencil's sums. `count` is the lanes that are in use. */
INLINE void stencil_run(const Stencil *s, StencilForm form, int length, const char *pack, int64_t weight_offset,
                        vec *out, const vec *x, int64_t count) {
    vec weights[STENCIL_RUN], sums[STENCIL_RUN];
    UNROLLED for (int tap = 0; tap < length; tap++) {
        if (form.has_out)
            weights[tap] = load(s->weights + weight_offset + tap * s->tap_step);
        if (form.has_sums)
            sums[tap] = load(s->sums + weight_offset + tap * s->tap_step);
    }
    /* With the real count as its bound, Clang would reshape the loop before it is inlined, and never unroll it. */
    UNROLLED for (int at = 0; at < STENCIL_POSITIONS + STENCIL_RUN - 1; at++) {
        if (at >= form.positions + length - 1)
            continue;
        vec value = form.masks ? load_first(pack, count) : load(pack);
        KEEP_IN_REGISTER(value);
        pack += s->pack_step;
        KEEP_MOVING(pack);
        UNROLLED for (int tap = 0; tap < length; tap++) {
            int p = at - tap;
            if (p < 0 || p >= form.positions)
                continue;
            if (form.has_out)
                ADD_PRODUCT(out[p], weights[tap], value);
            if (form.has_sums)
                ADD_PRODUCT(sums[tap], x[p], value);
        }
    }
    UNROLLED for (int tap = 0; tap < length; tap++) {
        if (form.has_sums)
            store(s->sums + weight_offset + tap * s->tap_step, sums[tap]);
    }
}

/* Does `run` and those that follow it with the same length, and returns the first that it has not done. */
INLINE const Run *stencil_runs(const Stencil *s, StencilForm form, int length, const Run *run, const Run *end,
                               int64_t offset, int64_t weight_offset, vec *out, const vec *x, int64_t count) {
    do {
        stencil_run(s, form, length, s->pack + run->pack + offset, weight_offset + run->weight, out, x, count);
    } while (++run != end && run->length == length);
    return run;
}

/* The whole filter over one tile, for the `count` lanes that start `offset` bytes into each position. */
INLINE void stencil_vector(const Stencil *s, StencilForm form, int64_t offset, int64_t weight_offset, int64_t count) {
    vec out[STENCIL_POSITIONS], x[STENCIL_POSITIONS];
    if (s->reads_ahead)
        read_ahead_for(s->next_block, form.positions);
    else
        prefetch_for(s->next_block, form.positions);

    /* Clear the accumulators, and load x. */
    UNROLLED for (int p = 0; p < form.positions; p++) out[p] = x[p] = (vec){0};
    if (form.has_sums && count == LANES) {
        UNROLLED for (int p = 0; p < form.positions; p++) x[p] = load(s->x + p * s->x_step + offset);
    } else if (form.has_sums) {
        UNROLLED for (int p = 0; p < form.positions; p++) x[p] = load_first(s->x + p * s->x_step + offset, count);
    }

    /* Add the runs, each with its length as a constant. */
    for (const Run *run = s->runs, *end = run + s->run_count; run != end;) {
        if (run->length == 3)
            run = stencil_runs(s, form, 3, run, end, offset, weight_offset, out, x, count);
#if STENCIL_RUN == 7
        else if (run->length == 7)
            run = stencil_runs(s, form, 7, run, end, offset, weight_offset, out, x, count);
        else if (run->length == 5)
            run = stencil_runs(s, form, 5, run, end, offset, weight_offset, out, x, count);
#endif
        else if (run->length == 2)
            run = stencil_runs(s, form, 2, run, end, offset, weight_offset, out, x, count);
        else
            run = stencil_runs(s, form, 1, run, end, offset, weight_offset, out, x, count);
    }

    /* Store the tile. */
    if (!form.has_out)
        return;
    char *to = s->out + offset;
    if (count == LANES && s->mode == STREAM) {
        UNROLLED for (int p = 0; p < form.positions; p++) stream(to + p * s->out_step, out[p]);
    } else if (count == LANES && s->mode == WRITE) {
        UNROLLED for (int p = 0; p < form.positions; p++) store(to + p * s->out_step, out[p]);
    } else {
        UNROLLED for (int p = 0; p < form.positions; p++) store_some(to + p * s->out_step, out[p], count, s->mode);
    }
}

/* The same for WIDE_VECTORS whole vectors at each position, without sums. Its taps share no loads, but it reads
 * whole cache lines. Long pixels crowd a few sets of L1, so a line would be gone before its second vector was read. */
INLINE void wide_tile(const Stencil *s, StencilForm form, int64_t offset) {
    vec out[WIDE_POSITIONS][WIDE_VECTORS];
    prefetch_for(s->next_block, form.positions * WIDE_VECTORS);
    UNROLLED for (int p = 0; p < form.positions; p++) {
        UNROLLED for (int v = 0; v < WIDE_VECTORS; v++) out[p][v] = (vec){0};
    }
    for (const Run *run = s->runs; run != s->runs + s->run_count; run++) {
        const char *pack = s->pack + run->pack + offset, *weights = s->weights + run->weight + offset;
        UNROLL_BY(1) for (int tap = 0; tap < run->length; tap++, pack += s->pack_step, weights += s->tap_step) {
            UNROLLED for (int v = 0; v < WIDE_VECTORS; v++) {
                vec weight = load(weights + v * VECTOR_BYTES);
                KEEP_IN_REGISTER(weight);
                UNROLLED for (int p = 0; p < form.positions; p++)
                    ADD_PRODUCT(out[p][v], weight, load(pack + p * s->pack_step + v * VECTOR_BYTES));
            }
        }
    }
    UNROLLED for (int p = 0; p < form.positions; p++) {
        UNROLLED for (int v = 0; v < WIDE_VECTORS; v++)
            store_some(s->out + p * s->out_step + offset + v * VECTOR_BYTES, out[p][v], LANES, s->mode);
    }
}

/* Computes `tiles` tiles in a row. The copy of the arguments tells the compiler that no store changes them. */
INLINE int64_t stencil_tiles(const Stencil *given, StencilForm form, int64_t tiles) {
    Stencil s = *given;
    for (int64_t tile = 0; tile < tiles; tile++) {
        int64_t lane = 0;
        for (; form.is_wide && lane + WIDE_VECTORS * LANES <= s.lanes; lane += WIDE_VECTORS * LANES)
            wide_tile(&s, form, lane * REAL_BYTES);
        for (int64_t weight_offset = lane * REAL_BYTES; lane < s.lanes; lane += LANES, weight_offset += s.weight_step)
            stencil_vector(&s, form, lane * REAL_BYTES, weight_offset, min_int(LANES, s.lanes - lane));
        s.pack += form.positions * s.pack_step;
        if (form.has_sums)
            s.x += form.positions * s.x_step;
        if (form.has_out)
            s.out += form.positions * s.out_step;
    }
    return tiles * form.positions;
}

/* The size of the next tile of a line. Tiles one short of full go first, if that leaves a whole number of full ones:
 * with tiles of 8, a line of 30 is 7 + 7 + 8 + 8, rather than 8 + 8 + 8 + 4 + 1 + 1. Returns 0 if neither fits. */
INLINE int next_tile(int64_t positions, int full) {
    int64_t short_tiles = (full - positions % full) % full;
    if (positions >= full && (short_tiles == 0 || short_tiles * (full - 1) > positions))
        return full;
    return positions >= full - 1 ? full - 1 : 0;
}

/* Turns that size into a constant. Long pixels that are read in place come from beyond the cache, and the fewer of them
 * a tile takes, the more nearly it reads them in their order. */
INLINE int64_t dispatch_positions(const Stencil *s, int64_t positions, int has_out, int has_sums, int masks) {
    const int tall = has_sums ? SUMMING_POSITIONS : STENCIL_POSITIONS, low = SUMMING_POSITIONS;
    int size = s->reads_in_place && s->lanes > LONG_PIXEL_VECTORS * LANES ? 0 : next_tile(positions, tall);
    size = size ? size : next_tile(positions, low);
    if (!has_sums && (positions == 2 || positions == 5 || positions == 6))
        size = (int)positions; /* a tile of one position would wait for each FMA in turn */
    if (size == tall) {
        int64_t tiles = !has_sums && s->lanes <= LANES ? min_int(positions / tall, NARROW_TILES) : 1;
        return stencil_tiles(s, (StencilForm){tall, has_out, has_sums, masks, 0}, tiles);
    }
    if (size == tall - 1)
        return stencil_tiles(s, (StencilForm){tall - 1, has_out, has_sums, masks, 0}, 1);
    if (low < tall && size == low - 1)
        return stencil_tiles(s, (StencilForm){low - 1, has_out, has_sums, masks, 0}, 1);
    if (!has_sums && size == 6)
        return stencil_tiles(s, (StencilForm){6, has_out, has_sums, masks, 0}, 1);
    if (!has_sums && size == 5)
        return stencil_tiles(s, (StencilForm){5, has_out, has_sums, masks, 0}, 1);
    if (!has_sums && size == 2)
        return stencil_tiles(s, (StencilForm){2, has_out, has_sums, masks, 0}, 1);
    if (tall > 4 && positions >= 4)
        return stencil_tiles(s, (StencilForm){4, has_out, has_sums, masks, 0}, 1);
    return stencil_tiles(s, (StencilForm){1, has_out, has_sums, masks, 0}, 1);
}

/* Each is a function of its own, for the same reason as the tiles in gemm.h. */
#define DEFINE_LINE(name, ...)                                                                                         \
    NOT_INLINED int64_t name(const Stencil *s, int64_t positions) {                                                    \
        return dispatch_positions(s, positions, __VA_ARGS__);                                                          \
    }
DEFINE_LINE(out_line, 1, 0, ALWAYS_MASKS)
DEFINE_LINE(sums_line, 0, 1, ALWAYS_MASKS)
DEFINE_LINE(both_line, 1, 1, ALWAYS_MASKS)
DEFINE_LINE(masked_out_line, 1, 0, 1)
DEFINE_LINE(masked_sums_line, 0, 1, 1)
DEFINE_LINE(masked_both_line, 1, 1, 1)

/* What the wide tiles leave of a pixel is little, so it always takes masks if the processor has them. */
NOT_INLINED int64_t wide_line(const Stencil *s, int64_t positions) {
    if (positions == 1)
        return stencil_tiles(s, (StencilForm){1, 1, 0, STENCIL_MASKS, 1}, 1);
    if (positions == 2 || positions == WIDE_POSITIONS + 1)
        return stencil_tiles(s, (StencilForm){2, 1, 0, STENCIL_MASKS, 1}, 1);
    return stencil_tiles(s, (StencilForm){WIDE_POSITIONS, 1, 0, STENCIL_MASKS, 1}, 1);
}

/* Computes the first tiles of a line that has `positions` left, and returns how many positions those had. */
static int64_t stencil(const Stencil *s, int64_t positions) {
    assert(positions > 0 && s->lanes >= 0 && s->run_count >= 0);
    assert(s->pack && s->next_block && (s->out || s->x));
    assert((!s->out || s->weights) && (!s->x || s->sums));
    assert(!s->takes_wide_tiles || (!s->x && s->weight_step == VECTOR_BYTES));
    assert(s->run_count == 0 || (1 <= s->runs[0].length && s->runs[0].length <= STENCIL_RUN));
    assert(!s->out || s->mode != STREAM || s->lanes < LANES || is_aligned(s->out));
    if (s->takes_wide_tiles)
        return wide_line(s, positions);
    if (STENCIL_MASKS && !ALWAYS_MASKS && s->reads_in_place && s->lanes % LANES)
        return (!s->x ? masked_out_line : !s->out ? masked_sums_line : masked_both_line)(s, positions);
    return (!s->x ? out_line : !s->out ? sums_line : both_line)(s, positions);
}
