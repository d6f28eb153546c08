// The statistics of some of a channel's values.
#pragma once

#include "elements.cuh"

struct Moments {
    // The squared distances from the mean add up to deviations + outlying_root^2. The second holds what would overflow
    // or underflow as a square, and is 0 for ordinary data.
    double count, mean, deviations, outlying_root;

    // After Chan, Golub and LeVeque (1979).
    INLINE void operator+=(const Moments &other) {
        if (count == 0) {
            *this = other;
        } else if (other.count > 0) {
            const double distance = other.mean - mean, share = other.count / (count + other.count);
            const bool is_outlying = distance != 0 && !(fabs(distance) > 1e-140 && fabs(distance) < 1e140);
            deviations += other.deviations + (is_outlying ? 0 : distance * distance * count * share);
            if (is_outlying || other.outlying_root != 0)
                outlying_root =
                    hypot(hypot(outlying_root, other.outlying_root), is_outlying ? distance * sqrt(count * share) : 0);
            mean += distance * share;
            count += other.count;
        }
    }

    INLINE double variance(double divisor) const {
        return deviations / divisor + outlying_root / divisor * outlying_root;
    }

    // 1 / sqrt(variance + eps). Where both are 0, all values equal the mean, and a factor of 0 keeps them finite.
    INLINE double inverse_deviation(double eps) const {
        double deviation = sqrt(deviations / count + eps);
        if (outlying_root != 0)
            deviation = hypot(deviation, outlying_root / sqrt(count));
        return deviation != 0 ? 1 / deviation : 0;
    }
};

// Squares are taken of values times a power of 2, which is exact, so that they stay in the range of a Real.
constexpr Real LARGEST_FACTOR = sizeof(Real) == 4 ? 0x1p100 : 0x1p900;
constexpr Real LARGEST_SCALED = 0x1p30;

// The factor for values up to this finite magnitude.
INLINE Real factor_for(Real peak) {
    return peak * LARGEST_FACTOR > LARGEST_SCALED ? (Real)ldexp(1.0, 20 - ilogb((double)peak)) : LARGEST_FACTOR;
}

// From those of the values times `factor`.
INLINE Moments unscaled(double count, double mean, double deviations, double factor) {
    deviations = deviations < 0 ? 0 : deviations;
    if (factor > 1e-100 && factor < 1e100)
        return {count, mean / factor, deviations / factor / factor, 0};
    return {count, mean / factor, 0, sqrt(deviations) / factor};
}

// Of up to MOST values, as they are stored. It takes the mean first, since a plain sum of squares cancels when that is
// large.
template <int MOST> INLINE Moments measure(const Real *values, int step, int count) {
    if (count <= 0)
        return {};
    Real stored[MOST], peak = 0, centre = 0, drift = 0, squares = 0;
    UNROLLED for (int index = 0; index < MOST; index++) {
        stored[index] = index < count ? widen(narrow<Element>(values[index * step])) : 0;
        peak = fmax(peak, fabs(stored[index]));
    }
    const Real factor = KIND != FLOAT16 && isfinite(peak) ? factor_for(peak) : 1; // any float16's square fits a float
    UNROLLED for (int index = 0; index < MOST; index++) centre += stored[index] * factor;
    centre /= count;
    UNROLLED for (int index = 0; index < MOST; index++) {
        const Real distance = index < count ? stored[index] * factor - centre : 0;
        drift += distance;
        squares += distance * distance;
    }
    const double shift = (double)(drift / count);
    return unscaled(count, centre + shift, squares - drift * shift, factor);
}
