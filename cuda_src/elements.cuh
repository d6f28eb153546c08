// The types of data. KIND picks the Element that arrays hold; arithmetic is done in Real.
// A kernel that only moves data gets ITEM_BYTES and ITEM_ALIGNMENT instead, and its Element is opaque.
#pragma once

#include "indices.cuh"

#define FLOAT32 0
#define FLOAT64 1
#define FLOAT16 2
#define BFLOAT16 3

struct Half {
    unsigned short bits;
};

struct BFloat {
    unsigned short bits;
};

INLINE float widen(float value) { return value; }
INLINE double widen(double value) { return value; }
INLINE float widen(Half value) { return float_from_half(value.bits); }
INLINE float widen(BFloat value) { return __uint_as_float((unsigned)value.bits << 16); }

template <class Target> INLINE Target narrow(double value) { return (Target)value; }
template <class Target> INLINE Target narrow(float value) { return value; }
template <> INLINE Half narrow(float value) { return {half_from_float(value)}; }
template <> INLINE BFloat narrow(float value) { return {bfloat_from_float(value)}; }

#ifdef ITEM_BYTES
template <int BYTES> struct Word;
template <> struct Word<1> {
    unsigned char bits;
};
template <> struct Word<2> {
    unsigned short bits;
};
template <> struct Word<4> {
    unsigned bits;
};
template <> struct Word<8> {
    unsigned long long bits;
};

struct Element {
    Word<ITEM_ALIGNMENT> word[ITEM_BYTES / ITEM_ALIGNMENT];
};
#else
#if KIND == FLOAT32
using Element = float;
#elif KIND == FLOAT64
using Element = double;
#elif KIND == FLOAT16
using Element = Half;
#else
using Element = BFloat;
#endif

using Real = decltype(widen(Element()));

// A parameter, a statistic or the gradient of one. Its kind is known only at run time.
struct Vector {
    FIELDS_OF(Vector); // in arguments.py

    INLINE double read(Index index) const {
        const Index at = index * step;
        return kind == FLOAT32   ? ((const float *)data)[at]
               : kind == FLOAT64 ? ((const double *)data)[at]
               : kind == FLOAT16 ? widen(((const Half *)data)[at])
                                 : widen(((const BFloat *)data)[at]);
    }

    INLINE double read_or(Index index, double otherwise) const { return data ? read(index) : otherwise; }

    INLINE void write(Index index, double value) const {
        const Index at = index * step;
        if (kind == FLOAT32)
            ((float *)data)[at] = (float)value;
        else if (kind == FLOAT64)
            ((double *)data)[at] = value;
        else if (kind == FLOAT16)
            ((Half *)data)[at] = narrow<Half>((float)value);
        else
            ((BFloat *)data)[at] = narrow<BFloat>((float)value);
    }
};

template <int COUNT> INLINE void load_reals(const Element *first, Real (&values)[COUNT]) {
    const Pack<Element, COUNT> pack = load_pack<COUNT>(first);
    UNROLLED for (int lane = 0; lane < COUNT; lane++) values[lane] = widen(pack.at[lane]);
}

// Rounds once, also when it adds to what is there.
template <int COUNT, class Target>
INLINE void store_reals(Target *first, const Real (&values)[COUNT], bool accumulate) {
    Pack<Target, COUNT> pack;
    if (accumulate) {
        pack = load_pack<COUNT>(first);
        UNROLLED for (int lane = 0; lane < COUNT; lane++) pack.at[lane] =
            narrow<Target>(widen(pack.at[lane]) + values[lane]);
    } else {
        UNROLLED for (int lane = 0; lane < COUNT; lane++) pack.at[lane] = narrow<Target>(values[lane]);
    }
    store_pack(first, pack);
}
#endif

// An array with the axes [batch, channel, depth, height, width].
struct Image {
    FIELDS_OF(Image); // in arguments.py
};
