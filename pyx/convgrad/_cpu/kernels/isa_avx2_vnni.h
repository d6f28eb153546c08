/* AVX-VNNI, which gives isa_avx2.h's kernels a faster integer microkernel. GCC has it from version 11. */
#if defined(__x86_64__) && REAL_BYTES == 4 && __has_include(<avxvnniintrin.h>)
#include "x86.h"
TARGET("avxvnni,avx2,fma,f16c,bmi2")
#define NEEDS {AVX_BITS, AVX2_BITS, 0, bit_AVXVNNI, YMM_STATE}
#define ONLY_ADDS_MICROKERNELS
#define HAS_VNNI
#include "isa_avx2.h"
#endif
