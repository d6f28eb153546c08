// The moments of each slot of x, over each cut, for statistics.cu.
#include "moments.cuh"
#include "sweep.cuh"

struct Measurement {
    const Element *x;
    Sweep<2> sweep;
};

// Welford's update, on the distances from the thread's first value, so that a large mean does not cancel.
// All are kept times a factor, which falls as larger values turn up.
KERNEL(2) measure_slots(ARGUMENTS Measurement p) {
    Real count = 0, factor[WIDTH] = {}, first[WIDTH] = {}, mean[WIDTH] = {}, deviations[WIDTH] = {};
    const auto visit = [&](const Index(&at)[2], auto &, auto &) {
        Real x[WIDTH];
        load_reals(p.x + at[1], x);
        const Real share = 1 / ++count;
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            factor[lane] = count == 1 ? LARGEST_FACTOR : factor[lane];
            if (fabs(x[lane]) * factor[lane] > LARGEST_SCALED && isfinite(x[lane])) {
                const Real smaller = factor_for(fabs(x[lane])), fall = smaller / factor[lane];
                factor[lane] = smaller, first[lane] *= fall, mean[lane] *= fall, deviations[lane] *= fall * fall;
            }
            first[lane] = count == 1 ? x[lane] * factor[lane] : first[lane];
            const Real value = x[lane] * factor[lane] - first[lane], distance = value - mean[lane];
            mean[lane] += distance * share;
            deviations[lane] += distance * (value - mean[lane]);
        }
    };
    const auto end = [&](Moments(&moments)[1][WIDTH]) {
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            moments[0][lane] =
                count ? unscaled(count, (double)first[lane] + mean[lane], deviations[lane], factor[lane]) : Moments{};
            mean[lane] = deviations[lane] = 0;
        }
        count = 0;
    };
    run_sweep<1, Moments>(p.sweep, Nothing(), visit, end);
}
