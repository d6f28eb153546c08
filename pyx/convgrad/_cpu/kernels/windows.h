/* Moves between an image and its windows, as im2col and col2im do; simd.h gives the operands. */

INLINE void move_window_vector(char *to, const char *from, Mode mode, int64_t at, int64_t count) {
    store_some(to + at * REAL_BYTES, load_some(from + at * REAL_BYTES, count), count, mode);
}

/* The innermost loop. */
INLINE void move_window_run(char *to, const char *from, WindowLoop run, int by_vector, Mode mode) {
    if (by_vector) {
        FOR_VECTORS(run.count, move_window_vector, to, from, mode);
        return;
    }
    UNROLL_BY(1) for (int64_t i = 0; i < run.count; i++) {
        real value = load_real(from + i * run.from_step);
        unaligned_real *place = (unaligned_real *)(to + i * run.to_step);
        *place = mode == ADD ? *place + value : value;
    }
}

INLINE void move_window_loops(const WindowMove *move, int by_vector, Mode mode) {
    const WindowLoop *loops = move->loops, run = loops[4], rows = loops[3];
    for (int64_t i = 0; i < loops[0].count; i++) {
        for (int64_t j = 0; j < loops[1].count; j++) {
            for (int64_t k = 0; k < loops[2].count; k++) {
                char *to = move->to + (i * loops[0].to_step + j * loops[1].to_step + k * loops[2].to_step);
                const char *from =
                    move->from + (i * loops[0].from_step + j * loops[1].from_step + k * loops[2].from_step);
                for (int64_t row = 0; row < rows.count; row++)
                    move_window_run(to + row * rows.to_step, from + row * rows.from_step, run, by_vector, mode);
            }
        }
    }
}

/* The branches differ only in constants, so that the loops are compiled for each. */
static void move_windows(const WindowMove *move) {
    assert(move->to && move->from && move->mode != STREAM);
    const WindowLoop run = move->loops[WINDOW_LOOPS - 1];
    int by_vector = run.to_step == REAL_BYTES && run.from_step == REAL_BYTES && run.count >= MIN_VECTOR_RUN;
    if (by_vector && move->mode == ADD)
        move_window_loops(move, 1, ADD);
    else if (by_vector)
        move_window_loops(move, 1, WRITE);
    else if (move->mode == ADD)
        move_window_loops(move, 0, ADD);
    else
        move_window_loops(move, 0, WRITE);
}
