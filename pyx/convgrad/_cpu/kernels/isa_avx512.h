/* The kernels' primitives in AVX-512 (F, BW, DQ, VL). isa_baseline.h and portable.h say what each does. */
#ifdef __x86_64__
#ifndef NEEDS /* a header that extends this one has given its own */
#include "x86.h"
TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,bmi2")
#define NEEDS {AVX_BITS, AVX512_BITS, 0, 0, ZMM_STATE}
#endif
#define VECTOR_BYTES 64
#define REGISTERS 32
#include "vector.h"

#if REAL_BYTES == 4
#define OP(name) _mm512_##name##_ps
#define SHUFFLE_QUADS _mm512_shuffle_f32x4
#define COMPARE _mm512_cmp_ps_mask
#define LANE_NUMBERS ((lane_ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define OP(name) _mm512_##name##_pd
#define SHUFFLE_QUADS _mm512_shuffle_f64x2
#define COMPARE _mm512_cmp_pd_mask
#define LANE_NUMBERS ((lane_ints){0, 1, 2, 3, 4, 5, 6, 7})
#endif

INLINE uint32_t first_bits(int64_t count) { return (1u << count) - 1; }

INLINE vec fmadd(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
INLINE vec load_first(const char *from, int64_t count) { return OP(maskz_loadu)(first_bits(count), from); }
INLINE void store_first(char *to, vec value, int64_t count) { OP(mask_storeu)(to, first_bits(count), value); }
INLINE void stream(char *to, vec value) { OP(stream)((void *)to, value); }

INLINE void copy_short(char *to, const char *from, int64_t bytes) {
    __mmask64 wanted = ((uint64_t)1 << bytes) - 1;
    _mm512_mask_storeu_epi8(to, wanted, _mm512_maskz_loadu_epi8(wanted, from));
}

INLINE vec zip_low(vec a, vec b) { return OP(unpacklo)(a, b); }
INLINE vec zip_high(vec a, vec b) { return OP(unpackhi)(a, b); }
INLINE vec even_quads(vec a, vec b) { return SHUFFLE_QUADS(a, b, _MM_SHUFFLE(2, 0, 2, 0)); }
INLINE vec odd_quads(vec a, vec b) { return SHUFFLE_QUADS(a, b, _MM_SHUFFLE(3, 1, 3, 1)); }
INLINE vec even_lanes(vec a, vec b) { return OP(permutex2var)(a, (__m512i)(LANE_NUMBERS * 2), b); }
INLINE vec odd_lanes(vec a, vec b) { return OP(permutex2var)(a, (__m512i)(LANE_NUMBERS * 2 + 1), b); }

/* a[lane], b[lane], a[lane + 1], b[lane + 1] and so on. An index of LANES or more picks from b. */
INLINE vec interleave_from(vec a, vec b, int lane) {
    return OP(permutex2var)(a, (__m512i)(LANE_NUMBERS / 2 + LANE_NUMBERS % 2 * LANES + lane), b);
}
INLINE vec interleave_low(vec a, vec b) { return interleave_from(a, b, 0); }
INLINE vec interleave_high(vec a, vec b) { return interleave_from(a, b, LANES / 2); }

/* Doubles each lane, which makes two vectors, and stores them under a mask of alternate bits. */
INLINE void store_spaced(char *to, vec value, int64_t count) {
    uint32_t wanted = 0x55555555u >> (32 - 2 * count);
    OP(mask_storeu)(to, wanted, OP(permutexvar)((__m512i)(LANE_NUMBERS / 2), value));
    OP(mask_storeu)(to + VECTOR_BYTES, wanted >> LANES, OP(permutexvar)((__m512i)((LANE_NUMBERS + LANES) / 2), value));
}

INLINE vec larger_bits(vec a, vec b) {
    return (vec)(REAL_BYTES == 4 ? _mm512_max_epi32((__m512i)a, (__m512i)b) : _mm512_max_epi64((__m512i)a, (__m512i)b));
}

INLINE vec at_least(vec value, real bound) { return OP(max)(splat(bound), value); }
INLINE vec at_most(vec value, real bound) { return OP(min)(splat(bound), value); }

INLINE uint32_t positive_bits(vec value) { return COMPARE(value, (vec){0}, _CMP_GT_OQ); }
INLINE uint32_t nonzero_bits(vec value) { return COMPARE(value, (vec){0}, _CMP_NEQ_UQ); }
INLINE vec keep_bits(uint32_t bits, vec value) { return OP(maskz_mov)(bits, value); }

#if REAL_BYTES == 4
INLINE halfwords load_first_halfwords(const char *from, int64_t count) {
    return (halfwords)_mm256_maskz_loadu_epi16(first_bits(count), from);
}
INLINE void store_first_halfwords(char *to, halfwords value, int64_t count) {
    _mm256_mask_storeu_epi16(to, first_bits(count), (__m256i)value);
}
INLINE void stream_halfwords(char *to, halfwords value) { _mm256_stream_si256((__m256i *)to, (__m256i)value); }
INLINE words widen(halfwords value) { return (words)_mm512_cvtepu16_epi32((__m256i)value); }
INLINE halfwords narrow(words value) { return (halfwords)_mm512_cvtepi32_epi16((__m512i)value); }
INLINE vec from_float16(halfwords value) { return _mm512_cvtph_ps((__m256i)value); }
INLINE halfwords to_float16(vec value) { return (halfwords)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }

#include "x86_integers.h"
#endif
#endif
