// dbias[c] = the sum of dy over all but the channel axis.
#include "sweep.cuh"

struct BiasGrad {
    FIELDS_OF(BiasGrad); // in arguments.py
};

KERNEL(4) bias_grad(ARGUMENTS BiasGrad p) {
    const auto visit = [&](const Index(&at)[2], auto &, Real(&sums)[1][WIDTH]) {
        Real dy[WIDTH];
        load_reals(p.dy + at[1], dy);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) sums[0][lane] += dy[lane];
    };
    run_sweep<1>(p.sweep, Nothing(), visit);
}
