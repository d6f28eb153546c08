/* The kernels' primitives in AVX2, FMA and F16C. isa_baseline.h and portable.h say what each does. */
#ifdef __x86_64__
#ifndef NEEDS /* a header that extends this one has given its own */
#include "x86.h"
TARGET("avx2,fma,f16c,bmi2")
#define NEEDS {AVX_BITS, AVX2_BITS, 0, 0, YMM_STATE}
#endif
#define VECTOR_BYTES 32
#define REGISTERS 16
#include "vector.h"

#if REAL_BYTES == 4
#define OP(name) _mm256_##name##_ps
#define LANE_NUMBERS ((lane_ints){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define OP(name) _mm256_##name##_pd
#define LANE_NUMBERS ((lane_ints){0, 1, 2, 3})
#endif

INLINE __m256i first_lanes_mask(int64_t count) { return (__m256i)(LANE_NUMBERS < (real_bits)count); }

INLINE vec fmadd(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
INLINE vec load_first(const char *from, int64_t count) {
    return OP(maskload)((const real *)from, first_lanes_mask(count));
}
INLINE void stream(char *to, vec value) { OP(stream)((real *)to, value); }

/* As plain stores of 16, 8 and 4 bytes, since AVX2's masked store takes tens of cycles on AMD's processors. */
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

/* The immediates of shuffles. _MM_SHUFFLE lists its choices from the last to the first. */
#define BOTH_LOW_QUADS 0x20
#define BOTH_HIGH_QUADS 0x31
#define PICK_EVEN _MM_SHUFFLE(2, 0, 2, 0)
#define PICK_ODD _MM_SHUFFLE(3, 1, 3, 1)
#define SWAP_MIDDLE _MM_SHUFFLE(3, 1, 2, 0)

INLINE vec zip_low(vec a, vec b) { return OP(unpacklo)(a, b); }
INLINE vec zip_high(vec a, vec b) { return OP(unpackhi)(a, b); }
INLINE vec even_quads(vec a, vec b) { return OP(permute2f128)(a, b, BOTH_LOW_QUADS); }
INLINE vec odd_quads(vec a, vec b) { return OP(permute2f128)(a, b, BOTH_HIGH_QUADS); }
INLINE vec interleave_low(vec a, vec b) { return even_quads(zip_low(a, b), zip_high(a, b)); }
INLINE vec interleave_high(vec a, vec b) { return odd_quads(zip_low(a, b), zip_high(a, b)); }

/* The first shuffle stays within quads, and leaves 8 bytes each from a, b, a and b. The second puts those in order. */
INLINE vec even_lanes(vec a, vec b) {
#if REAL_BYTES == 4
    __m256d mixed = (__m256d)_mm256_shuffle_ps(a, b, PICK_EVEN);
#else
    __m256d mixed = zip_low(a, b);
#endif
    return (vec)_mm256_permute4x64_pd(mixed, SWAP_MIDDLE);
}

INLINE vec odd_lanes(vec a, vec b) {
#if REAL_BYTES == 4
    __m256d mixed = (__m256d)_mm256_shuffle_ps(a, b, PICK_ODD);
#else
    __m256d mixed = zip_high(a, b);
#endif
    return (vec)_mm256_permute4x64_pd(mixed, SWAP_MIDDLE);
}

INLINE void store_spaced(char *to, vec value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        if (lane < count)
            ((unaligned_real *)to)[2 * lane] = value[lane];
    }
}

INLINE vec larger_bits(vec a, vec b) {
    return REAL_BYTES == 4 ? (vec)_mm256_max_epi32((__m256i)a, (__m256i)b) : blend((lane_ints)a > (lane_ints)b, a, b);
}

INLINE vec at_least(vec value, real bound) { return OP(max)(splat(bound), value); }
INLINE vec at_most(vec value, real bound) { return OP(min)(splat(bound), value); }

INLINE uint32_t positive_bits(vec value) { return OP(movemask)((vec)(value > 0)); }
INLINE uint32_t nonzero_bits(vec value) { return OP(movemask)((vec)(value != 0)); }
INLINE vec keep_bits(uint32_t bits, vec value) {
    return (vec)(((((lane_ints){0} + 1) << LANE_NUMBERS & (real_bits)bits) != 0) & (lane_ints)value);
}

#if REAL_BYTES == 4
/* Masked loads take whole words, so an odd last element is loaded by itself and merged in. */
INLINE halfwords load_first_halfwords(const char *from, int64_t count) {
    if (count == LANES)
        return *(const unaligned_halfwords *)from;
    __m128i value = _mm_maskload_epi32((const int *)from, _mm256_castsi256_si128(first_lanes_mask(count / 2)));
    if (count % 2 == 0)
        return (halfwords)value;
    uint16_t last;
    memcpy(&last, from + HALFWORD_BYTES * (count - 1), HALFWORD_BYTES);
    return (halfwords)value | ((halfwords)((halfwords){0, 1, 2, 3, 4, 5, 6, 7} == (uint16_t)(count - 1)) & last);
}
INLINE void store_first_halfwords(char *to, halfwords value, int64_t count) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        uint16_t half = value[lane];
        if (lane < count)
            memcpy(to + HALFWORD_BYTES * lane, &half, HALFWORD_BYTES);
    }
}
INLINE void stream_halfwords(char *to, halfwords value) { _mm_stream_si128((__m128i *)to, (__m128i)value); }
INLINE words widen(halfwords value) { return (words)_mm256_cvtepu16_epi32((__m128i)value); }
INLINE halfwords narrow(words value) {
    return (halfwords)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)value),
                                       _mm256_extracti128_si256((__m256i)value, 1));
}
INLINE vec from_float16(halfwords value) { return _mm256_cvtph_ps((__m128i)value); }
INLINE halfwords to_float16(vec value) { return (halfwords)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }

#include "x86_integers.h"
#endif
#endif
