// Which taps reach a position of a strided convolution's input: those with tap * dilation = position + lead, modulo the
// stride. They are `tap_period` apart, and each meets the output dilation / common before that of the one before.
#pragma once

#include "indices.cuh"

struct Phase {
    Index first, first_tap, origin, taps; // the position; and the output that the first tap meets
};

struct Phases {
    FIELDS_OF(Phases); // in arguments.py

    INLINE Phase of(Index first) const {
        Index wanted = first + lead;
        if (common.split(wanted) != 0)
            return {first, 0, 0, 0};
        Index first_tap = tap_period.split(wanted);
        if (inverse != 1)
            first_tap = (Index)((long long)first_tap * inverse.wide % tap_period.value.wide);
        if (first_tap >= kernel)
            return {first, 0, 0, 0};
        const Index origin = period.quotient(first + lead) - period.quotient(first_tap * dilation);
        return {first, first_tap, origin, tap_period.quotient(kernel - 1 - first_tap) + 1};
    }
};
