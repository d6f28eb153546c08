// result[entry] = the sum over terms of weights[term, entry] * partials[term, entry], in double and in an order that
// the shape fixes. A block takes 2^entry_bits entries, and its other threads share out their terms.
#include "elements.cuh"

enum { PARTIAL = 0, WEIGHT, RESULT, ARRAYS };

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
            for (Index term = share; term < p.terms.count; term += shares) {
                Index at[RESULT] = {place[PARTIAL], place[WEIGHT]};
                p.terms.advance(term, at);
                sum += p.weights.read_or(at[WEIGHT], 1) * p.partials[at[PARTIAL]];
            }
        }
        sum = add_in_tree(shared_memory<double[THREADS]>(), sum, share, shares, entries);
        if (share == 0 && entry < p.entries.count)
            p.result.write(place[RESULT], p.accumulate ? p.result.read(place[RESULT]) + sum : sum);
    }
}
