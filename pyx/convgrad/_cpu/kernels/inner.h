/* The microkernel with the summed axis in the lanes; simd.h gives its formula and operands.
 *
 * Each accumulator of its MR x NR tile belongs to one element of C, and has a part of that element's sum in each lane.
 * The lanes are added up once, at the end. So no lane is idle however few columns C has, and both operands can be read
 * where they lie. With mr = 2 and nr = 2, a vector of a term takes 4 loads and 4 FMAs:
 *
 *                       [ vector of row 0 of B ] [ vector of row 1 of B ]
 *     [ vector of row 0 of A ]    [ acc[0][0] ]            [ acc[0][1] ]  -- add lanes -->  c[c_rows[0]][0], [1]
 *     [ vector of row 1 of A ]    [ acc[1][0] ]            [ acc[1][1] ]  -- add lanes -->  c[c_rows[1]][0], [1]
 */

/* With gemm.h's USUAL_NR, a tile leaves one register for the mask of a term's last vector. */
#define INNER_MR 6

/* Adds the upper half of the lanes to the lower until one is left, in the same order wherever the tile holds them. */
INLINE real fold_lanes(vec value) {
    typedef real quad __attribute__((vector_size(16)));
    quad part[VECTOR_BYTES / 16];
    memcpy(part, &value, sizeof value);
    UNROLLED for (int half = VECTOR_BYTES / 32; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) part[i] += part[i + half];
    }
#if REAL_BYTES == 4
    part[0] += (quad){part[0][2], part[0][3], part[0][2], part[0][3]};
#endif
    return part[0][0] + part[0][1];
}

/* acc[m][n] += a[m][at...] * b[n][at...], for `count` lanes. a[m] and b[n] point at a term's first element. */
INLINE void add_lane_products(vec acc[INNER_MR][USUAL_NR], const char *const *a, const char *const *b, int mr, int nr,
                              int64_t at, int64_t count) {
    vec b_vector[USUAL_NR];
    UNROLLED for (int n = 0; n < nr; n++) {
        b_vector[n] = load_some(b[n] + at * REAL_BYTES, count);
        KEEP_IN_REGISTER(b_vector[n]);
    }
    UNROLLED for (int m = 0; m < mr; m++) {
        vec a_vector = load_some(a[m] + at * REAL_BYTES, count);
        if (nr > 1)
            KEEP_IN_REGISTER(a_vector);
        UNROLLED for (int n = 0; n < nr; n++) ADD_PRODUCT(acc[m][n], a_vector, b_vector[n]);
    }
}

/* The whole microkernel, for an mr and nr that are constants. */
INLINE void inner_tile(const Gemm *gemm, int mr, int nr) {
    vec acc[INNER_MR][USUAL_NR];
    UNROLLED for (int m = 0; m < mr; m++) { UNROLLED for (int n = 0; n < nr; n++) acc[m][n] = (vec){0}; }

    const int64_t length = gemm->length;
    for (const Term *term = gemm->terms; term != gemm->terms + gemm->count; term++) {
        const char *a[INNER_MR], *b[USUAL_NR];
        UNROLLED for (int m = 0; m < mr; m++) a[m] = gemm->a + (gemm->a_rows[m] + term->a);
        UNROLLED for (int n = 0; n < nr; n++) b[n] = gemm->b + (n * gemm->b_step + term->b);
        prefetch_for(gemm->next_block, (length + LANES - 1) / LANES * mr * nr);
        FOR_VECTORS(length, add_lane_products, acc, a, b, mr, nr);
    }

    char *c = gemm->c;
    const int adds = gemm->mode == ADD;
    UNROLLED for (int m = 0; m < mr; m++) {
        unaligned_real *row = (unaligned_real *)(c + gemm->c_rows[m]);
        UNROLLED for (int n = 0; n < nr; n++) row[n] = fold_lanes(acc[m][n]) + (adds ? row[n] : 0);
    }
}

/* Turns mr into a constant. */
INLINE void dispatch_inner_mr(const Gemm *gemm, int mr, int nr) {
    if (mr == 1)
        inner_tile(gemm, 1, nr);
    else if (mr == 2)
        inner_tile(gemm, 2, nr);
    else if (mr == 3)
        inner_tile(gemm, 3, nr);
    else if (mr == 4)
        inner_tile(gemm, 4, nr);
    else if (mr == 5)
        inner_tile(gemm, 5, nr);
    else
        inner_tile(gemm, INNER_MR, nr);
}

static void inner_gemm(const Gemm *gemm, int mr, int nr) {
    assert(1 <= mr && mr <= INNER_MR && 1 <= nr && nr <= USUAL_NR);
    assert(gemm->a && gemm->a_rows && gemm->b && gemm->c && gemm->c_rows && gemm->terms && gemm->next_block);
    assert(gemm->count > 0 && gemm->length > 0 && gemm->mode != STREAM);
    WITH_CONSTANT_NR(nr, USUAL_NR, dispatch_inner_mr, gemm, mr);
}

static const Microkernel inner = {inner_gemm, USUAL_NR, {[USUAL_NR] = INNER_MR}, NULL, NULL};
