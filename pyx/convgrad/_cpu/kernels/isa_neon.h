/* The kernels' primitives in aarch64's NEON. isa_baseline.h says what each does. */
#ifdef __aarch64__
#ifndef __clang__
#pragma GCC optimize("no-schedule-insns") /* that pass starts loads so early that the sums spill */
#endif
#include <arm_neon.h>

#define NEEDS {0}
#define VECTOR_BYTES 16
#define REGISTERS 32
#include "vector.h"

#if REAL_BYTES == 4
#define OP(name) v##name##q_f32
#define ON_BITS(name) v##name##q_s32
#define LANE_BITS ((lane_ints){1, 2, 4, 8})
#define FMLA_BY_LANE "fmla %0.4s, %1.4s, %2.s[0]"
#else
#define OP(name) v##name##q_f64
#define ON_BITS(name) v##name##q_s64
#define LANE_BITS ((lane_ints){1, 2})
#define FMLA_BY_LANE "fmla %0.2d, %1.2d, %2.d[0]"
#endif

INLINE vec fmadd(vec a, vec b, vec c) { return OP(fma)(c, a, b); }

/* c + a * b for a scalar a, as one FMLA by element. A separate broadcast would take a turn in the pipes that multiply,
 * and GCC makes one of vfmaq_n when `a` is used twice. */
#define HAS_FUSED_BY_LANE
INLINE vec fused_by_lane(real a, vec b, vec c) {
    __asm__(FMLA_BY_LANE : "+w"(c) : "w"(b), "w"(a));
    return c;
}

INLINE vec zip_low(vec a, vec b) { return OP(zip1)(a, b); }
INLINE vec zip_high(vec a, vec b) { return OP(zip2)(a, b); }
INLINE vec even_lanes(vec a, vec b) { return OP(uzp1)(a, b); }
INLINE vec odd_lanes(vec a, vec b) { return OP(uzp2)(a, b); }

#include "portable.h"

INLINE uint32_t positive_bits(vec value) { return ON_BITS(addv)((lane_ints)(value > 0) & LANE_BITS); }
INLINE uint32_t nonzero_bits(vec value) { return ON_BITS(addv)((lane_ints)(value != 0) & LANE_BITS); }
INLINE vec keep_bits(uint32_t bits, vec value) {
    return (vec)((lane_ints)ON_BITS(tst)((lane_ints){0} | (real_bits)bits, LANE_BITS) & (lane_ints)value);
}

#if REAL_BYTES == 4
INLINE vec larger_bits(vec a, vec b) { return (vec)vmaxq_s32((lane_ints)a, (lane_ints)b); }
INLINE words widen(halfwords value) { return vmovl_u16(value); }
INLINE halfwords narrow(words value) { return vmovn_u32(value); }
INLINE vec from_float16(halfwords value) { return vcvt_f32_f16(vreinterpret_f16_u16(value)); }
INLINE halfwords to_float16(vec value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }
#else
INLINE vec larger_bits(vec a, vec b) { return blend((lane_ints)a > (lane_ints)b, a, b); }
#endif
#endif
