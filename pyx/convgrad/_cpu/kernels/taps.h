/* Direct sums over a list of taps, for one channel whose pixels lie in the lanes; simd.h gives the formulas.
 * Unlike the stencil, they can take any vectors of a tile and any taps, at the price of a load for every product. */

#define TAP_ACCUMULATORS 8 /* vectors in registers at a time: enough to hide an addition's latency */

/* Computes up to TAP_ACCUMULATORS vectors of sums, from vector `first` on. */
INLINE void sum_tap_vectors(const TapSums *args, int64_t first, int takes_magnitudes) {
    const int64_t vectors = min_int(args->vectors - first, TAP_ACCUMULATORS);
    const char *cells[TAP_ACCUMULATORS];
    vec sums[TAP_ACCUMULATORS];
    UNROLLED for (int v = 0; v < TAP_ACCUMULATORS; v++) {
        cells[v] = args->cells + args->places[first + min_int(v, vectors - 1)]; /* spare sums repeat the last */
        sums[v] = (vec){0};
    }
    for (int64_t tap = 0; tap < args->taps; tap++) {
        const vec weight = splat(load_real(args->weights + tap * REAL_BYTES));
        const int64_t offset = args->offsets[tap];
        UNROLLED for (int v = 0; v < TAP_ACCUMULATORS; v++) {
            vec product = weight * load(cells[v] + offset);
            KEEP_IN_REGISTER(product); /* so that it is rounded before it is added, as SciPy's are on x86 */
            sums[v] += takes_magnitudes ? magnitude(product) : product;
        }
    }
    UNROLLED for (int v = 0; v < TAP_ACCUMULATORS; v++) {
        if (v < vectors)
            store_some(args->sums + (first + v) * VECTOR_BYTES, sums[v], LANES, args->mode);
    }
}

static void sum_taps(const TapSums *given) {
    assert(given->sums && given->cells && given->vectors >= 0 && given->taps >= 0);
    const TapSums args = *given;
    for (int64_t first = 0; first < args.vectors; first += TAP_ACCUMULATORS) {
        if (args.takes_magnitudes)
            sum_tap_vectors(&args, first, 1);
        else
            sum_tap_vectors(&args, first, 0);
    }
}

/* Adds to the sums of up to TAP_ACCUMULATORS taps, from tap `first` on. Spare accumulators repeat the last tap. */
INLINE void dot_tap_vectors(const TapDots *args, int64_t first, int64_t lanes) {
    const int64_t taps = min_int(args->taps - first, TAP_ACCUMULATORS);
    const char *cells[TAP_ACCUMULATORS];
    vec sums[TAP_ACCUMULATORS];
    UNROLLED for (int t = 0; t < TAP_ACCUMULATORS; t++) {
        cells[t] = args->cells + args->offsets[first + min_int(t, taps - 1)];
        sums[t] = (vec){0};
    }
    for (int64_t v = 0; v < args->vectors; v++) {
        const int64_t place = args->places[v];
        const vec gradient = load_some(args->dy + place, lanes);
        UNROLLED for (int t = 0; t < TAP_ACCUMULATORS; t++)
            ADD_PRODUCT(sums[t], gradient, load_some(cells[t] + place, lanes));
    }
    UNROLLED for (int t = 0; t < TAP_ACCUMULATORS; t++) {
        if (t < taps)
            ((unaligned_real *)args->sums)[first + t] += sum_lanes(sums[t]);
    }
}

static void dot_taps(const TapDots *given) {
    assert(given->sums && given->cells && given->dy && given->lanes <= LANES);
    const TapDots args = *given;
    for (int64_t first = 0; first < args.taps; first += TAP_ACCUMULATORS) {
        if (args.lanes == LANES)
            dot_tap_vectors(&args, first, LANES);
        else
            dot_tap_vectors(&args, first, args.lanes);
    }
}
