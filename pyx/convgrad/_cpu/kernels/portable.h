/* The primitives that isa_baseline.h and isa_neon.h share, for 16-byte vectors with no masked loads or stores.
 * The including header has defined zip_low and zip_high. */

/* The first `count` lanes, from 1 to LANES; memory past them is not touched, and loads as 0. */
INLINE vec load_first(const char *from, int64_t count) {
    vec value = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            value[lane] = load_real(from + lane * REAL_BYTES);
    }
    return value;
}

/* Stores the first `count` lanes, from 1 to LANES, and touches no memory past them. */
INLINE void store_first(char *to, vec value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            ((unaligned_real *)to)[lane] = value[lane];
    }
}

/* A non-temporal store, where there is one. `to` is aligned to a vector. */
INLINE void stream(char *to, vec value) { store(to, value); }

/* Copies less than a vector. */
INLINE void copy_short(char *to, const char *from, int64_t bytes) { memcpy(to, from, bytes); }

/* Interleave the low or the high halves of two whole vectors: a0 b0 a1 b1 and so on. */
INLINE vec interleave_low(vec a, vec b) { return zip_low(a, b); }
INLINE vec interleave_high(vec a, vec b) { return zip_high(a, b); }

/* Stores the first `count` lanes in every other element. */
INLINE void store_spaced(char *to, vec value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            ((unaligned_real *)to)[2 * lane] = value[lane];
    }
}

/* max(value, bound) and min(value, bound), except that a NaN passes through. */
INLINE vec at_least(vec value, real bound) { return blend(value < bound, splat(bound), value); }
INLINE vec at_most(vec value, real bound) { return blend(value > bound, splat(bound), value); }

#if REAL_BYTES == 4
/* load_first, store_first and stream for 16-bit elements. */
INLINE halfwords load_first_halfwords(const char *from, int64_t count) {
    halfwords value = {0};
    memcpy(&value, from, HALFWORD_BYTES * count);
    return value;
}
INLINE void store_first_halfwords(char *to, halfwords value, int64_t count) {
    memcpy(to, &value, HALFWORD_BYTES * count);
}
INLINE void stream_halfwords(char *to, halfwords value) { *(unaligned_halfwords *)to = value; }
#endif
