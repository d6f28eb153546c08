/* Reads and writes up to one vector of a tensor, converting between its type and `real`. */

typedef enum { AS_REAL, AS_FLOAT16, AS_BFLOAT16 } Storage;

INLINE int64_t bytes_of(Storage storage) { return storage == AS_REAL ? REAL_BYTES : 2; }
INLINE int is_whole(int64_t count) { return __builtin_constant_p(count) && count == LANES; }

INLINE vec load_some(const char *from, int64_t count) { return is_whole(count) ? load(from) : load_first(from, count); }

/* STREAM falls back to a plain store for a partial or unaligned vector. */
INLINE void store_some(char *to, vec value, int64_t count, Mode mode) {
    if (mode == ADD)
        value += load_some(to, count);
    if (!is_whole(count))
        store_first(to, value, count);
    else if (mode == STREAM && is_aligned(to))
        stream(to, value);
    else
        store(to, value);
}

#if REAL_BYTES == 4
/* Rounds to nearest even into the high half of each word; a NaN stays one. */
INLINE words round_to_bfloat16(vec value) {
    words bits = (words)value;
    return (words)choose(value == value, (vec)(bits + 0x7fff + (bits >> 16 & 1)), (vec)(bits | 0x400000));
}

INLINE vec from_halves(halves value, Storage storage) {
    return storage == AS_FLOAT16 ? from_float16(value) : (vec)(widen(value) << 16);
}

INLINE halves to_halves(vec value, Storage storage) {
    return storage == AS_FLOAT16 ? to_float16(value) : narrow(round_to_bfloat16(value) >> 16);
}
#endif

INLINE vec read_tensor(const char *from, int64_t count, Storage storage) {
#if REAL_BYTES == 4
    if (storage != AS_REAL && is_whole(count))
        return from_halves(*(const unaligned_halves *)from, storage);
    if (storage != AS_REAL)
        return from_halves(load_first_halves(from, count), storage);
#endif
    (void)storage;
    return load_some(from, count);
}

/* STREAM needs `to` aligned to the bytes that a whole vector takes there. */
INLINE void write_tensor(char *to, vec value, int64_t count, Storage storage, Mode mode) {
#if REAL_BYTES == 4
    if (storage != AS_REAL) {
        if (mode == ADD)
            value += read_tensor(to, count, storage);
        if (!is_whole(count))
            store_first_halves(to, to_halves(value, storage), count);
        else if (mode == STREAM)
            stream_halves(to, to_halves(value, storage));
        else
            *(unaligned_halves *)to = to_halves(value, storage);
        return;
    }
#endif
    (void)storage;
    store_some(to, value, count, mode);
}

/* Runs `step(arguments..., offset in elements, count)` over whole vectors, then over the rest. */
#define FOR_VECTORS(total, step, ...)                                                                                  \
    do {                                                                                                               \
        int64_t at_ = 0, total_ = (total);                                                                             \
        for (; at_ + LANES <= total_; at_ += LANES)                                                                    \
            step(__VA_ARGS__, at_, LANES);                                                                             \
        if (at_ < total_)                                                                                              \
            step(__VA_ARGS__, at_, total_ - at_);                                                                      \
    } while (0)
