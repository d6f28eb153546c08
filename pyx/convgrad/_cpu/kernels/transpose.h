/* Transposes squares of LANES by LANES in registers. */

/* Transposes the square whose rows are v. Shuffles within a quad (16 bytes) are the cheap ones, so it first transposes
 * every QUAD x QUAD block by perfect shuffles, and then exchanges whole quads in the same way. For 4 lanes:
 *
 *     a0 a1 a2 a3          a0 c0 a1 c1          a0 b0 c0 d0
 *     b0 b1 b2 b3   zip    a2 c2 a3 c3   zip    a1 b1 c1 d1
 *     c0 c1 c2 c3   -->    b0 d0 b1 d1   -->    a2 b2 c2 d2
 *     d0 d1 d2 d3          b2 d2 b3 d3          a3 b3 c3 d3
 */
INLINE void transpose(vec v[LANES]) {
    enum { QUAD = 16 / REAL_BYTES }; /* lanes in a quad */
    vec next[LANES];
    UNROLLED for (int stage = 1; stage < QUAD; stage *= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            int low = i / (QUAD / 2) * QUAD + i % (QUAD / 2);
            next[2 * i] = zip_low(v[low], v[low + QUAD / 2]);
            next[2 * i + 1] = zip_high(v[low], v[low + QUAD / 2]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
#if VECTOR_BYTES > 16
    UNROLLED for (int stage = QUAD; stage < LANES; stage *= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            int even = i / QUAD * 2 * QUAD + i % QUAD;
            next[i] = even_quads(v[even], v[even + QUAD]);
            next[i + LANES / 2] = odd_quads(v[even], v[even + QUAD]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
#endif
}

/* Turns `height` source rows of `width` elements into `width` destination rows of `height`, and converts their type.
 * Both are at most LANES. The steps are the bytes from row to row. */
INLINE void transpose_square(char *to, int64_t to_step, Storage to_storage, const char *from, int64_t from_step,
                             Storage from_storage, int64_t height, int64_t width, Mode mode) {
    vec v[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        v[i] = i < height ? read_tensor(from, width, from_storage) : (vec){0};
        from += from_step;
        KEEP_MOVING(from);
    }
    transpose(v);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (i < width)
            write_tensor(to, v[i], height, to_storage, mode);
        to += to_step;
        KEEP_MOVING(to);
    }
}
