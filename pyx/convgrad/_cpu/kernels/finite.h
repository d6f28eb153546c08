/* Finds and replaces values that are not finite. */

/* v - v is 0 if v is finite, and NaN if not. So `seen`, which starts as 0, is a NaN in each lane that has met either an
 * Inf or a NaN. It takes two instructions and no branch. */
INLINE lane_ints note_non_finite(lane_ints seen, vec value) { return seen | (lane_ints)(value - value); }
INLINE int saw_only_finite(lane_ints seen) { return positive_bits(blend((vec)seen == 0, (vec){0}, splat(1))) == 0; }

INLINE void note_vector(lane_ints *seen, const char *values, int64_t at, int64_t count) {
    *seen = note_non_finite(*seen, load_some(values + at * REAL_BYTES, count));
}

static int all_finite(const char *values, int64_t count) {
    lane_ints seen = {0};
    FOR_VECTORS(count, note_vector, &seen, values);
    return saw_only_finite(seen);
}

INLINE void replace_vector(char *values, const char *replacements, int64_t at, int64_t count) {
    vec value = load_some(values + at * REAL_BYTES, count);
    value = blend(value - value == 0, value, load_some(replacements + at * REAL_BYTES, count));
    store_some(values + at * REAL_BYTES, value, count, WRITE);
}

/* values[i] = replacements[i] wherever values[i] is Inf or NaN */
static void replace_non_finite(char *values, const char *replacements, int64_t count) {
    FOR_VECTORS(count, replace_vector, values, replacements);
}
