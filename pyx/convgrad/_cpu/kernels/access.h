/* Reads and writes up to one vector of a tensor, converting between its type and `real`.
 * In each function `count` is the number of lanes, from 1 to LANES, and no memory past them is touched. */

/* How a tensor holds its elements. It is always a constant once a function is inlined. */
typedef enum { AS_REAL, AS_FLOAT16, AS_BFLOAT16 } Storage;

INLINE int64_t bytes_of(Storage storage) { return storage == AS_REAL ? REAL_BYTES : HALFWORD_BYTES; }

/* True only if the compiler knows it, so it costs no branch. A count that varies takes the masked path. */
INLINE int is_full_vector(int64_t count) { return __builtin_constant_p(count) && count == LANES; }

INLINE vec load_some(const char *from, int64_t count) {
    return is_full_vector(count) ? load(from) : load_first(from, count);
}

/* STREAM falls back to a plain store for a partial or unaligned vector. */
INLINE void store_some(char *to, vec value, int64_t count, Mode mode) {
    if (mode == ADD)
        value += load_some(to, count);
    if (!is_full_vector(count))
        store_first(to, value, count);
    else if (mode == STREAM && is_aligned(to))
        stream(to, value);
    else
        store(to, value);
}

#if REAL_BYTES == 4
/* Rounds to nearest even into the high half of each word: adds just under half of the last place that is kept, and one
 * more if that place is odd. A NaN gets its quiet bit instead, so that its high half is a NaN too. */
INLINE words round_to_bfloat16(vec value) {
    const uint32_t just_under_half = 0x7fff, quiet_bit = 0x400000;
    words bits = (words)value;
    return (words)blend(value == value, (vec)(bits + just_under_half + (bits >> 16 & 1)), (vec)(bits | quiet_bit));
}

INLINE vec from_halfwords(halfwords value, Storage storage) {
    return storage == AS_FLOAT16 ? from_float16(value) : (vec)(widen(value) << 16);
}

INLINE halfwords to_halfwords(vec value, Storage storage) {
    return storage == AS_FLOAT16 ? to_float16(value) : narrow(round_to_bfloat16(value) >> 16);
}
#endif

INLINE vec read_tensor(const char *from, int64_t count, Storage storage) {
#if REAL_BYTES == 4
    if (storage != AS_REAL && is_full_vector(count))
        return from_halfwords(*(const unaligned_halfwords *)from, storage);
    if (storage != AS_REAL)
        return from_halfwords(load_first_halfwords(from, count), storage);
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
        if (!is_full_vector(count))
            store_first_halfwords(to, to_halfwords(value, storage), count);
        else if (mode == STREAM)
            stream_halfwords(to, to_halfwords(value, storage));
        else
            *(unaligned_halfwords *)to = to_halfwords(value, storage);
        return;
    }
#endif
    (void)storage;
    store_some(to, value, count, mode);
}

/* Calls step(arguments..., at, count) for each full vector of `total` elements, and then for the rest. `at` is the
 * index of the vector's first element. The first call's count is the constant LANES, so its inlined copy has no masks.
 */
#define FOR_VECTORS(total, step, ...)                                                                                  \
    do {                                                                                                               \
        int64_t at_ = 0, total_ = (total);                                                                             \
        for (; at_ + LANES <= total_; at_ += LANES)                                                                    \
            step(__VA_ARGS__, at_, LANES);                                                                             \
        if (at_ < total_)                                                                                              \
            step(__VA_ARGS__, at_, total_ - at_);                                                                      \
    } while (0)
