/* Works through a Prefetch, which simd.h describes, in step with a leaf's arithmetic. */

/* Moves on from a finished run, and returns the first line of the next. None is left once `runs` is 0. */
INLINE uintptr_t next_run(Prefetch *p) {
    p->run_end += p->run_step;
    if (--p->runs == 0 && p->later_sheets) {
        p->later_sheets--;
        p->runs = p->sheet_runs;
        p->run_end += p->sheet_gap;
    }
    return (p->run_end - p->run_bytes) & -64;
}

/* No further than L2: the next block would only push this one's operands out of L1. */
INLINE void prefetch_far(uintptr_t line) { __builtin_prefetch((const char *)line, 0, 2); }

INLINE void prefetch_for(Prefetch *p, int64_t work) {
    int64_t owed = p->owed + work * p->rate;
    if (owed >= 4 << 16 && p->runs) {
        uintptr_t next = p->next;
        int64_t lines = least(owed >> 16, 64);
        owed -= lines << 16;
        /* Four at a time while the run lasts, which is the usual case. */
        for (; lines >= 4 && next + 256 < p->run_end; lines -= 4, next += 256) {
            UNROLLED for (int line = 0; line < 4; line++) prefetch_far(next + 64 * line);
        }
        for (; lines && p->runs; lines--) {
            prefetch_far(next);
            next = next + 64 < p->run_end ? next + 64 : next_run(p);
        }
        p->next = next;
        owed += lines << 16;
    }
    p->owed = owed;
}

/* For work so light that memory never catches up, and prefetches are dropped: a read is not, and reads in
 * order start the processor's own prefetcher. The runs must be readable. */
INLINE void read_ahead_for(Prefetch *p, int64_t work) {
    int64_t owed = p->owed + work * p->rate;
    uintptr_t next = p->next;
    for (; owed >= 1 << 16 && p->runs; owed -= 1 << 16) {
        (void)*(const volatile char *)least(next + 63, p->run_end - 1);
        prefetch((const char *)next, 8192);
        next = next + 64 < p->run_end ? next + 64 : next_run(p);
    }
    p->next = next;
    p->owed = owed;
}
