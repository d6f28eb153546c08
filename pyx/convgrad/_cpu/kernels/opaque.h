/* The Move kernels for elements of any size, whose bytes are copied as they are; simd.h gives the layout. */

/* The last vector overlaps the one before it, so only a copy of less than a vector needs a mask. */
INLINE void copy_bytes(char *to, const char *from, int64_t bytes) {
    if (bytes < VECTOR_BYTES) {
        copy_short(to, from, bytes);
        return;
    }
    for (int64_t at = 0; at < bytes - VECTOR_BYTES; at += VECTOR_BYTES)
        store(to + at, load(from + at));
    store(to + bytes - VECTOR_BYTES, load(from + bytes - VECTOR_BYTES));
}

/* Streams the whole cache lines of the destination, and copies the bytes before and after them plainly. */
INLINE void stream_bytes(char *to, const char *from, int64_t bytes) {
    int64_t head = min_int(bytes, bytes_to_line(to));
    int64_t end = head + (bytes - head) / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
    if (head)
        copy_bytes(to, from, head);
    for (int64_t at = head; at < end; at += VECTOR_BYTES)
        stream(to + at, load(from + at));
    if (end < bytes)
        copy_bytes(to + end, from + end, bytes - end);
}

INLINE void copy_spaced(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count, int64_t size) {
    UNROLL_BY(4) for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, size);
}

/* The common sizes are spelt out, so that each memcpy becomes one load and one store. */
INLINE void copy_row(char *to, int64_t to_step, const char *from, int64_t from_step, const Move *m) {
    if (m->column_step == m->itemsize && m->mode == STREAM)
        stream_bytes(to, from, m->columns * m->itemsize);
    else if (m->column_step == m->itemsize)
        copy_bytes(to, from, m->columns * m->itemsize);
    else if (m->itemsize == 1)
        copy_spaced(to, to_step, from, from_step, m->columns, 1);
    else if (m->itemsize == 2)
        copy_spaced(to, to_step, from, from_step, m->columns, 2);
    else if (m->itemsize == 8)
        copy_spaced(to, to_step, from, from_step, m->columns, 8);
    else
        copy_spaced(to, to_step, from, from_step, m->columns, m->itemsize);
}

static void load_opaque(const Move *given) {
    assert(given->itemsize > 0 && given->mode != ADD);
    const Move m = *given;
    for (int64_t r = 0; r < m.rows; r++)
        copy_row(m.packed + r * m.pitch, m.itemsize, m.tensor + r * m.row_step, m.column_step, &m);
}

static void store_opaque(const Move *given) {
    assert(given->itemsize > 0 && given->mode != ADD);
    const Move m = *given;
    for (int64_t r = 0; r < m.rows; r++)
        copy_row(m.tensor + r * m.row_step, m.column_step, m.packed + r * m.pitch, m.itemsize, &m);
}
