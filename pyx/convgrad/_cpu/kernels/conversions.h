/* Converts rows between float64 and any NumberType, with any alignment and byte order. Only the tables whose `real` is
 * float64 have these kernels. A row may be converted in place, if no store overtakes the loads. */

/* Each type's name, its C type, and the C type that a conversion passes through: the processor converts vectors of
 * small integers only by way of int32. */
#define FOR_NUMBER_TYPES(APPLY)                                                                                        \
    APPLY(NUMBER_INT8, int8_t, int32_t)                                                                                \
    APPLY(NUMBER_UINT8, uint8_t, int32_t)                                                                              \
    APPLY(NUMBER_INT16, int16_t, int32_t)                                                                              \
    APPLY(NUMBER_UINT16, uint16_t, int32_t)                                                                            \
    APPLY(NUMBER_INT32, int32_t, int32_t)                                                                              \
    APPLY(NUMBER_UINT32, uint32_t, int64_t)                                                                            \
    APPLY(NUMBER_INT64, int64_t, int64_t)                                                                              \
    APPLY(NUMBER_UINT64, uint64_t, uint64_t)                                                                           \
    APPLY(NUMBER_FLOAT32, float, float)                                                                                \
    APPLY(NUMBER_FLOAT64, double, double)

#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type))))

/* Copies one element, with its bytes reversed if `is_swapped`. */
INLINE void copy_element(void *to, const void *from, size_t bytes, int is_swapped) {
    if (!is_swapped) {
        memcpy(to, from, bytes);
        return;
    }
    UNROLLED for (size_t byte = 0; byte < bytes; byte++)((char *)to)[byte] = ((const char *)from)[bytes - 1 - byte];
}

/* One case of widen_row: whole vectors while the elements are adjacent and in the machine's order, then one by one. */
#define WIDEN_ROW(name, type, via_type)                                                                                \
    case name: {                                                                                                       \
        int64_t at = 0;                                                                                                \
        for (; step == sizeof(type) && !format.is_swapped && at + LANES <= count; at += LANES) {                       \
            VECTOR_OF(type) values;                                                                                    \
            VECTOR_OF(via_type) wider;                                                                                 \
            memcpy(&values, from + at * sizeof(type), sizeof values);                                                  \
            UNROLLED for (int lane = 0; lane < LANES; lane++) wider[lane] = values[lane];                              \
            store(to + at * REAL_BYTES, __builtin_convertvector(wider, vec));                                          \
        }                                                                                                              \
        for (; at < count; at++) {                                                                                     \
            type value;                                                                                                \
            copy_element(&value, from + at * step, sizeof value, format.is_swapped);                                   \
            ((unaligned_real *)to)[at] = value;                                                                        \
        }                                                                                                              \
        break;                                                                                                         \
    }

/* to[i] = from[i * step], where `step` is in bytes */
static void widen_row(char *to, const char *from, int64_t step, int64_t count, NumberFormat format) {
    switch (format.type) {
        FOR_NUMBER_TYPES(WIDEN_ROW)
    case NUMBER_BOOL:
        for (int64_t at = 0; at < count; at++)
            ((unaligned_real *)to)[at] = from[at * step] != 0;
    }
}

/* C leaves open what a float becomes that its integer cannot hold. Here that is the lowest integer, as on x86. */
INLINE vec in_range_or_lowest(vec value, real lowest) {
    return blend(magnitude(value) < -lowest, value, splat(lowest));
}

/* The same number modulo 2^64, within the range of int64. */
INLINE vec as_signed(vec value) { return blend(value >= 0x1p63, value - 0x1p64, value); }

/* One case of narrow_vector. A float is converted directly, and an integer by way of int32 or int64. */
#define NARROW_VECTOR(name, type, via_type)                                                                            \
    case name: {                                                                                                       \
        VECTOR_OF(type) values;                                                                                        \
        if (name == NUMBER_FLOAT32 || name == NUMBER_FLOAT64)                                                          \
            values = __builtin_convertvector(value, VECTOR_OF(type));                                                  \
        else if (sizeof(via_type) == 4)                                                                                \
            values = __builtin_convertvector(                                                                          \
                __builtin_convertvector(in_range_or_lowest(value, -0x1p31), VECTOR_OF(int32_t)), VECTOR_OF(type));     \
        else                                                                                                           \
            values = __builtin_convertvector(                                                                          \
                __builtin_convertvector(in_range_or_lowest(name == NUMBER_UINT64 ? as_signed(value) : value, -0x1p63), \
                                        lane_ints),                                                                    \
                VECTOR_OF(type));                                                                                      \
        if (is_full_vector(count) && step == sizeof(type) && !format.is_swapped)                                       \
            memcpy(to + at * step, &values, sizeof values);                                                            \
        else                                                                                                           \
            for (int64_t lane = 0; lane < count; lane++) {                                                             \
                type element = values[lane];                                                                           \
                copy_element(to + (at + lane) * step, &element, sizeof element, format.is_swapped);                    \
            }                                                                                                          \
        break;                                                                                                         \
    }

INLINE void narrow_vector(char *to, int64_t step, const char *from, NumberFormat format, int64_t at, int64_t count) {
    const vec value = load_some(from + at * REAL_BYTES, count);
    switch (format.type) {
        FOR_NUMBER_TYPES(NARROW_VECTOR)
    case NUMBER_BOOL:
        for (int64_t lane = 0; lane < count; lane++)
            to[(at + lane) * step] = (uint8_t)(int32_t)in_range_or_lowest(value, -0x1p31)[lane] != 0;
    }
}

#define NARROW_ROW(name, ...)                                                                                          \
    case name:                                                                                                         \
        FOR_VECTORS(count, narrow_vector, to, step, from, (NumberFormat){name, format.is_swapped});                    \
        break;

/* to[i * step] = from[i]. An integer loses its fraction, and keeps its low bits. */
static void narrow_row(char *to, int64_t step, const char *from, int64_t count, NumberFormat format) {
    switch (format.type) {
        FOR_NUMBER_TYPES(NARROW_ROW)
        NARROW_ROW(NUMBER_BOOL, )
    }
}

/* Replaces each sum with the nearest whole number, if that lies within |magnitudes[i]| * relative + absolute of it.
 * Otherwise a sum that should be 3, and came out as 2.9999999999999996, would be truncated to 2. */
static void snap_to_whole(char *sums, const char *magnitudes, int64_t count, double relative, double absolute) {
    assert(count % LANES == 0);
    for (int64_t at = 0; at < count * REAL_BYTES; at += VECTOR_BYTES) {
        const vec sum = load(sums + at), whole = nearest_whole(sum);
        store(sums + at,
              blend(magnitude(sum - whole) <= magnitude(load(magnitudes + at)) * relative + absolute, whole, sum));
    }
}
