// pad:   padded[position] = image[the cell that the position repeats], along each axis.
// fold:  image[cell] = the sum of padded over the positions that repeat the cell, through the epilogue: the adjoint.
// A thread takes one element of the result, in its memory order.
#include "elements.cuh"
#ifdef KIND // which only fold has
#include "epilogue.cuh"
#endif

enum { ZEROS = 0, REFLECT, SYMMETRIC, EDGE, WRAP };                 // as in convgrad.h
enum { TARGET = 0, SOURCE, CHANNEL, DEPTH, HEIGHT, WIDTH, ARRAYS }; // offsets, and then coordinates

struct Bordering {
    FIELDS_OF(Bordering); // in arguments.py
};

// The remainder by the period, from 0 on.
INLINE Index phase_of(const Divisor &period, Index at) {
    Index rest = at < 0 ? -at - 1 : at;
    const Index remainder = period.split(rest);
    return at < 0 ? period.value - 1 - remainder : remainder;
}

INLINE Index mirrored(const Bordering &p, int a, Index cell) {
    return p.axis[a].period.value - cell - (p.mode == SYMMETRIC);
}

#ifndef KIND
KERNEL(4) pad(ARGUMENTS Bordering p) {
    for (Index index = first_of_thread(); index < p.elements.count; index += threads_in_grid()) {
        Index at[ARRAYS] = {};
        p.elements.advance(index, at);
        UNROLLED for (int a = 0; a < 3; a++) {
            Index cell = at[DEPTH + a] - p.axis[a].before;
            cell = p.mode != EDGE ? phase_of(p.axis[a].period, cell) : cell < 0 ? 0 : lesser(cell, p.axis[a].size - 1);
            at[SOURCE] += (cell < p.axis[a].size ? cell : mirrored(p, a, cell)) * p.axis[a].source_step;
        }
        p.target[at[TARGET]] = p.source[at[SOURCE]];
    }
}
#else
// The first position from `from` on that repeats the cell. It may lie past the end.
INLINE Index next_position(const Bordering &p, int a, Index cell, Index from) {
    const auto &axis = p.axis[a];
    const Index own = cell + axis.before;
    if (p.mode == EDGE)
        return from < own && cell > 0 ? own : from <= own || cell == axis.size - 1 ? from : axis.padded;
    const Index ahead = phase_of(axis.period, own - from);
    return from +
           (p.mode == WRAP ? ahead : lesser(ahead, phase_of(axis.period, mirrored(p, a, cell) + axis.before - from)));
}

#define FOR_POSITIONS(position, a)                                                                                     \
    for (Index position = next_position(p, a, at[DEPTH + a], 0); position < p.axis[a].padded;                          \
         position = next_position(p, a, at[DEPTH + a], position + 1))

struct Folding {
    FIELDS_OF(Folding); // in arguments.py
};

KERNEL(4) fold(ARGUMENTS Folding folding) {
    const Bordering &p = folding.border;
    for (Index index = first_of_thread(); index < p.elements.count; index += threads_in_grid()) {
        Index at[ARRAYS] = {};
        p.elements.advance(index, at);
        SUM sum = 0;
        FOR_POSITIONS(d, 0) FOR_POSITIONS(h, 1) FOR_POSITIONS(w, 2) {
            sum += widen(p.source[at[SOURCE] + d * p.axis[0].source_step + h * p.axis[1].source_step +
                                  w * p.axis[2].source_step]);
        }
        folding.epilogue.store<1>(p.target + at[TARGET], {(Real)sum}, {{folding.epilogue.bias_of(at[CHANNEL])}});
    }
}
#endif
