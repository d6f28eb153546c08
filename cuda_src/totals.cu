// result[i] = the sum over cuts of partials[cut][i], in double and in an order that the shape fixes.
#include "elements.cuh"

constexpr int ENTRIES = 32, SHARES = THREADS / ENTRIES;

struct Totals {
    const Real *partials;
    Number cuts, cut_step;
    Vector result;
    Number accumulate;
    Walk<1> entries; // from i to the result's own order
};

KERNEL(4) totals(ARGUMENTS Totals p) {
    auto &shares = shared_memory<double[SHARES][ENTRIES]>();
    const int lane = threadIdx.x % ENTRIES, share = threadIdx.x / ENTRIES;
    for (Index first = (Index)blockIdx.x * ENTRIES; first < p.entries.count; first += (Index)gridDim.x * ENTRIES) {
        const Index entry = first + lane;
        double sum = 0;
        for (Index cut = share; cut < p.cuts && entry < p.entries.count; cut += SHARES)
            sum += p.partials[cut * p.cut_step + entry];
        shares[share][lane] = sum;
        __syncthreads();
        if (share == 0 && entry < p.entries.count) {
            for (int other = 1; other < SHARES; other++)
                sum += shares[other][lane];
            Index place[1] = {};
            p.entries.advance(entry, place);
            p.result.write(place[0], p.accumulate ? p.result.read(place[0]) + sum : sum);
        }
        __syncthreads();
    }
}
