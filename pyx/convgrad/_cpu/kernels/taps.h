/* Plain sums over a list of taps, for one channel whose pixels lie in the lanes; simd.h gives the formulas. Any
 * vectors of a tile can be picked, at the price of a load for every product. */

#define TAP_SUMS 8 /* vectors in registers at a time: enough to hide an addition's latency */

INLINE void sum_tap_vectors(const TapSums *args, int64_t first, int takes_magnitudes) {
    const int64_t vectors = least(args->vectors - first, TAP_SUMS);
    const char *cells[TAP_SUMS];
    vec sums[TAP_SUMS];
    UNROLLED for (int v = 0; v < TAP_SUMS; v++) {
        cells[v] = args->cells + args->places[first + least(v, vectors - 1)]; /* spare sums repeat the last */
        sums[v] = (vec){0};
    }
    for (int64_t tap = 0; tap < args->taps; tap++) {
        const vec weight = splat(load_real(args->weights + tap * REAL_BYTES));
        const int64_t offset = args->offsets[tap];
        UNROLLED for (int v = 0; v < TAP_SUMS; v++) {
            vec product = weight * load(cells[v] + offset);
            KEEP_IN_REGISTER(product); /* so that it is rounded before it is added, as SciPy's are on x86 */
            sums[v] += takes_magnitudes ? magnitude(product) : product;
        }
    }
    UNROLLED for (int v = 0; v < TAP_SUMS; v++) {
        if (v < vectors)
            store_some(args->sums + (first + v) * VECTOR_BYTES, sums[v], LANES, args->mode);
    }
}

static void sum_taps(const TapSums *given) {
    const TapSums args = *given;
    for (int64_t first = 0; first < args.vectors; first += TAP_SUMS) {
        if (args.takes_magnitudes)
            sum_tap_vectors(&args, first, 1);
        else
            sum_tap_vectors(&args, first, 0);
    }
}

INLINE void dot_tap_vectors(const TapDots *args, int64_t first, int64_t lanes) {
    const int64_t taps = least(args->taps - first, TAP_SUMS);
    const char *cells[TAP_SUMS];
    vec sums[TAP_SUMS];
    UNROLLED for (int t = 0; t < TAP_SUMS; t++) {
        cells[t] = args->cells + args->offsets[first + least(t, taps - 1)];
        sums[t] = (vec){0};
    }
    for (int64_t v = 0; v < args->vectors; v++) {
        const int64_t place = args->places[v];
        const vec gradient = load_some(args->dy + place, lanes);
        UNROLLED for (int t = 0; t < TAP_SUMS; t++) ADD_PRODUCT(sums[t], gradient, load_some(cells[t] + place, lanes));
    }
    UNROLLED for (int t = 0; t < TAP_SUMS; t++) {
        if (t < taps)
            ((unaligned_real *)args->sums)[first + t] += sum_lanes(sums[t]);
    }
}

static void dot_taps(const TapDots *given) {
    const TapDots args = *given;
    for (int64_t first = 0; first < args.taps; first += TAP_SUMS) {
        if (args.lanes == LANES)
            dot_tap_vectors(&args, first, LANES);
        else
            dot_tap_vectors(&args, first, args.lanes);
    }
}
