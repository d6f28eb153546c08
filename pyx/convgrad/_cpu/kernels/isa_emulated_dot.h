/* Stand-ins for VDPBF16PS and VPDPWSSD, so that tests reach their microkernels on any processor. */
#if REAL_BYTES == 4
#define ONLY_ADDS_MICROKERNELS
#include "isa_baseline.h"

#define HAS_DOT_PAIRS
INLINE vec dot_pairs(vec a, vec b, vec sum) {
    sum = fmadd((vec)((words)a & BFLOAT16_BITS), (vec)((words)b & BFLOAT16_BITS), sum);
    return fmadd((vec)((words)a << 16), (vec)((words)b << 16), sum);
}

/* Each 32-bit lane of a and b holds two int16, and of `sum` an int32: sum += a.high * b.high + a.low * b.low. */
#define HAS_INTEGER_PAIRS
INLINE lane_ints low_halves(vec pairs) { return (lane_ints)((words)pairs << 16) >> 16; }
INLINE vec dot_integer_pairs(vec a, vec b, vec sum) {
    return (vec)((lane_ints)sum + ((lane_ints)a >> 16) * ((lane_ints)b >> 16) + low_halves(a) * low_halves(b));
}
#endif
