/* The primitives that the kernels are written over, in portable 16-byte vectors, which are SSE2 on x86-64.
 * Every isa_*.h defines the same ones. This header and portable.h say what each does. */
#define NEEDS {0} /* the Features without which this header's code cannot run */
#define VECTOR_BYTES 16
#define REGISTERS 16 /* vector registers, which decide the sizes of the kernels' tiles */
#include "vector.h"

/* a * b + c, with a single rounding where the processor has an FMA. */
INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }

/* The zips work within each quad, that is 16 bytes, of a vector. The other two work across the whole of it.
 *
 *     zip_low   a0 b0 a1 b1        even_lanes  a0 a2 b0 b2
 *     zip_high  a2 b2 a3 b3        odd_lanes   a1 a3 b1 b3
 *
 * A header with wider vectors also defines even_quads and odd_quads, which pick every other quad of a, and then of b.
 */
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
INLINE vec larger_bits(vec a, vec b) { return blend((lane_ints)a > (lane_ints)b, a, b); }

/* Bit i is whether lane i is above 0. */
INLINE uint32_t positive_bits(vec value) {
    uint32_t bits = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) bits |= (uint32_t)(value[lane] > 0) << lane;
    return bits;
}

/* Bit i is whether lane i is anything but 0, which a NaN is. */
INLINE uint32_t nonzero_bits(vec value) { return positive_bits((vec)((value != 0) & (lane_ints)splat(1))); }

/* Zeroes the lanes whose bit is clear. */
INLINE vec keep_bits(uint32_t bits, vec value) {
    lane_ints kept = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) kept[lane] = -(real_bits)(bits >> lane & 1);
    return (vec)(kept & (lane_ints)value);
}

#if REAL_BYTES == 4
/* Zero-extends each lane, and the reverse for lanes that fit 16 bits. */
INLINE words widen(halfwords value) { return __builtin_convertvector(value, words); }
INLINE halfwords narrow(words value) { return __builtin_convertvector(value, halfwords); }

/* float32 has 8 bits of exponent with a bias of 127, and 23 of fraction. float16 has 5 with a bias of 15, and 10. */
#define FLOAT32_SIGN 0x80000000u
#define FLOAT32_INFINITY 0x7f800000
#define FLOAT32_POWER_OF_2(exponent) ((uint32_t)(127 + (exponent)) << 23)
#define FLOAT32_ONE_HALF FLOAT32_POWER_OF_2(-1)
#define FLOAT16_SIGN 0x8000
#define FLOAT16_INFINITY 0x7c00
#define FLOAT16_SMALLEST_NORMAL 0x400
#define FLOAT16_QUIET_BIT 0x200
#define DROPPED_BITS (23 - 10)
#define BIAS_CHANGE ((127u - 15) << 23)

/* Computes all three cases and selects one. A subnormal is its integer value times 2^-24. */
INLINE vec from_float16(halfwords value) {
    words bits = widen(value), size = bits & (FLOAT16_SIGN - 1);
    vec normal = (vec)((size << DROPPED_BITS) + BIAS_CHANGE);
    vec non_finite = (vec)(size << DROPPED_BITS | FLOAT32_INFINITY);
    vec subnormal = __builtin_convertvector((lane_ints)size, vec) * 0x1p-24f;
    vec result = blend(size < FLOAT16_SMALLEST_NORMAL, subnormal, blend(size >= FLOAT16_INFINITY, non_finite, normal));
    return (vec)((words)result | (bits & FLOAT16_SIGN) << 16);
}

/* Rounds to nearest even. A normal value gets just under half of its last place added, and one more if that place is
 * odd. Adding 0.5 rounds a subnormal one to a multiple of 2^-24, and leaves that multiple in the low bits. */
INLINE halfwords to_float16(vec value) {
    const uint32_t just_under_half = (1 << (DROPPED_BITS - 1)) - 1;
    words size = (words)value & ~FLOAT32_SIGN;
    words normal = (size - BIAS_CHANGE + just_under_half + (size >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    words subnormal = (words)((vec)size + 0.5f) - FLOAT32_ONE_HALF;
    words non_finite = FLOAT16_INFINITY | ((words)(size > FLOAT32_INFINITY) & FLOAT16_QUIET_BIT);
    vec result = blend(size < FLOAT32_POWER_OF_2(-14), (vec)subnormal,
                       blend(size >= FLOAT32_POWER_OF_2(16), (vec)non_finite, (vec)normal));
    return narrow((words)result | ((words)value >> 16 & FLOAT16_SIGN));
}
#endif
