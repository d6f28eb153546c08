/* The bits of CPUID and XCR0 that the x86 headers' TARGETs need, with the features that compilers take those to imply.
 * They are tested directly, since GCC's __builtin_cpu_supports finds no feature on a processor of an unknown vendor. */
#include <assert.h> /* the C library's headers come before any TARGET, which Clang would apply to their declarations */
#include <cpuid.h>
#include <immintrin.h>
#include <string.h>

#include "compiler.h"

#define AVX_BITS                                                                                                       \
    (bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)
#define AVX2_BITS (bit_AVX2 | bit_BMI2)
#define AVX512_BITS (AVX2_BITS | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)
#define YMM_STATE 0x06 /* in XCR0: the XMM registers and the upper halves of YMM */
#define ZMM_STATE 0xe6 /* those, the mask registers, the upper halves of ZMM0-15, and ZMM16-31 */
