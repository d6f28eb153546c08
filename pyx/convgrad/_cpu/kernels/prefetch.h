/* Works through a Prefetch, which leaves.h describes, in step with a leaf's arithmetic. */

INLINE void prefetch_for(Prefetch *p, int64_t work) {
    int64_t owed = p->owed + work * p->rate;
    if (owed >= 4 << 16 && p->runs) {
        uintptr_t next = p->next, end = p->run_end;
        int64_t lines = least(owed >> 16, 64);
        owed -= lines << 16;
        /* Four at a time while the run lasts, which is the usual case. */
        for (; lines >= 4 && next + 256 < end; lines -= 4, next += 256) {
            UNROLLED for (int line = 0; line < 4; line++) __builtin_prefetch((const char *)next + 64 * line);
        }
        while (lines && next + 256 >= end) {
            __builtin_prefetch((const char *)next);
            lines--;
            next += 64;
            if (next < end)
                continue;
            if (--p->runs == 0)
                break;
            p->run_end = end += p->run_step;
            next = (end - p->run_bytes) & -64;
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
    uintptr_t next = p->next, end = p->run_end;
    int64_t lines = p->runs ? owed >> 16 : 0;
    for (; lines; lines--, owed -= 1 << 16) {
        (void)*(const volatile char *)least(next + 63, end - 1);
        prefetch((const char *)next, 8192);
        next += 64;
        if (next < end)
            continue;
        if (--p->runs == 0)
            break;
        p->run_end = end += p->run_step;
        next = (end - p->run_bytes) & -64;
    }
    p->next = next;
    p->owed = owed;
}
