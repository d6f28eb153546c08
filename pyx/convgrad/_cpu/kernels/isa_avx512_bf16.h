/* AVX-512's bfloat16 instructions, which add a microkernel to its leaves. */
#if defined(__x86_64__) && REAL_BYTES == 4
#pragma GCC target("avx512bf16")
#include "isa_avx512.h"

#undef NEEDS
#define NEEDS {AVX_BITS, AVX512_BITS, bit_AVX512BF16, ZMM_STATE}
#define HAS_DOT_PAIRS
INLINE vec dot_pairs(vec a, vec b, vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif
