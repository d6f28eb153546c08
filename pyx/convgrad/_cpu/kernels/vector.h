/* The vector types, and the operations on them that need no intrinsics.
 *
 * The including file defines REAL_BYTES, the size of the type that sums are kept in, and VECTOR_BYTES, the size of a
 * SIMD register. Each kernel is written once over these types, and compiled for every such pair. */
#include <assert.h>
#include <string.h>

#include "compiler.h"
#include "simd.h"

#if REAL_BYTES == 4
typedef float real;
typedef int32_t real_bits;
typedef uint32_t unsigned_bits;
#else
typedef double real;
typedef int64_t real_bits;
typedef uint64_t unsigned_bits;
#endif

#define LANES (VECTOR_BYTES / REAL_BYTES)
#define CACHE_LINE_BYTES 64
#define HALFWORD_BYTES 2         /* the size of a float16 or bfloat16 */
#define BFLOAT16_BITS 0xffff0000 /* a bfloat16 is the high half of a float32 */

/* A cast between vectors of one size keeps their bits. A comparison gives all ones or 0 in each lane. */
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits lane_ints __attribute__((vector_size(VECTOR_BYTES))); /* a signed integer per lane, or a mask */
typedef unsigned_bits unsigned_lanes __attribute__((vector_size(VECTOR_BYTES))); /* an unsigned one */
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));               /* the bits of a float32 per lane */
typedef uint16_t halfwords __attribute__((vector_size(VECTOR_BYTES / 2)));       /* a 16-bit float per float32 lane */
typedef vec unaligned_vec __attribute__((aligned(1), may_alias));
typedef halfwords unaligned_halfwords __attribute__((aligned(1), may_alias));
typedef real unaligned_real __attribute__((aligned(1), may_alias));

INLINE vec load(const char *from) { return *(const unaligned_vec *)from; }
INLINE void store(char *to, vec value) { *(unaligned_vec *)to = value; }
INLINE real load_real(const char *from) { return *(const unaligned_real *)from; }

/* The value in every lane. Subtracting 0 keeps a -0, which adding 0 would not. */
INLINE vec splat(real value) { return value - (vec){0}; }

/* which ? yes : no, lane by lane, where `which` is a comparison's mask. */
INLINE vec blend(lane_ints which, vec yes, vec no) {
#if defined(__x86_64__) && VECTOR_BYTES == 16
    __asm__("" : "+x"(which)); /* GCC 12 crashes if it can turn this into a select of 64-bit integers */
#endif
    return (vec)((which & (lane_ints)yes) | (~which & (lane_ints)no));
}

/* Clears the sign bits. */
INLINE vec magnitude(vec value) { return (vec)((lane_ints)value & ~(lane_ints)splat(-0.0)); }

INLINE int64_t min_int(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int is_aligned(const char *address) { return (uintptr_t)address % VECTOR_BYTES == 0; }

/* The distance in bytes to the next start of a cache line; 0 from a start. */
INLINE int64_t bytes_to_line(const char *address) { return -(uintptr_t)address % CACHE_LINE_BYTES; }

/* The address may lie outside the array, so it is formed as an integer. */
INLINE void prefetch(const char *base, int64_t offset) { __builtin_prefetch((const char *)((uintptr_t)base + offset)); }

/* Broadcasts with no arithmetic, which could alter a pair of bfloat16. */
INLINE vec splat_bits(const char *from) {
    real_bits bits;
    memcpy(&bits, from, REAL_BYTES);
    return (vec)((lane_ints){0} | bits);
}

/* Stops the compiler from loading a value again for each of its uses. */
#ifdef __x86_64__
#define KEEP_IN_REGISTER(value) __asm__("" : "+v"(value))
#else
#define KEEP_IN_REGISTER(value) (void)(value)
#endif

/* Hides how a pointer or an offset was computed. In an unrolled loop that steps one, the compiler then keeps one moving
 * register, rather than an offset for each iteration, which would spill. */
#define KEEP_MOVING(pointer) __asm__("" : "+r"(pointer))

/* sum += a * b, in the sum's own register. Clang would pick a form of FMA that overwrites a factor, which moves a
 * tile's accumulators from register to register until they spill. */
#if defined(__clang__) && defined(AVX_BITS) && REAL_BYTES == 4
#define ADD_PRODUCT(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__clang__) && defined(AVX_BITS)
#define ADD_PRODUCT(sum, a, b) __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) = fmadd(a, b, sum))
#endif
