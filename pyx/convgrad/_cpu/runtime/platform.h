/* What Cython cannot say by itself: the processor's floating-point mode, store fence and caches. */
#include <stdint.h>
#include <unistd.h>

#include "kernels/leaves.h"

typedef void (*TileLeaf)(const Tile *, int rows, int vectors);

#ifdef __x86_64__
#include <xmmintrin.h>

static inline uint64_t get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
static inline void finish_streaming(void) { _mm_sfence(); }
#else
#ifdef __aarch64__
static inline uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#include <fenv.h>
static inline uint64_t get_float_mode(void) { return fegetround(); }
static inline void set_float_mode(uint64_t mode) { fesetround(mode); }
#endif
static inline void finish_streaming(void) {}
#endif

/* The size of the data cache at level 1, 2 or 3; 0 or less if the system does not say. */
static inline int64_t find_cache_bytes(int level) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
    return sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : level == 2 ? _SC_LEVEL2_CACHE_SIZE : _SC_LEVEL3_CACHE_SIZE);
#else
    (void)level;
    return 0;
#endif
}
