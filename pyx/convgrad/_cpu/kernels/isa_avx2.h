/* What the leaves need from AVX2, FMA and F16C. isa_baseline.h and portable.h say what each function does. */
#ifdef __x86_64__
#include "x86.h"
TARGET("avx2,fma,f16c,bmi2")

#define NEEDS {AVX_BITS, AVX2_BITS, 0, YMM_STATE}
#define VECTOR_BYTES 32
#define REGISTERS 16
#include "vector.h"

#if REAL_BYTES == 4
#define OP(name) _mm256_##name##_ps
#define LANE_NUMBERS ((flags){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define OP(name) _mm256_##name##_pd
#define LANE_NUMBERS ((flags){0, 1, 2, 3})
#endif

INLINE __m256i first_flags(int64_t count) { return (__m256i)(LANE_NUMBERS < (real_bits)count); }

INLINE vec fused(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
INLINE vec load_first(const char *from, int64_t count) { return OP(maskload)((const real *)from, first_flags(count)); }
INLINE void stream(char *to, vec value) { OP(stream)((real *)to, value); }

/* In tasks, since AVX2's masked store takes tens of cycles on AMD's processors. */
INLINE void store_first(char *to, vec value, int64_t count) {
    int64_t bytes = count * REAL_BYTES;
    if (bytes == VECTOR_BYTES) {
        store(to, value);
        return;
    }
    __m128i rest = _mm256_castsi256_si128((__m256i)value);
    if (bytes & 16) {
        _mm_storeu_si128((__m128i_u *)to, rest);
        rest = _mm256_extracti128_si256((__m256i)value, 1);
        to += 16;
    }
    if (bytes & 8) {
        _mm_storel_epi64((__m128i_u *)to, rest);
        rest = _mm_unpackhi_epi64(rest, rest);
        to += 8;
    }
    if (bytes & 4) {
        int32_t last = _mm_cvtsi128_si32(rest);
        memcpy(to, &last, 4);
    }
}

INLINE void copy_short(char *to, const char *from, int64_t bytes) { memcpy(to, from, bytes); }

INLINE vec zip_low(vec a, vec b) { return OP(unpacklo)(a, b); }
INLINE vec zip_high(vec a, vec b) { return OP(unpackhi)(a, b); }
INLINE vec even_quads(vec a, vec b) { return OP(permute2f128)(a, b, 0x20); }
INLINE vec odd_quads(vec a, vec b) { return OP(permute2f128)(a, b, 0x31); }
INLINE vec weave_low(vec a, vec b) { return even_quads(zip_low(a, b), zip_high(a, b)); }
INLINE vec weave_high(vec a, vec b) { return odd_quads(zip_low(a, b), zip_high(a, b)); }

INLINE vec even_lanes(vec a, vec b) {
#if REAL_BYTES == 4
    __m256d mixed = (__m256d)_mm256_shuffle_ps(a, b, 0x88);
#else
    __m256d mixed = zip_low(a, b);
#endif
    return (vec)_mm256_permute4x64_pd(mixed, 0xd8);
}

INLINE vec odd_lanes(vec a, vec b) {
#if REAL_BYTES == 4
    __m256d mixed = (__m256d)_mm256_shuffle_ps(a, b, 0xdd);
#else
    __m256d mixed = zip_high(a, b);
#endif
    return (vec)_mm256_permute4x64_pd(mixed, 0xd8);
}

INLINE void store_spaced(char *to, vec value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            ((unaligned_real *)to)[2 * lane] = value[lane];
    }
}

INLINE vec larger_bits(vec a, vec b) {
    return REAL_BYTES == 4 ? (vec)_mm256_max_epi32((__m256i)a, (__m256i)b) : choose((flags)a > (flags)b, a, b);
}

INLINE vec at_least(vec value, real bound) { return OP(max)(splat(bound), value); }
INLINE vec at_most(vec value, real bound) { return OP(min)(splat(bound), value); }

INLINE uint32_t positive_bits(vec value) { return OP(movemask)((vec)(value > 0)); }
INLINE vec keep_bits(uint32_t bits, vec value) {
    return (vec)(((((flags){0} + 1) << LANE_NUMBERS & (real_bits)bits) != 0) & (flags)value);
}

#if REAL_BYTES == 4
INLINE halves load_first_halves(const char *from, int64_t count) {
    if (count == LANES)
        return *(const unaligned_halves *)from;
    __m128i value = _mm_maskload_epi32((const int *)from, _mm256_castsi256_si128(first_flags(count / 2)));
    if (count % 2 == 0)
        return (halves)value;
    uint16_t last;
    memcpy(&last, from + 2 * (count - 1), 2);
    return (halves)value | ((halves)((halves){0, 1, 2, 3, 4, 5, 6, 7} == (uint16_t)(count - 1)) & last);
}
INLINE void store_first_halves(char *to, halves value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        uint16_t half = value[lane];
        if (lane < count)
            memcpy(to + 2 * lane, &half, 2);
    }
}
INLINE void stream_halves(char *to, halves value) { _mm_stream_si128((__m128i *)to, (__m128i)value); }
INLINE words widen(halves value) { return (words)_mm256_cvtepu16_epi32((__m128i)value); }
INLINE halves narrow(words value) {
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)value),
                                    _mm256_extracti128_si256((__m256i)value, 1));
}
INLINE vec from_float16(halves value) { return _mm256_cvtph_ps((__m128i)value); }
INLINE halves to_float16(vec value) { return (halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
#endif
#endif
