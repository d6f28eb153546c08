/* What the leaves need, in portable 16-byte vectors, which are SSE2 on x86-64. */
#define NEEDS {0} /* the Features without which this header's code cannot run */
#define VECTOR_BYTES 16
#define REGISTERS 16
#include "vector.h"

INLINE vec fused(vec a, vec b, vec c) { return a * b + c; }

/* The zips interleave the low or high halves of each quad (16 bytes) of two vectors;
 * even_lanes and odd_lanes pick every other lane of the two. */
#if REAL_BYTES == 4
INLINE vec zip_low(vec a, vec b) { return (vec){a[0], b[0], a[1], b[1]}; }
INLINE vec zip_high(vec a, vec b) { return (vec){a[2], b[2], a[3], b[3]}; }
INLINE vec even_lanes(vec a, vec b) { return (vec){a[0], a[2], b[0], b[2]}; }
INLINE vec odd_lanes(vec a, vec b) { return (vec){a[1], a[3], b[1], b[3]}; }
#else
INLINE vec zip_low(vec a, vec b) { return (vec){a[0], b[0]}; }
INLINE vec zip_high(vec a, vec b) { return (vec){a[1], b[1]}; }
INLINE vec even_lanes(vec a, vec b) { return zip_low(a, b); }
INLINE vec odd_lanes(vec a, vec b) { return zip_high(a, b); }
#endif

#include "portable.h"

/* Lane by lane, the one whose bits are the larger integer. */
INLINE vec larger_bits(vec a, vec b) { return choose((flags)a > (flags)b, a, b); }

/* Bit i is whether lane i is above 0. */
INLINE uint32_t positive_bits(vec value) {
    uint32_t bits = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) bits |= (uint32_t)(value[lane] > 0) << lane;
    return bits;
}

/* Zeroes the lanes whose bit is clear. */
INLINE vec keep_bits(uint32_t bits, vec value) {
    flags kept = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) kept[lane] = -(real_bits)(bits >> lane & 1);
    return (vec)(kept & (flags)value);
}

#if REAL_BYTES == 4
INLINE words widen(halves value) { return __builtin_convertvector(value, words); }
INLINE halves narrow(words value) { return __builtin_convertvector(value, halves); }

/* The exponent's bias goes from 15 to 127. A subnormal is its integer value times 2^-24. */
INLINE vec from_float16(halves value) {
    words bits = widen(value), size = bits & 0x7fff;
    vec normal = (vec)((size << 13) + (112u << 23));
    vec special = (vec)(size << 13 | 0x7f800000);
    vec subnormal = __builtin_convertvector((flags)size, vec) * 0x1p-24f;
    vec result = choose(size < 0x400, subnormal, choose(size >= 0x7c00, special, normal));
    return (vec)((words)result | (bits & 0x8000) << 16);
}

/* Rounds to nearest even. Adding 0.5 rounds a small value to a multiple of 2^-24. */
INLINE halves to_float16(vec value) {
    words size = (words)value & 0x7fffffff;
    words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    words subnormal = (words)((vec)size + 0.5f) - 0x3f000000;
    words special = 0x7c00 | ((words)(size > 0x7f800000) & 0x200);
    vec result = choose(size < 113u << 23, (vec)subnormal, choose(size >= 143u << 23, (vec)special, (vec)normal));
    return narrow((words)result | ((words)value >> 16 & 0x8000));
}
#endif
