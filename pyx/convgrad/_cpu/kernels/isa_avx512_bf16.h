/* AVX-512's bfloat16 dot product, which adds one microkernel to isa_avx512_vnni.h's. GCC has it from version 10. */
#if defined(__x86_64__) && REAL_BYTES == 4 && __has_include(<avx512bf16intrin.h>)
#include "x86.h"
TARGET("avx512bf16,avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,bmi2")
#define NEEDS {AVX_BITS, AVX512_BITS, bit_AVX512VNNI, bit_AVX512BF16, ZMM_STATE}
#include "isa_avx512_vnni.h"

/* Each 32-bit lane of a and b holds two bfloat16: sum += a.high * b.high + a.low * b.low. */
#define HAS_DOT_PAIRS
INLINE vec dot_pairs(vec a, vec b, vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif
