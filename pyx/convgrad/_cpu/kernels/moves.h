/* The Move kernels, which copy between a strided tensor and a packed buffer of reals; simd.h gives the layout.
 * load_rows and store_rows pick a method from the tensor's steps:
 *
 *     its columns are adjacent                 vector by vector
 *     its rows are adjacent                    by transposing squares, or by shuffles if there are just 3 or 4 rows
 *     its columns are every other element      by shuffles
 *     anything else                            element by element
 */

/* Tuning values: how far ahead load_rows prefetches if its caller does not say. A long row is prefetched further along
 * itself, and a shorter one some rows further on. */
#define LONG_ROW_BYTES 2048
#define LONG_ROW_AHEAD_BYTES 4096
#define MEDIUM_ROW_BYTES 512
#define MEDIUM_ROWS_AHEAD 8
#define SHORT_ROWS_AHEAD 16
#define SPACED_ROW_PREFETCH_BYTES 1024 /* of a row that is copied element by element, only this much is prefetched */

#define MAX_COLOURS 4 /* the most interleaved channels that move_colours takes */

/* Reads `count` elements that lie `step` bytes apart, and no memory past the last. */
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

/* The reverse, which leaves the elements in between as they are. */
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

/* `ahead` is the distance in bytes from what is read to what is prefetched. */
INLINE void load_adjacent(char *to, const char *from, int64_t ahead, Storage storage, Mode mode, int64_t at,
                          int64_t count) {
    prefetch(from + at * bytes_of(storage), ahead);
    store_some(to + at * REAL_BYTES, read_tensor(from + at * bytes_of(storage), count, storage), count, mode);
}

INLINE void load_spaced(char *to, const char *from, int64_t step, int64_t ahead, Storage storage, Mode mode, int64_t at,
                        int64_t count) {
    prefetch(from + at * step, ahead);
    prefetch(from + at * step, ahead + CACHE_LINE_BYTES);
    store_some(to + at * REAL_BYTES, read_spaced(from + at * step, step, count, storage), count, mode);
}

/* For a tensor whose rows are adjacent. Full and half squares get copies of their own, with constant sizes. */
INLINE void load_transposed(Move m, Storage storage, Mode mode) {
    for (int64_t c = 0; c < m.columns; c += LANES) {
        for (int64_t r = 0; r < m.rows; r += LANES) {
            char *to = m.packed + r * m.pitch + c * REAL_BYTES;
            const char *from = m.tensor + r * m.row_step + c * m.column_step;
            int64_t height = min_int(LANES, m.columns - c), width = min_int(LANES, m.rows - r);
            if (height == LANES && width == LANES && mode == WRITE)
                transpose_square(to, m.pitch, AS_REAL, from, m.column_step, storage, LANES, LANES, WRITE);
            else if (height == LANES && width == LANES / 2 && mode == WRITE)
                transpose_square(to, m.pitch, AS_REAL, from, m.column_step, storage, LANES, LANES / 2, WRITE);
            else
                transpose_square(to, m.pitch, AS_REAL, from, m.column_step, storage, height, width, mode);
        }
    }
}

/* Moves pixels of 3 or 4 adjacent channels, which would leave most of a square empty, to or from planes:
 *
 *     tensor  r0 g0 b0 r1 g1 b1 ...   <->   packed rows  r0 r1 ...  /  g0 g1 ...  /  b0 b1 ...
 *
 * A perfect shuffle of n elements doubles each one's index, modulo n - 1. So log2(2 * LANES) of them turn a group of
 * 2 * LANES pixels into planes, and as many inverse shuffles turn it back.
 *
 * Moves the whole groups, and changes `m` to describe the rest. A load may keep only the first `planes` channels. The
 * others need not exist after the last pixel, so that pixel is then always left to the caller. */
