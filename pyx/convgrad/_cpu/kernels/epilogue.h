/* All that follows a convolution's sums, in one pass. simd.h describes the operands, an EpilogueRows.
 *
 *     out = activation((sums - MEAN) * GAIN + BIAS + added)
 *
 * Which of the steps there are is tested as it runs. It takes several vectors at a time, to pay for those tests. */

#define EPILOGUE_VECTORS 4

/* The coefficients of the vector that starts at element `at` of a row. */
INLINE vec epilogue_coefficient(const EpilogueRows *e, int which, int per_element, int64_t at, int64_t count) {
    const char *values = e->coefficients[which];
    return per_element ? load_some(values + at * REAL_BYTES, count) : splat(load_real(values));
}

/* So many adjacent vectors of `count` lanes, from element `at` of the first row on. */
INLINE void epilogue_vectors(const EpilogueRows *e, int per_element, int vectors, int64_t at, int64_t count) {
#define EACH_VECTOR UNROLLED for (int v = 0; v < EPILOGUE_VECTORS; v++) if (v < vectors)
#define OFFSET_OF_VECTOR ((at + v * LANES) * REAL_BYTES)
#define COEFFICIENT(which) epilogue_coefficient(e, which, per_element, at + v * LANES, count)
    const int32_t kind = e->activation.kind;
    vec t[EPILOGUE_VECTORS];
    EACH_VECTOR t[v] = load_some(e->sums + OFFSET_OF_VECTOR, count);
    if (e->coefficients[GAIN]) {
        EACH_VECTOR t[v] = fmadd(t[v] - COEFFICIENT(MEAN), COEFFICIENT(GAIN), COEFFICIENT(BIAS));
    } else if (e->coefficients[BIAS]) {
        EACH_VECTOR t[v] += COEFFICIENT(BIAS);
    }
    if (e->added) {
        EACH_VECTOR t[v] += load_some(e->added + OFFSET_OF_VECTOR, count);
    }
    if (kind == CONVGRAD_ACT_RELU) {
        EACH_VECTOR t[v] = relu(t[v]);
    } else if (kind == CONVGRAD_ACT_PRELU) {
        EACH_VECTOR t[v] = leaky_relu(t[v], COEFFICIENT(SLOPE));
    } else if (kind >= CONVGRAD_ACT_SILU) {
        EACH_VECTOR t[v] = smooth_activation(kind, t[v]);
    } else if (kind != CONVGRAD_ACT_NONE) {
        EACH_VECTOR t[v] = any_relu(kind, e->activation.slope, t[v]);
    }
    if (e->mode == WRITE) {
        EACH_VECTOR store_some(e->out + OFFSET_OF_VECTOR, t[v], count, WRITE);
    } else {
        EACH_VECTOR store_some(e->out + OFFSET_OF_VECTOR, t[v], count, e->mode);
    }
#undef EACH_VECTOR
#undef OFFSET_OF_VECTOR
#undef COEFFICIENT
}

/* `per_element` is the operands' own flag, as a constant. */
INLINE void epilogue_rows(EpilogueRows e, int per_element) {
    for (int64_t row = 0; row < e.rows; row++) {
        int64_t at = 0;
        for (; at + EPILOGUE_VECTORS * LANES <= e.count; at += EPILOGUE_VECTORS * LANES)
            epilogue_vectors(&e, per_element, EPILOGUE_VECTORS, at, LANES);
        for (; at + LANES <= e.count; at += LANES)
            epilogue_vectors(&e, per_element, 1, at, LANES);
        if (at < e.count)
            epilogue_vectors(&e, per_element, 1, at, e.count - at);
        e.sums += e.sums_pitch;
        e.out += e.out_pitch;
        if (e.added)
            e.added += e.added_pitch;
    }
}

static void epilogue(const EpilogueRows *given) {
    assert(given->sums && given->out && given->rows >= 0 && given->count >= 0);
    if (given->per_element)
        epilogue_rows(*given, 1);
    else
        epilogue_rows(*given, 0);
}
