// The moments of each slot of x, over each cut, for statistics.cu.
#include "moments.cuh"
#include "sweep.cuh"

struct Measurement {
    FIELDS_OF(Measurement); // in arguments.py
};

constexpr int AHEAD = 4; // packs that a thread loads before it needs the first, to keep the memory busy

// Welford's update, on the distances from the first value, so that a large mean does not cancel.
// All are kept times a factor, which falls as larger values turn up.
struct RunningMoments {
    Real factor = LARGEST_FACTOR, first = 0, mean = 0, deviations = 0;

    INLINE void make_room_for(Real peak) {
        if (peak * factor > LARGEST_SCALED) {
            const Real smaller = factor_for(peak), fall = smaller / factor;
            factor = smaller, first *= fall, mean *= fall, deviations *= fall * fall;
        }
    }

    // `share` is 1 over the count of values, with this one.
    INLINE void add(Real x, Real share) {
        const Real value = x * factor - first, distance = value - mean;
        mean += distance * share;
        deviations += distance * (value - mean);
    }
};

KERNEL(2) measure_slots(ARGUMENTS Measurement p) {
    const auto work = [&](const Cut<2> &cut, auto &, Moments(&moments)[1][WIDTH]) {
        RunningMoments running[WIDTH];
        Real count = 0;
        for (Index turn = 0; cut.has(turn); turn += AHEAD) {
            // In place of a pack that it lacks, a thread loads its first again.
            Pack<Element, WIDTH> x[AHEAD];
            UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) {
                Index at[2];
                cut.locate(cut.has(turn + ahead) ? turn + ahead : turn, at);
                x[ahead] = load_pack<WIDTH>(p.x + at[1]);
            }
            UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
                Real peak = 0;
                UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) {
                    const Real value = widen(x[ahead].at[lane]);
                    peak = isfinite(value) ? fmax(peak, fabs(value)) : peak;
                }
                running[lane].make_room_for(peak);
                if (turn == 0)
                    running[lane].first = widen(x[0].at[lane]) * running[lane].factor;
            }
            UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) if (cut.has(turn + ahead)) {
                const Real share = 1 / ++count;
                UNROLLED for (int lane = 0; lane < WIDTH; lane++) running[lane].add(widen(x[ahead].at[lane]), share);
            }
        }
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            const RunningMoments &own = running[lane];
            if (count > 0)
                moments[0][lane] = unscaled(count, (double)own.first + own.mean, own.deviations, own.factor);
        }
    };
    for_each_cut<1, Moments>(p.sweep, Nothing(), work);
}
