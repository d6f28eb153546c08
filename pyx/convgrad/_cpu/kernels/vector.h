/* The vector types. The including file defines REAL_BYTES and VECTOR_BYTES. */
#include <string.h>

#include "compiler.h"
#include "simd.h"

#if REAL_BYTES == 4
typedef float real;
typedef int32_t real_bits;
#else
typedef double real;
typedef int64_t real_bits;
#endif

#define LANES (VECTOR_BYTES / REAL_BYTES)

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits flags __attribute__((vector_size(VECTOR_BYTES))); /* all ones or 0 in each lane */
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef vec unaligned_vec __attribute__((aligned(1), may_alias));
typedef halves unaligned_halves __attribute__((aligned(1), may_alias));
typedef real unaligned_real __attribute__((aligned(1), may_alias));

INLINE vec load(const char *from) { return *(const unaligned_vec *)from; }
INLINE void store(char *to, vec value) { *(unaligned_vec *)to = value; }
INLINE real load_real(const char *from) { return *(const unaligned_real *)from; }
INLINE vec splat(real value) { return value - (vec){0}; }
INLINE vec choose(flags which, vec yes, vec no) {
#if defined(__x86_64__) && VECTOR_BYTES == 16
    __asm__("" : "+x"(which)); /* GCC 12 crashes if it can turn this into a select of 64-bit integers */
#endif
    return (vec)((which & (flags)yes) | (~which & (flags)no));
}
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE void prefetch(const char *base, int64_t offset) { __builtin_prefetch((const char *)((uintptr_t)base + offset)); }
INLINE int is_aligned(const char *address) { return (uintptr_t)address % VECTOR_BYTES == 0; }

/* Broadcasts with no arithmetic, which could alter a pair of bfloat16. */
INLINE vec splat_bits(const char *from) {
    real_bits bits;
    memcpy(&bits, from, REAL_BYTES);
    return (vec)((flags){0} | bits);
}

/* Stops the compiler from loading a value again for each of its uses. */
#ifdef __x86_64__
#define KEEP_IN_REGISTER(value) __asm__("" : "+v"(value))
#else
#define KEEP_IN_REGISTER(value) (void)(value)
#endif

/* In the sum's own register. Clang would write over a factor, which moves a tile's sums about until they spill. */
#if defined(__clang__) && defined(AVX_BITS) && REAL_BYTES == 4
#define ADD_PRODUCT(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__clang__) && defined(AVX_BITS)
#define ADD_PRODUCT(sum, a, b) __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) = fused(a, b, sum))
#endif
