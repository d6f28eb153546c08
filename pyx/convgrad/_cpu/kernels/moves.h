/* Copies between a strided tensor and a packed buffer of `real`; simd.h gives the layout. */

INLINE vec read_spaced(const char *from, int64_t step, int64_t count, Storage storage) {
    int64_t size = bytes_of(storage);
    if (step == 2 * size) {
        int64_t span = 2 * count - 1;
        if (span <= LANES)
            return even_lanes(read_tensor(from, span, storage), (vec){0});
        return even_lanes(read_tensor(from, LANES, storage), read_tensor(from + LANES * size, span - LANES, storage));
    }
    char gathered[VECTOR_BYTES] = {0};
    UNROLL_BY(1) for (int64_t i = 0; i < count; i++) memcpy(gathered + i * size, from + i * step, size);
    return read_tensor(gathered, LANES, storage);
}

INLINE void write_spaced(char *to, int64_t step, vec value, int64_t count, Storage storage, Mode mode) {
    int64_t size = bytes_of(storage);
    if (mode == ADD)
        value += read_spaced(to, step, count, storage);
    if (storage == AS_REAL && step == 2 * size) {
        store_spaced(to, value, count);
        return;
    }
    char converted[VECTOR_BYTES];
    write_tensor(converted, value, LANES, storage, WRITE);
    UNROLL_BY(1) for (int64_t i = 0; i < count; i++) memcpy(to + i * step, converted + i * size, size);
}

/* `ahead` is how far on in the tensor the loads will be in a little while. */
INLINE void load_adjacent(char *to, const char *from, int64_t ahead, Storage storage, Mode mode, int64_t at,
                          int64_t count) {
    prefetch(from + at * bytes_of(storage), ahead);
    store_some(to + at * REAL_BYTES, read_tensor(from + at * bytes_of(storage), count, storage), count, mode);
}

INLINE void load_spaced(char *to, const char *from, int64_t step, int64_t ahead, Storage storage, Mode mode, int64_t at,
                        int64_t count) {
    prefetch(from + at * step, ahead);
    prefetch(from + at * step, ahead + 64);
    store_some(to + at * REAL_BYTES, read_spaced(from + at * step, step, count, storage), count, mode);
}

INLINE void load_transposed(Move m, Storage storage, Mode mode) {
    for (int64_t c = 0; c < m.columns; c += LANES) {
        for (int64_t r = 0; r < m.rows; r += LANES) {
            char *to = m.packed + r * m.pitch + c * REAL_BYTES;
            const char *from = m.tensor + r * m.row_step + c * m.column_step;
            int64_t height = least(LANES, m.columns - c), width = least(LANES, m.rows - r);
            if (height == LANES && width == LANES && mode == WRITE)
                transpose_square(to, m.pitch, AS_REAL, from, m.column_step, storage, LANES, LANES, WRITE);
            else if (height == LANES && width == LANES / 2 && mode == WRITE)
                transpose_square(to, m.pitch, AS_REAL, from, m.column_step, storage, LANES, LANES / 2, WRITE);
            else
                transpose_square(to, m.pitch, AS_REAL, from, m.column_step, storage, height, width, mode);
        }
    }
}

/* Pixels of 3 or 4 adjacent channels, which would leave most of a square empty. A perfect shuffle doubles each
 * element's place, modulo the last, so log2(2 * LANES) of them turn that many pixels into planes, and back.
 * Moves the whole groups of that many, and leaves `m` with the rest. A load may keep only the first `planes`. */
INLINE void move_colours(Move *m, int colours, int planes, int loads, Storage storage) {
    const int64_t size = bytes_of(storage), vector = LANES * size;
    for (; m->columns >= 2 * LANES + (planes < colours); m->columns -= 2 * LANES) {
        vec v[8], next[8];
        UNROLLED for (int i = 0; i < 2 * colours; i++) {
            v[i] = loads ? read_tensor(m->tensor + i * vector, LANES, storage)
                         : load(m->packed + i / 2 * m->pitch + i % 2 * VECTOR_BYTES);
        }
        UNROLLED for (int turn = 1; turn < 2 * LANES; turn *= 2) {
            UNROLLED for (int i = 0; i < colours; i++) {
                next[loads ? 2 * i : i] = loads ? weave_low(v[i], v[i + colours]) : even_lanes(v[2 * i], v[2 * i + 1]);
                next[loads ? 2 * i + 1 : i + colours] =
                    loads ? weave_high(v[i], v[i + colours]) : odd_lanes(v[2 * i], v[2 * i + 1]);
            }
            UNROLLED for (int i = 0; i < 2 * colours; i++) v[i] = next[i];
        }
        UNROLLED for (int i = 0; i < 2 * planes; i++) {
            if (loads)
                store(m->packed + i / 2 * m->pitch + i % 2 * VECTOR_BYTES, v[i]);
            else
                write_tensor(m->tensor + i * vector, v[i], LANES, storage, WRITE);
        }
        m->tensor += 2 * colours * vector;
        m->packed += 2 * VECTOR_BYTES;
    }
}

