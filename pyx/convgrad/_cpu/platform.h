/* What Cython cannot say by itself: the processor's features and its floating-point mode. */
#include <stdint.h>
#include <unistd.h>

#include "simd/leaves.h"

typedef void (*TileLeaf)(const Tile *, int rows, int vectors);

typedef struct {
    const char *name;
    const Leaves *float32, *float64;
    TileLeaf dot_tile;
} InstructionSet;

#ifdef __x86_64__
#include <xmmintrin.h>

/* Fills `sets` with those that this processor runs, best first, and returns their number. */
static inline int find_instruction_sets(InstructionSet *sets) {
    int count = 0;
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512bf16"))
        sets[count++] = (InstructionSet){"avx512_bf16", &avx512_float32, &avx512_float64, avx512_dot_tile};
    if (avx512)
        sets[count++] = (InstructionSet){"avx512", &avx512_float32, &avx512_float64, 0};
    if (avx2)
        sets[count++] = (InstructionSet){"avx2", &avx2_float32, &avx2_float64, 0};
    sets[count++] = (InstructionSet){"baseline", &baseline_float32, &baseline_float64, 0};
    return count;
}

static inline uint64_t get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
static inline void finish_streaming(void) { _mm_sfence(); }
#else
static inline int find_instruction_sets(InstructionSet *sets) {
    int count = 0;
#ifdef __aarch64__
    sets[count++] = (InstructionSet){"neon", &baseline_float32, &baseline_float64, 0};
#endif
    sets[count++] = (InstructionSet){"baseline", &baseline_float32, &baseline_float64, 0};
    return count;
}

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
