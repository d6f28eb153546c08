/* The DOT tile on AVX-512's bfloat16 instructions. */
#include "leaves.h"

#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma,f16c,bmi2")
#define REAL_BYTES 4
#include "isa_avx512.h"

#define HAS_DOT_PAIRS
INLINE vec dot_pairs(vec a, vec b, vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

#include "tile.h"

void avx512_dot_tile(const Tile *tile, int rows, int vectors) { any_tile(tile, DOT, rows, vectors); }
#endif
