/* What Cython cannot say by itself: the processor's features, floating-point mode and store fence. */
#include <stdint.h>

#include "kernels/simd.h"

/* The tables of every header and sum type, then NULL. setup.py writes the list. */
extern const Simd *compiled_simd_tables[];

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>

static inline Features read_features(void) {
    Features features = {0};
    uint32_t last_subleaf = 0, unused;
    __get_cpuid(1, &unused, &unused, &features.leaf1_ecx, &unused);
    __get_cpuid_count(7, 0, &last_subleaf, &features.leaf7_ebx, &features.leaf7_ecx, &unused);
    if (last_subleaf >= 1)
        __get_cpuid_count(7, 1, &features.leaf7_1_eax, &unused, &unused, &unused);
    if (features.leaf1_ecx & bit_OSXSAVE) /* or XGETBV would fault */
        __asm__ volatile("xgetbv" : "=a"(features.xcr0), "=d"(unused) : "c"(0));
    return features;
}

/* Whether VPMADDWD and VPADDD together make more products than FMAs do. Before Skylake and Zen 3 only one port takes
 * the first, and Intel's two ports for 64-byte vectors have to take both. No feature bit says so, but CLFLUSHOPT came
 * with Skylake, and VAES with Zen 3. */
static inline int has_fast_vpmaddwd(int64_t vector_bytes) {
    const Features features = read_features();
    uint32_t vendor = 0, unused;
    __get_cpuid(0, &unused, &vendor, &unused, &unused);
    if (vendor == signature_INTEL_ebx)
        return vector_bytes == 32 && (features.leaf7_ebx & bit_CLFLUSHOPT);
    return (features.leaf7_ecx & bit_VAES) != 0;
}

/* The floating-point mode has the direction of rounding, and whether subnormal numbers are flushed to 0. */
static inline uint64_t get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }

/* Non-temporal stores are weakly ordered, so a thread fences them before another reads its results. */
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
static inline Features read_features(void) { return (Features){0}; }
static inline int has_fast_vpmaddwd(int64_t vector_bytes) { return (void)vector_bytes, 0; }
static inline void finish_streaming(void) {}
#endif
