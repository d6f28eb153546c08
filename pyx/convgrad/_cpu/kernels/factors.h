/* Reads and packs a Factor, which simd.h describes, a vector at a time. */

#define CACHE_LINE_REALS (CACHE_LINE_BYTES / REAL_BYTES)

/* Calls function(arguments..., first, count, step) for each streak of a table of offsets; see streak_length. The usual
 * streaks get copies of their own, with constants. */
#define FOR_STREAKS(offsets, total, function, ...)                                                                     \
    for (int64_t first_ = 0, count_; first_ < (total); first_ += count_) {                                             \
        count_ = streak_length((offsets) + first_, min_int((total) - first_, LANES));                                  \
        const int64_t step_ = count_ > 1 ? (offsets)[first_ + 1] - (offsets)[first_] : REAL_BYTES;                     \
        if (step_ == REAL_BYTES && count_ == LANES)                                                                    \
            function(__VA_ARGS__, first_, LANES, REAL_BYTES);                                                          \
        else if (step_ == REAL_BYTES)                                                                                  \
            function(__VA_ARGS__, first_, count_, REAL_BYTES);                                                         \
        else if (step_ == 2 * REAL_BYTES)                                                                              \
            function(__VA_ARGS__, first_, count_, 2 * REAL_BYTES);                                                     \
        else                                                                                                           \
            function(__VA_ARGS__, first_, count_, step_);                                                              \
    }

/* Lanes past `count` are 0. */
INLINE vec read_streak(const char *from, int64_t count, int64_t step) {
    return step == REAL_BYTES ? load_some(from, count) : read_spaced(from, step, count, AS_REAL);
}

INLINE int are_adjacent(const int64_t *offsets, int64_t count) { return even_step(offsets, count) == REAL_BYTES; }

/* For its first CACHE_LINE_REALS lines, which are adjacent. Taking them together fetches each cache line once. */
INLINE void copy_cache_lines(char *panel, int64_t pitch, lane_ints *seen, Factor factor) {
    const char *from = factor.data + factor.lines[0];
    for (int64_t term = 0; term < factor.term_count; term++, panel += pitch) {
        const char *row = from + factor.terms[term];
        UNROLLED for (int at = 0; at < CACHE_LINE_BYTES; at += VECTOR_BYTES) {
            vec value = load(row + at);
            *seen = note_non_finite(*seen, value);
            store(panel + at, value);
        }
    }
}

INLINE void copy_streak(char *panel, int64_t pitch, lane_ints *seen, Factor factor, int64_t first, int64_t count,
                        int64_t step) {
    const char *from = factor.data + factor.lines[first];
    for (int64_t term = 0; term < factor.term_count; term++) {
        vec value = read_streak(from + factor.terms[term], count, step);
        *seen = note_non_finite(*seen, value);
        store_some(panel + term * pitch + first * REAL_BYTES, value, count, WRITE);
    }
}

/* The last line is repeated to fill its vector. */
INLINE void transpose_streak(char *panel, int64_t pitch, lane_ints *seen, Factor factor, int64_t first, int64_t count,
                             int64_t step) {
    const char *from = factor.data + factor.terms[first];
    for (int64_t line = 0; line < factor.line_count; line += LANES) {
        vec square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            square[i] = read_streak(from + factor.lines[min_int(line + i, factor.line_count - 1)], count, step);
            *seen = note_non_finite(*seen, square[i]);
        }
        transpose(square);
        char *to = panel + first * pitch + line * REAL_BYTES;
        UNROLLED for (int i = 0; i < LANES; i++, to += pitch) {
            KEEP_MOVING(to);
            if (i < count)
                store(to, square[i]);
        }
    }
}

/* panel[term][line] = the factor, with each row padded to whole vectors. Returns whether all its values are finite. */
static int pack_finite(char *panel, const Factor *given) {
    Factor factor = *given;
    const int64_t pitch = (factor.line_count + LANES - 1) / LANES * VECTOR_BYTES;
    lane_ints seen = {0};
    if (factor.is_read_along_terms) {
        FOR_STREAKS(factor.terms, factor.term_count, transpose_streak, panel, pitch, &seen, factor);
        return saw_only_finite(seen);
    }
    for (int64_t term = 1; factor.line_count % LANES && term <= factor.term_count; term++)
        store(panel + term * pitch - VECTOR_BYTES, (vec){0}); /* stale subnormal numbers would be slow */
    while (factor.line_count >= CACHE_LINE_REALS && are_adjacent(factor.lines, CACHE_LINE_REALS)) {
        copy_cache_lines(panel, pitch, &seen, factor);
        panel += CACHE_LINE_BYTES, factor.lines += CACHE_LINE_REALS, factor.line_count -= CACHE_LINE_REALS;
    }
    FOR_STREAKS(factor.lines, factor.line_count, copy_streak, panel, pitch, &seen, factor);
    return saw_only_finite(seen);
}
