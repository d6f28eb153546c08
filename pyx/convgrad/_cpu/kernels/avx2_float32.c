#include "leaves.h"

#ifdef __x86_64__
#pragma GCC target("avx2,fma,f16c,bmi2")
#define REAL_BYTES 4
#define TABLE avx2_float32
#include "isa_avx2.h"
#include "table.h"
#endif
