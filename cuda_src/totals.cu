// result[entry] = the sum over terms of weights[term, entry] * partials[term, entry], in double and in an order that
// the shape fixes. A block takes 2^entry_bits entries, and its other threads share out their terms.
#include "elements.cuh"

enum { PARTIAL = 0, WEIGHT, RESULT, ARRAYS };

constexpr int AHEAD = 8; // loads that a thread has in flight

struct Totals {
    FIELDS_OF(Totals); // in arguments.py
};

KERNEL(4) totals(ARGUMENTS Totals p) {
    const int entries = 1 << (int)p.entry_bits, shares = THREADS / entries, share = threadIdx.x / entries;
    for (Index first = (Index)blockIdx.x * entries; first < p.entries.count; first += (Index)gridDim.x * entries) {
        const Index entry = first + threadIdx.x % entries;
        Index place[ARRAYS] = {};
        double sum = 0;
        if (entry < p.entries.count) {
            p.entries.advance(entry, place);
            for (Index term = share; term < p.terms.count; term += AHEAD * shares) {
                Real partials[AHEAD];
                Index at[AHEAD][RESULT];
                UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) if (term + ahead * shares < p.terms.count) {
                    at[ahead][PARTIAL] = place[PARTIAL], at[ahead][WEIGHT] = place[WEIGHT];
                    p.terms.advance(term + ahead * shares, at[ahead]);
                    partials[ahead] = p.partials[at[ahead][PARTIAL]];
                }
                UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) if (term + ahead * shares < p.terms.count) sum +=
                    p.weights.read_or(at[ahead][WEIGHT], 1) * partials[ahead];
            }
        }
        sum = add_in_tree(shared_memory<double[THREADS]>(), sum, share, shares, entries);
        if (share == 0 && entry < p.entries.count)
            p.result.write(place[RESULT], p.accumulate ? p.result.read(place[RESULT]) + sum : sum);
    }
}
