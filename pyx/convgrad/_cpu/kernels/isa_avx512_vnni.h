/* AVX-512's VNNI, which gives isa_avx512.h's kernels a faster integer microkernel. */
#if defined(__x86_64__) && REAL_BYTES == 4
#ifndef NEEDS /* a header that extends this one has given its own */
#include "x86.h"
TARGET("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,bmi2")
#define NEEDS {AVX_BITS, AVX512_BITS, bit_AVX512VNNI, 0, ZMM_STATE}
#endif
#define ONLY_ADDS_MICROKERNELS
#define HAS_VNNI
#include "isa_avx512.h"
#endif
