/* The depthwise stencil; simd.h gives its formula. A run of taps slides along the positions, so each
 * vector of the pack is loaded once per run and feeds both the output and the filter's sums. */

#define STENCIL_POSITIONS (REGISTERS == 32 ? 8 : 4)
#define STENCIL_RUN (REGISTERS == 32 ? 7 : 3)
#define STENCIL_MASKS (VECTOR_BYTES == 64) /* where a masked load costs nothing */

typedef struct {
    int positions, has_out, has_sums;
} StencilForm;

INLINE void stencil_run(const Stencil *s, StencilForm form, int length, const char *pack, int64_t weight, vec *out,
                        const vec *x, int64_t count) {
    vec weights[STENCIL_RUN], sums[STENCIL_RUN];
    UNROLLED for (int tap = 0; tap < length; tap++) {
        if (form.has_out)
            weights[tap] = load(s->weights + weight + tap * s->tap_step);
        if (form.has_sums)
            sums[tap] = load(s->sums + weight + tap * s->tap_step);
    }
    /* With the real count as its bound, Clang would reshape the loop before it is inlined, and never unroll it. */
    UNROLLED for (int at = 0; at < STENCIL_POSITIONS + STENCIL_RUN - 1; at++) {
        if (at >= form.positions + length - 1)
            continue;
        vec value = STENCIL_MASKS ? load_first(pack, count) : load(pack);
        KEEP_IN_REGISTER(value);
        pack += s->pack_step;
        __asm__("" : "+r"(pack)); /* one moving pointer, not a spilled offset per position */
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
            store(s->sums + weight + tap * s->tap_step, sums[tap]);
    }
}

/* Does the runs from `run` on that have this length, and returns the next. */
INLINE const Run *stencil_runs(const Stencil *s, StencilForm form, int length, const Run *run, const Run *end,
                               int64_t offset, int64_t weight, vec *out, const vec *x, int64_t count) {
    do {
        stencil_run(s, form, length, s->pack + run->pack + offset, weight + run->weight, out, x, count);
    } while (++run != end && run->length == length);
    return run;
}

INLINE void stencil_vector(const Stencil *s, StencilForm form, int64_t offset, int64_t weight, int64_t count) {
    vec out[STENCIL_POSITIONS], x[STENCIL_POSITIONS];
    if (s->reads_ahead)
        read_ahead_for(s->ahead, form.positions);
    else
        prefetch_for(s->ahead, form.positions);
    UNROLLED for (int p = 0; p < form.positions; p++) out[p] = x[p] = (vec){0};
    if (form.has_sums && count == LANES) {
        UNROLLED for (int p = 0; p < form.positions; p++) x[p] = load(s->x + p * s->x_step + offset);
    } else if (form.has_sums) {
        UNROLLED for (int p = 0; p < form.positions; p++) x[p] = load_first(s->x + p * s->x_step + offset, count);
    }
    for (const Run *run = s->runs, *end = run + s->run_count; run != end;) {
        if (run->length == 3)
            run = stencil_runs(s, form, 3, run, end, offset, weight, out, x, count);
#if STENCIL_RUN == 7
        else if (run->length == 7)
            run = stencil_runs(s, form, 7, run, end, offset, weight, out, x, count);
        else if (run->length == 5)
            run = stencil_runs(s, form, 5, run, end, offset, weight, out, x, count);
#endif
        else if (run->length == 2)
            run = stencil_runs(s, form, 2, run, end, offset, weight, out, x, count);
        else
            run = stencil_runs(s, form, 1, run, end, offset, weight, out, x, count);
    }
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

INLINE int64_t sized_stencil(const Stencil *given, StencilForm form) {
    const Stencil s = *given;
    int64_t weight = 0;
    for (int64_t lane = 0; lane < s.lanes; lane += LANES, weight += s.weight_step)
        stencil_vector(&s, form, lane * REAL_BYTES, weight, least(LANES, s.lanes - lane));
    return form.positions;
}

INLINE int64_t stencil_of_kind(const Stencil *s, int64_t positions, int has_out, int has_sums) {
    const int full = STENCIL_POSITIONS;
    /* Shorter stretches first, where that leaves a whole number of full ones. */
    int64_t short_tiles = (full - positions % full) % full;
    if (positions >= full && (short_tiles == 0 || short_tiles * (full - 1) > positions))
        return sized_stencil(s, (StencilForm){full, has_out, has_sums});
    if (positions >= full - 1)
        return sized_stencil(s, (StencilForm){full - 1, has_out, has_sums});
    if (full > 4 && positions >= 4)
        return sized_stencil(s, (StencilForm){4, has_out, has_sums});
    return sized_stencil(s, (StencilForm){1, has_out, has_sums});
}

/* Does one stretch of at most `positions`, and returns how many that was. */
static int64_t stencil(const Stencil *s, int64_t positions) {
    if (!s->x)
        return stencil_of_kind(s, positions, 1, 0);
    if (!s->out)
        return stencil_of_kind(s, positions, 0, 1);
    return stencil_of_kind(s, positions, 1, 1);
}