INLINE void move_colours(Move *m, int colours, int planes, int is_load, Storage storage) {
    const int64_t size = bytes_of(storage), tensor_vector_bytes = LANES * size;
    for (; m->columns >= 2 * LANES + (planes < colours); m->columns -= 2 * LANES) {
        vec v[2 * MAX_COLOURS], next[2 * MAX_COLOURS];
        UNROLLED for (int i = 0; i < 2 * colours; i++) {
            v[i] = is_load ? read_tensor(m->tensor + i * tensor_vector_bytes, LANES, storage)
                           : load(m->packed + i / 2 * m->pitch + i % 2 * VECTOR_BYTES);
        }
        UNROLLED for (int span = 1; span < 2 * LANES; span *= 2) {
            UNROLLED for (int i = 0; i < colours; i++) {
                next[is_load ? 2 * i : i] =
                    is_load ? interleave_low(v[i], v[i + colours]) : even_lanes(v[2 * i], v[2 * i + 1]);
                next[is_load ? 2 * i + 1 : i + colours] =
                    is_load ? interleave_high(v[i], v[i + colours]) : odd_lanes(v[2 * i], v[2 * i + 1]);
            }
            UNROLLED for (int i = 0; i < 2 * colours; i++) v[i] = next[i];
        }
        UNROLLED for (int i = 0; i < 2 * planes; i++) {
            if (is_load)
                store(m->packed + i / 2 * m->pitch + i % 2 * VECTOR_BYTES, v[i]);
            else
                write_tensor(m->tensor + i * tensor_vector_bytes, v[i], LANES, storage, WRITE);
        }
        m->tensor += 2 * colours * tensor_vector_bytes;
        m->packed += 2 * VECTOR_BYTES;
    }
}

/* Applies move_colours if the tensor suits it, and returns what is left. With 4 lanes, 4 channels fill a square. */
INLINE Move move_any_colours(Move m, int is_load, Storage storage) {
    if (m.mode != ADD && m.rows == 3 && m.column_step == 3 * m.row_step)
        move_colours(&m, 3, 3, is_load, storage);
    else if (LANES > 4 && m.mode != ADD && m.rows == 4 && m.column_step == 4 * m.row_step)
        move_colours(&m, 4, 4, is_load, storage);
    return m;
}

