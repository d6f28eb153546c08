#include "leaves.h"

#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,bmi2")
#define REAL_BYTES 8
#define TABLE avx512_float64
#include "isa_avx512.h"
#include "table.h"
#endif
