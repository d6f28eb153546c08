// The statistics of one channel over one tile.
#pragma once

#include "elements.cuh"

struct alignas(16) Moments {
    double mean, deviations; // the latter is the sum of squared distances from the mean
};

// Of the values as they are stored. It takes two passes, since a plain sum of squares cancels when the mean is large.
INLINE Moments measure(const Real *values, int step, int count) {
    const auto stored = [&](int index) { return widen(narrow<Element>(values[index * step])); };
    Real centre = 0, drift = 0, squares = 0;
    for (int index = 0; index < count; index++)
        centre += stored(index);
    centre /= count;
    for (int index = 0; index < count; index++) {
        const Real distance = stored(index) - centre;
        drift += distance;
        squares += distance * distance;
    }
    const double shift = (double)(drift / count), deviations = squares - drift * shift;
    return {centre + shift, deviations < 0 ? 0 : deviations};
}