INLINE Move after_colours(Move m, int loads, Storage storage) {
    if (m.mode != ADD && m.rows == 3 && m.column_step == 3 * m.row_step)
        move_colours(&m, 3, 3, loads, storage);
    else if (LANES > 4 && m.mode != ADD && m.rows == 4 && m.column_step == 4 * m.row_step)
        move_colours(&m, 4, 4, loads, storage);
    return m;
}

INLINE void load_rows(const Move *given, Storage storage) {
    const Move m = *given;
    int64_t size = bytes_of(storage), row_bytes = m.columns * m.column_step;
    Mode mode = m.mode == ADD ? ADD : WRITE;
    int64_t ahead = m.ahead                            ? m.ahead
                    : m.rows == 1 || row_bytes >= 2048 ? 4096
                                                       : m.row_step * (row_bytes >= 512 ? 8 : 16);
    if (m.column_step == size && mode == ADD) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, load_adjacent, m.packed + r * m.pitch, m.tensor + r * m.row_step, ahead, storage,
                        ADD);
    } else if (m.column_step == size) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, load_adjacent, m.packed + r * m.pitch, m.tensor + r * m.row_step, ahead, storage,
                        WRITE);
    } else if (m.row_step == size && m.rows > 2) {
        load_transposed(after_colours(m, 1, storage), storage, mode);
    } else if (m.column_step == 2 * size && mode == WRITE) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, load_spaced, m.packed + r * m.pitch, m.tensor + r * m.row_step, 2 * size, ahead,
                        storage, WRITE);
    } else if (storage == AS_REAL && mode == WRITE) {
        for (int64_t r = 0; r < m.rows; r++) {
            Move row = m;
            row.packed += r * m.pitch, row.tensor += r * m.row_step;
            for (int64_t at = 0; at < least(row_bytes, 1024); at += 64)
                prefetch(row.tensor, ahead + at);
            if (LANES > 4 && m.column_step == 3 * size)
                move_colours(&row, 3, 1, 1, storage);
            copy_spaced(row.packed, size, row.tensor, m.column_step, row.columns, size);
        }
    } else {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, load_spaced, m.packed + r * m.pitch, m.tensor + r * m.row_step, m.column_step, ahead,
                        storage, mode);
    }
}

INLINE void store_adjacent(char *to, const char *from, Storage storage, Mode mode, int64_t at, int64_t count) {
    write_tensor(to + at * bytes_of(storage), load_some(from + at * REAL_BYTES, count), count, storage, mode);
}

INLINE void store_strided(char *to, int64_t step, const char *from, Storage storage, Mode mode, int64_t at,
                          int64_t count) {
    write_spaced(to + at * step, step, load_some(from + at * REAL_BYTES, count), count, storage, mode);
}

/* Only whole cache lines are streamed: a line that is also written plainly would be fetched back. */
INLINE void stream_row(char *to, const char *from, int64_t count, Storage storage) {
    int64_t size = bytes_of(storage), line = 64 / size;
    int64_t head = least(count, (int64_t)(-(uintptr_t)to % 64) / size), end = head + (count - head) / line * line;
    FOR_VECTORS(head, store_adjacent, to, from, storage, WRITE);
    for (int64_t at = head; at < end; at += LANES)
        store_adjacent(to, from, storage, STREAM, at, LANES);
    FOR_VECTORS(count - end, store_adjacent, to + end * size, from + end * REAL_BYTES, storage, WRITE);
}

