// prelu:       y = x > 0 ? x : alpha * x
// prelu_grad:  dx = x > 0 ? dy : alpha * dy,  dalpha = the sum of (x > 0 ? 0 : x * dy)
// A slot is one entry of alpha. The result may be x or dy itself.
#include "sweep.cuh"

enum { X = 1, DY, RESULT, ARRAYS };

struct Prelu {
    FIELDS_OF(Prelu); // in arguments.py
};

template <bool BACKWARD> INLINE void run_prelu(const Prelu &p) {
    const auto read = [&](Index slot) { return (Real)p.alpha.read(slot); };
    const auto visit = [&](const Index(&at)[ARRAYS], const Real(&alpha)[WIDTH], Real(&dalpha)[1][WIDTH]) {
        Real x[WIDTH], values[WIDTH];
        load_reals(p.x + at[X], x);
        if (BACKWARD)
            load_reals(p.dy + at[DY], values);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            const Real value = BACKWARD ? values[lane] : x[lane];
            dalpha[0][lane] += x[lane] > 0 ? 0 : x[lane] * value;
            values[lane] = x[lane] > 0 ? value : alpha[lane] * value;
        }
        if (p.result)
            store_reals(p.result + at[RESULT], values, p.accumulate);
    };
    run_sweep<BACKWARD>(p.sweep, read, visit);
}

KERNEL(4) prelu(ARGUMENTS Prelu p) { run_prelu<false>(p); }
KERNEL(4) prelu_grad(ARGUMENTS Prelu p) { run_prelu<true>(p); }
