// What every convolution does with a finished sum:
//
//   result = activation(sum + bias[channel]),  or with `accumulate`  result += sum + bias[channel]
//
// All of it is done in Real, and rounded once to the result's type. ACTIVATION is an ACT_* value. It is fixed when the
// kernel is compiled, so that a call pays in registers and instructions only for the activation that it has.
#pragma once

#include "activations.cuh"

struct Epilogue {
    FIELDS_OF(Epilogue); // in arguments.py

    INLINE Real bias_of(Index channel) const { return (Real)bias.read_or(channel, 0); }

    INLINE bool adds_nothing() const { return !bias.data && !accumulate; }

    // The same, if it adds nothing. The compiler can see that of this copy, and so leaves out half of a store's code.
    INLINE Epilogue activation_alone() const {
        Epilogue alone = {};
        alone.slope = slope;
        return alone;
    }

    // Stores COUNT neighbouring channels of one pixel. The caller has their biases at hand, since it needs them for
    // many pixels; they are not read unless `adds_bias`.
    template <int COUNT>
    INLINE void store(Element *first, const Real (&sums)[COUNT], const Pack<Real, COUNT> &biases,
                      bool adds_bias = true) const {
        Real values[COUNT];
        UNROLLED for (int lane = 0; lane < COUNT; lane++) values[lane] = sums[lane];
        if (adds_bias) {
            const Pack<Real, COUNT> loaded = biases; // by one instruction, where they are in shared memory
            UNROLLED for (int lane = 0; lane < COUNT; lane++) values[lane] += loaded.at[lane];
        }
        UNROLLED for (int lane = 0; lane < COUNT; lane++) values[lane] = activate(ACTIVATION, slope, values[lane]);
        store_reals(first, values, ACTIVATION == ACT_NONE && accumulate);
    }
};