/* tensor -> packed. Branches that differ only in a constant are there so that each loop is compiled for it. */
INLINE void load_rows(const Move *given, Storage storage) {
    assert(given->packed && given->tensor && given->rows >= 0 && given->columns >= 0);
    const Move m = *given;
    int64_t size = bytes_of(storage), row_bytes = m.columns * m.column_step;
    Mode mode = m.mode == ADD ? ADD : WRITE;
    int64_t ahead = m.ahead ? m.ahead
                    : m.rows == 1 || row_bytes >= LONG_ROW_BYTES
                        ? LONG_ROW_AHEAD_BYTES
                        : m.row_step * (row_bytes >= MEDIUM_ROW_BYTES ? MEDIUM_ROWS_AHEAD : SHORT_ROWS_AHEAD);
    if (m.column_step == size && mode == ADD) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, load_adjacent, m.packed + r * m.pitch, m.tensor + r * m.row_step, ahead, storage,
                        ADD);
    } else if (m.column_step == size && m.columns >= LANES) { /* the last vector overlaps, and needs no mask */
        for (int64_t r = 0; r < m.rows; r++) {
            char *to = m.packed + r * m.pitch;
            const char *from = m.tensor + r * m.row_step;
            for (int64_t at = 0; at < m.columns - LANES; at += LANES)
                load_adjacent(to, from, ahead, storage, WRITE, at, LANES);
            load_adjacent(to, from, ahead, storage, WRITE, m.columns - LANES, LANES);
        }
    } else if (m.column_step == size && m.columns == LANES / 2) {
        for (int64_t r = 0; r < m.rows; r++)
            load_adjacent(m.packed + r * m.pitch, m.tensor + r * m.row_step, ahead, storage, WRITE, 0, LANES / 2);
    } else if (m.column_step == size) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, load_adjacent, m.packed + r * m.pitch, m.tensor + r * m.row_step, ahead, storage,
                        WRITE);
    } else if (m.row_step == size && m.rows > 2) {
        load_transposed(move_any_colours(m, 1, storage), storage, mode);
    } else if (m.column_step == 2 * size && mode == WRITE) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, load_spaced, m.packed + r * m.pitch, m.tensor + r * m.row_step, 2 * size, ahead,
                        storage, WRITE);
    } else if (storage == AS_REAL && mode == WRITE) {
        for (int64_t r = 0; r < m.rows; r++) {
            Move row = m;
            row.packed += r * m.pitch, row.tensor += r * m.row_step;
            for (int64_t at = 0; at < min_int(row_bytes, SPACED_ROW_PREFETCH_BYTES); at += CACHE_LINE_BYTES)
                prefetch(row.tensor, ahead + at);
            if (LANES > 4 && m.column_step == 3 * size) /* one channel of three */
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
    int64_t size = bytes_of(storage), line = CACHE_LINE_BYTES / size;
    int64_t head = min_int(count, bytes_to_line(to) / size), end = head + (count - head) / line * line;
    FOR_VECTORS(head, store_adjacent, to, from, storage, WRITE);
    for (int64_t at = head; at < end; at += LANES)
        store_adjacent(to, from, storage, STREAM, at, LANES);
    FOR_VECTORS(count - end, store_adjacent, to + end * size, from + end * REAL_BYTES, storage, WRITE);
}

/* For a tensor whose rows are adjacent. It streams only if each row of a square is exactly one cache line. */
INLINE void store_transposed(Move m, Storage storage) {
    int64_t size = bytes_of(storage);
    int streams = m.mode == STREAM && LANES * size == CACHE_LINE_BYTES && m.column_step % CACHE_LINE_BYTES == 0;
    /* A short first square brings the rest onto line boundaries. */
    int64_t head = streams ? bytes_to_line(m.tensor) / size : 0;
    for (int64_t c = 0; c < m.columns; c += LANES) {
        for (int64_t r = 0, height; r < m.rows; r += height) {
            char *to = m.tensor + r * size + c * m.column_step;
            const char *from = m.packed + r * m.pitch + c * REAL_BYTES;
            int64_t width = min_int(LANES, m.columns - c);
            height = min_int(r == 0 && head ? head : LANES, m.rows - r);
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

/* Two packed rows whose elements alternate in the tensor. */
INLINE void store_interleaved(char *to, const char *from, int64_t pitch, Storage storage, Mode mode, int64_t at,
                              int64_t count) {
    vec a = load_some(from + at * REAL_BYTES, count), b = load_some(from + pitch + at * REAL_BYTES, count);
    to += 2 * at * bytes_of(storage);
    write_tensor(to, interleave_low(a, b), min_int(2 * count, LANES), storage, mode);
    if (2 * count > LANES)
        write_tensor(to + LANES * bytes_of(storage), interleave_high(a, b), 2 * count - LANES, storage, mode);
}

/* packed -> tensor */
INLINE void store_rows(const Move *given, Storage storage) {
    assert(given->packed && given->tensor && given->rows >= 0 && given->columns >= 0);
    const Move m = *given;
    int64_t size = bytes_of(storage);
    if (m.column_step == size && m.mode == STREAM) {
        for (int64_t r = 0; r < m.rows; r++)
            stream_row(m.tensor + r * m.row_step, m.packed + r * m.pitch, m.columns, storage);
    } else if (m.column_step == size && m.mode == ADD) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, store_adjacent, m.tensor + r * m.row_step, m.packed + r * m.pitch, storage, ADD);
    } else if (m.column_step == size && storage == AS_REAL && m.columns >= LANES) { /* which needs no mask */
        for (int64_t r = 0; r < m.rows; r++)
            copy_bytes(m.tensor + r * m.row_step, m.packed + r * m.pitch, m.columns * size);
    } else if (m.column_step == size) {
        for (int64_t r = 0; r < m.rows; r++)
            FOR_VECTORS(m.columns, store_adjacent, m.tensor + r * m.row_step, m.packed + r * m.pitch, storage, WRITE);
    } else if (m.row_step == size && m.rows > 2) {
        store_transposed(move_any_colours(m, 0, storage), storage);
    } else if (m.row_step == size && m.column_step == 2 * size && m.rows == 2) {
        FOR_VECTORS(m.columns, store_interleaved, m.tensor, m.packed, m.pitch, storage,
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
    store_some(place, from_halfwords(to_halfwords(load_some(place, count), storage), storage), count, WRITE);
}

static void round_float16(char *values, int64_t count) { FOR_VECTORS(count, round_vector, values, AS_FLOAT16); }
static void round_bfloat16(char *values, int64_t count) { FOR_VECTORS(count, round_vector, values, AS_BFLOAT16); }
#endif
