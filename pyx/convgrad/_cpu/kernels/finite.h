/* Finds and replaces values that are not finite. */

/* v - v is 0 if v is finite and NaN if not, so these bits keep a NaN's exponent once they see one. */
INLINE flags taint(flags seen, vec value) { return seen | (flags)(value - value); }
INLINE int is_clean(flags seen) { return positive_bits(choose((vec)seen == 0, (vec){0}, splat(1))) == 0; }

INLINE void taint_vector(flags *seen, const char *values, int64_t at, int64_t count) {
    *seen = taint(*seen, load_some(values + at * REAL_BYTES, count));
}

static int all_finite(const char *values, int64_t count) {
    flags seen = {0};
    FOR_VECTORS(count, taint_vector, &seen, values);
    return is_clean(seen);
}

INLINE void replace_vector(char *values, const char *replacements, int64_t at, int64_t count) {
    vec value = load_some(values + at * REAL_BYTES, count);
    value = choose(value - value == 0, value, load_some(replacements + at * REAL_BYTES, count));
    store_some(values + at * REAL_BYTES, value, count, WRITE);
}

/* Replaces the values that are not finite. */
static void replace_non_finite(char *values, const char *replacements, int64_t count) {
    FOR_VECTORS(count, replace_vector, values, replacements);
}
