/* Advances a Prefetch in step with a kernel's arithmetic; simd.h draws its layout. A kernel reports its work as it
 * goes. The work earns cache lines at the Prefetch's rate, and the lines are then prefetched in small batches. */

#define ONE_LINE (1 << PREFETCH_FRACTION_BITS)

/* Tuning values. */
#define PREFETCH_BATCH 4         /* lines that must be due before any is prefetched */
#define MAX_PREFETCH_BURST 64    /* lines in one call; the rest stay due */
#define READ_AHEAD_DISTANCE 8192 /* bytes from a line that is read to one that is prefetched with it */

/* Moves on from a finished run, and returns the first line of the next. None is left once `runs` is 0. */
INLINE uintptr_t next_run(Prefetch *p) {
    p->run_end += p->run_step;
    if (--p->runs == 0 && p->later_sheets) {
        p->later_sheets--;
        p->runs = p->sheet_runs;
        p->run_end += p->sheet_gap;
    }
    return (p->run_end - p->run_bytes) & -CACHE_LINE_BYTES;
}

/* For reading, with locality 2. In L1 the next block would only push out this one's operands. */
INLINE void prefetch_to_l2(uintptr_t line) { __builtin_prefetch((const char *)line, 0, 2); }

/* Prefetches the lines that `work` vectors of products have earned. */
INLINE void prefetch_for(Prefetch *p, int64_t work) {
    const int batch_bytes = PREFETCH_BATCH * CACHE_LINE_BYTES;
    int64_t due = p->lines_due + work * p->rate;
    if (due >= PREFETCH_BATCH * ONE_LINE && p->runs) {
        uintptr_t next = p->next;
        int64_t lines = min_int(due >> PREFETCH_FRACTION_BITS, MAX_PREFETCH_BURST);
        due -= lines << PREFETCH_FRACTION_BITS;
        /* Whole batches while the run lasts, which is the usual case. */
        for (; lines >= PREFETCH_BATCH && next + batch_bytes < p->run_end;
             lines -= PREFETCH_BATCH, next += batch_bytes) {
            UNROLLED for (int line = 0; line < PREFETCH_BATCH; line++) prefetch_to_l2(next + CACHE_LINE_BYTES * line);
        }
        /* Then line by line, across the ends of runs. */
        for (; lines && p->runs; lines--) {
            prefetch_to_l2(next);
            next = next + CACHE_LINE_BYTES < p->run_end ? next + CACHE_LINE_BYTES : next_run(p);
        }
        p->next = next;
        due += lines << PREFETCH_FRACTION_BITS;
    }
    p->lines_due = due;
}

/* The same with loads, for work so light that memory never catches up and the processor drops prefetches. A load is not
 * dropped, and loads in order start the hardware's own prefetcher. The runs must be readable: it loads the last byte
 * that a run has in each line, since the line may start before the run. */
INLINE void read_ahead_for(Prefetch *p, int64_t work) {
    int64_t due = p->lines_due + work * p->rate;
    uintptr_t next = p->next;
    for (; due >= ONE_LINE && p->runs; due -= ONE_LINE) {
        (void)*(const volatile char *)min_int(next + (CACHE_LINE_BYTES - 1), p->run_end - 1);
        prefetch((const char *)next, READ_AHEAD_DISTANCE);
        next = next + CACHE_LINE_BYTES < p->run_end ? next + CACHE_LINE_BYTES : next_run(p);
    }
    p->next = next;
    p->lines_due = due;
}
