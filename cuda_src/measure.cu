// The moments of each slot of x, over each cut, for statistics.cu.
#include "moments.cuh"
#include "sweep.cuh"

struct Measurement {
    const Element *x;
    Sweep<2> sweep;
};

// Welford's update, on the distances from the thread's first value, so that a large mean does not cancel.
KERNEL(2) measure_slots(ARGUMENTS Measurement p) {
    Real count = 0, first[WIDTH] = {}, mean[WIDTH] = {}, deviations[WIDTH] = {};
    const auto visit = [&](const Index(&at)[2], auto &, auto &) {
        Real x[WIDTH];
        load_reals(p.x + at[1], x);
        const Real share = 1 / ++count;
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            first[lane] = count == 1 ? x[lane] : first[lane];
            const Real value = x[lane] - first[lane], distance = value - mean[lane];
            mean[lane] += distance * share;
            deviations[lane] += distance * (value - mean[lane]);
        }
    };
    const auto end = [&](Moments(&moments)[1][WIDTH]) {
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            moments[0][lane] = {count, (double)first[lane] + mean[lane], deviations[lane]};
            mean[lane] = deviations[lane] = 0;
        }
        count = 0;
    };
    run_sweep<1, Moments>(p.sweep, Nothing(), visit, end);
}
