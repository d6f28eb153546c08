// The statistics of some of a channel's values.
#pragma once

#include "elements.cuh"

struct Moments {
    double count, mean, deviations; // the last is the sum of squared distances from the mean

    // After Chan, Golub and LeVeque (1979).
    INLINE void operator+=(const Moments &other) {
        if (count == 0) {
            *this = other;
        } else if (other.count > 0) {
            const double distance = other.mean - mean, share = other.count / (count + other.count);
            deviations += other.deviations + distance * distance * count * share;
            mean += distance * share;
            count += other.count;
        }
    }
};

// Of the values as they are stored. It takes two passes, since a plain sum of squares cancels when the mean is large.
INLINE Moments measure(const Real *values, int step, int count) {
    if (count <= 0)
        return {};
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
    return {(double)count, centre + shift, deviations < 0 ? 0 : deviations};
}
