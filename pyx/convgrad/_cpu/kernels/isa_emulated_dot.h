/* A stand-in for VDPBF16PS, so that tests reach its microkernel on any processor. */
#if REAL_BYTES == 4
#include "isa_baseline.h"

#define HAS_DOT_PAIRS
INLINE vec dot_pairs(vec a, vec b, vec sum) {
    sum = fmadd((vec)((words)a & BFLOAT16_BITS), (vec)((words)b & BFLOAT16_BITS), sum);
    return fmadd((vec)((words)a << 16), (vec)((words)b << 16), sum);
}
#endif
