/* Transposes squares of LANES by LANES in registers. */

/* Transposes within each 16-byte quad by perfect shuffles, then the quads themselves likewise. */
INLINE void transpose(vec v[LANES]) {
    enum { QUAD = 16 / REAL_BYTES };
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

/* Turns `height` source rows of `width` into `width` destination rows of `height`. */
INLINE void transpose_square(char *to, int64_t to_step, Storage to_storage, const char *from, int64_t from_step,
                             Storage from_storage, int64_t height, int64_t width, Mode mode) {
    vec v[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        v[i] = i < height ? read_tensor(from, width, from_storage) : (vec){0};
        from += from_step;
        __asm__("" : "+r"(from)); /* one moving pointer, not a spilled offset per row */
    }
    transpose(v);
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (i < width)
            write_tensor(to, v[i], height, to_storage, mode);
        to += to_step;
        __asm__("" : "+r"(to));
    }
}
