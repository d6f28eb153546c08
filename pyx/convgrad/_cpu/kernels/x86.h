/* What the x86 headers' TARGETs need of CPUID, with what compilers take them to imply. The maker plays no part:
 * GCC's __builtin_cpu_supports finds no feature on a processor whose maker it does not know. */
#include <cpuid.h>
#include <immintrin.h>
#include <string.h> /* before any TARGET, which Clang would apply to its declarations */

#include "compiler.h"

#define AVX_BITS                                                                                                       \
    (bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)
#define AVX2_BITS (bit_AVX2 | bit_BMI2)
#define AVX512_BITS (AVX2_BITS | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)
#define YMM_STATE 0x06
#define ZMM_STATE 0xe6
