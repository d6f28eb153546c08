/* What isa_baseline.h and isa_neon.h share: 16-byte vectors with no masks. It follows their zips. */

/* The first `count` lanes, from 1 to LANES; memory past them is not touched, and loads as 0. */
INLINE vec load_first(const char *from, int64_t count) {
    vec value = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            value[lane] = load_real(from + lane * REAL_BYTES);
    }
    return value;
}

INLINE void store_first(char *to, vec value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            ((unaligned_real *)to)[lane] = value[lane];
    }
}

/* An aligned store that need not stay in the cache. */
INLINE void stream(char *to, vec value) { store(to, value); }

/* Copies less than a vector. */
INLINE void copy_short(char *to, const char *from, int64_t bytes) { memcpy(to, from, bytes); }

/* The weaves interleave the low or high halves of two whole vectors. */
INLINE vec weave_low(vec a, vec b) { return zip_low(a, b); }
INLINE vec weave_high(vec a, vec b) { return zip_high(a, b); }

/* Stores the first `count` lanes in every other element. */
INLINE void store_spaced(char *to, vec value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            ((unaligned_real *)to)[2 * lane] = value[lane];
    }
}

/* NaN passes through these two. */
INLINE vec at_least(vec value, real bound) { return choose(value < bound, splat(bound), value); }
INLINE vec at_most(vec value, real bound) { return choose(value > bound, splat(bound), value); }

#if REAL_BYTES == 4
INLINE halves load_first_halves(const char *from, int64_t count) {
    halves value = {0};
    memcpy(&value, from, 2 * count);
    return value;
}
INLINE void store_first_halves(char *to, halves value, int64_t count) { memcpy(to, &value, 2 * count); }
INLINE void stream_halves(char *to, halves value) { *(unaligned_halves *)to = value; }
#endif