INLINE void store_transposed(Move m, Storage storage) {
    int64_t size = bytes_of(storage);
    int streams = m.mode == STREAM && LANES * size == 64 && m.column_step % 64 == 0;
    /* A short first square brings the rest onto line boundaries. */
    int64_t head = streams ? (int64_t)(-(uintptr_t)m.tensor % 64) / size : 0;
    for (int64_t c = 0; c < m.columns; c += LANES) {
        for (int64_t r = 0, height; r < m.rows; r += height) {
            char *to = m.tensor + r * size + c * m.column_step;
            const char *from = m.packed + r * m.pitch + c * REAL_BYTES;
            int64_t width = least(LANES, m.columns - c);
            height = least(r == 0 && head ? head : LANES, m.rows - r);
            for (int64_t i = 0; m.ahead && !streams && i < width; i++)
                prefetch(to + i * m.column_step, m.ahead);
            if (height == LANES / 2 && width == LANES && m.mode != ADD)
                transpose_square(to, m.column_step, storage, from, m.pitch, AS_REAL, LANES / 2, LANES, WRITE);
            else if (height < LANES || width < LANES || m.mode == ADD)
                transpose_square(to, m.column_step, storage, from, m.pitch, AS_REAL, height, width,
                                 m.mode == ADD ? ADD : WRITE);
            else if (streams)
                transpose_square(to, m.column_step, storage, from, m.pitch, AS_REAL, LANES, LANES, STREAM);
            else
                transpose_square(to, m.column_step, storage, from, m.pitch, AS_REAL, LANES, LANES, WRITE);
        }
    }
}

/* Two packed rows that take turns in the tensor. */
INLINE void store_woven(char *to, const char *from, int64_t pitch, Storage storage, Mode mode, int64_t at,
                        int64_t count) {
    vec a = load_some(from + at * REAL_BYTES, count), b = load_some(from + pitch + at * REAL_BYTES, count);
    to += 2 * at * bytes_of(storage);
    write_tensor(to, weave_low(a, b), least(2 * count, LANES), storage, mode);
    if (2 * count > LANES)
        write_tensor(to + LANES * bytes_of(storage), weave_high(a, b), 2 * count - LANES, storage, mode);
}

INLINE void store_rows(const Move *given, Storage storage) {
    const Move m = *given;
    int64_t size = bytes_of(storage);
    if (m.column_step == size && m.mode == STREAM) {
        for (int64_t r = 0; r < m.rows; r++)
            stream_row(m.tensor + r * m.row_step, m.packed + r * m.pitch, m.columns, storage);
    } else if (m.column_step == size && m.mode == ADD) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, store_adjacent, m.tensor + r * m.row_step, m.packed + r * m.pitch, storage, ADD);
    } else if (m.column_step == size) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, store_adjacent, m.tensor + r * m.row_step, m.packed + r * m.pitch, storage, WRITE);
    } else if (m.row_step == size && m.rows > 2) {
        store_transposed(after_colours(m, 0, storage), storage);
    } else if (m.row_step == size && m.column_step == 2 * size && m.rows == 2) {
        FOR_VECTORS(m.columns, store_woven, m.tensor, m.packed, m.pitch, storage,
                    m.mode == STREAM && storage != AS_REAL ? WRITE : m.mode);
    } else if (m.column_step == 2 * size && storage == AS_REAL && m.mode != ADD) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, store_strided, m.tensor + r * m.row_step, 2 * size, m.packed + r * m.pitch, storage,
                        WRITE);
    } else if (storage == AS_REAL && m.mode != ADD) {
        for (int64_t r = 0; r < m.rows; r++)
            copy_spaced(m.tensor + r * m.row_step, m.column_step, m.packed + r * m.pitch, size, m.columns, size);
    } else {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, store_strided, m.tensor + r * m.row_step, m.column_step, m.packed + r * m.pitch,
                        storage, m.mode);
    }
}

static void load_reals(const Move *m) { load_rows(m, AS_REAL); }
static void store_reals(const Move *m) { store_rows(m, AS_REAL); }

#if REAL_BYTES == 4
static void load_float16(const Move *m) { load_rows(m, AS_FLOAT16); }
static void store_float16(const Move *m) { store_rows(m, AS_FLOAT16); }
static void load_bfloat16(const Move *m) { load_rows(m, AS_BFLOAT16); }
static void store_bfloat16(const Move *m) { store_rows(m, AS_BFLOAT16); }

INLINE void round_vector(char *values, Storage storage, int64_t at, int64_t count) {
    char *place = values + at * REAL_BYTES;
    store_some(place, from_halves(to_halves(load_some(place, count), storage), storage), count, WRITE);
}

static void round_float16(char *values, int64_t count) { FOR_VECTORS(count, round_vector, values, AS_FLOAT16); }
static void round_bfloat16(char *values, int64_t count) { FOR_VECTORS(count, round_vector, values, AS_BFLOAT16); }
#endif
