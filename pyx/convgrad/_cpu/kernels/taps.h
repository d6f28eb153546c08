/* Plain sums over a list of taps, for one channel whose pixels lie in the lanes; simd.h gives the formulas. Any
 * vectors of a tile can be picked, at the price of a load for every product. */

#define TAP_SUMS 8 /* vectors in registers at a time: enough to hide an addition's latency */

INLINE void sum_tap_vectors(const TapSums *task, int64_t first, int takes_magnitudes) {
    const int64_t vectors = least(task->vectors - first, TAP_SUMS);
    const char *cells[TAP_SUMS];
    vec sums[TAP_SUMS];
    UNROLLED for (int v = 0; v < TAP_SUMS; v++) {
        cells[v] = task->cells + task->places[first + least(v, vectors - 1)]; /* spare sums repeat the last */
        sums[v] = (vec){0};
    }
    for (int64_t tap = 0; tap < task->taps; tap++) {
        const vec weight = splat(load_real(task->weights + tap * REAL_BYTES));
        const int64_t offset = task->offsets[tap];
        UNROLLED for (int v = 0; v < TAP_SUMS; v++) {
            vec product = weight * load(cells[v] + offset);
            KEEP_IN_REGISTER(product); /* so that it is rounded before it is added, as SciPy's are on x86 */
            sums[v] += takes_magnitudes ? magnitude(product) : product;
        }
    }
    UNROLLED for (int v = 0; v < TAP_SUMS; v++) {
        if (v < vectors)
            store_some(task->sums + (first + v) * VECTOR_BYTES, sums[v], LANES, task->mode);
    }
}

static void sum_taps(const TapSums *given) {
    const TapSums task = *given;
    for (int64_t first = 0; first < task.vectors; first += TAP_SUMS) {
        if (task.takes_magnitudes)
            sum_tap_vectors(&task, first, 1);
        else
            sum_tap_vectors(&task, first, 0);
    }
}

INLINE void dot_tap_vectors(const TapDots *task, int64_t first, int64_t lanes) {
    const int64_t taps = least(task->taps - first, TAP_SUMS);
    const char *cells[TAP_SUMS];
    vec sums[TAP_SUMS];
    UNROLLED for (int t = 0; t < TAP_SUMS; t++) {
        cells[t] = task->cells + task->offsets[first + least(t, taps - 1)];
        sums[t] = (vec){0};
    }
    for (int64_t v = 0; v < task->vectors; v++) {
        const int64_t place = task->places[v];
        const vec gradient = load_some(task->dy + place, lanes);
        UNROLLED for (int t = 0; t < TAP_SUMS; t++) ADD_PRODUCT(sums[t], gradient, load_some(cells[t] + place, lanes));
    }
    UNROLLED for (int t = 0; t < TAP_SUMS; t++) {
        if (t < taps)
            ((unaligned_real *)task->sums)[first + t] += sum_lanes(sums[t]);
    }
}

static void dot_taps(const TapDots *given) {
    const TapDots task = *given;
    for (int64_t first = 0; first < task.taps; first += TAP_SUMS) {
        if (task.lanes == LANES)
            dot_tap_vectors(&task, first, LANES);
        else
            dot_tap_vectors(&task, first, task.lanes);
    }
}
