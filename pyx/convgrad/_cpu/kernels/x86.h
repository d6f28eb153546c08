/* Which instruction sets a processor runs. */
#include <stdint.h>

#include "kernels/leaves.h"

typedef struct {
    const char *name;
    const Leaves *float32, *float64;
    void (*dot_tile)(const Tile *, int rows, int vectors);
} InstructionSet;

/* What CPUID says of an x86 processor, and in XCR0 the registers that the system saves. The maker plays no part:
   GCC's __builtin_cpu_supports finds no feature on a processor whose maker it does not know. */
typedef struct {
    uint32_t leaf1_ecx, leaf7_ebx, leaf7_1_eax, xcr0;
} Features;

#ifdef __x86_64__
#include <cpuid.h>

static inline Features read_features(void) {
    Features features = {0};
    uint32_t last_subleaf = 0, unused;
    __get_cpuid(1, &unused, &unused, &features.leaf1_ecx, &unused);
    __get_cpuid_count(7, 0, &last_subleaf, &features.leaf7_ebx, &unused, &unused);
    if (last_subleaf >= 1)
        __get_cpuid_count(7, 1, &features.leaf7_1_eax, &unused, &unused, &unused);
    if (features.leaf1_ecx & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(features.xcr0), "=d"(unused) : "c"(0));
    return features;
}

static inline int has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

/* Each set needs all that the `target` of its leaves names, and what GCC takes that to imply. */
static inline int find_vector_sets(Features features, InstructionSet *sets) {
    enum { XMM_YMM_STATE = 0x06, MASK_ZMM_STATE = 0xe0 };
    int count = 0;
    int avx2 = has_all(features.leaf1_ecx, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_OSXSAVE |
                                               bit_AVX | bit_FMA | bit_F16C) &&
               has_all(features.leaf7_ebx, bit_AVX2 | bit_BMI2) && has_all(features.xcr0, XMM_YMM_STATE);
    int avx512 = avx2 && has_all(features.leaf7_ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
                 has_all(features.xcr0, MASK_ZMM_STATE);
    if (avx512 && has_all(features.leaf7_1_eax, bit_AVX512BF16))
        sets[count++] = (InstructionSet){"avx512_bf16", &avx512_float32, &avx512_float64, avx512_dot_tile};
    if (avx512)
        sets[count++] = (InstructionSet){"avx512", &avx512_float32, &avx512_float64, 0};
    if (avx2)
        sets[count++] = (InstructionSet){"avx2", &avx2_float32, &avx2_float64, 0};
    return count;
}
#else
static inline Features read_features(void) { return (Features){0}; }

static inline int find_vector_sets(Features features, InstructionSet *sets) {
    int count = 0;
#ifdef __aarch64__
    sets[count++] = (InstructionSet){"neon", &baseline_float32, &baseline_float64, 0};
#endif
    return count;
}
#endif

/* Fills `sets` with those that a processor with these features runs, best first, and returns their number. */
static inline int find_instruction_sets(Features features, InstructionSet *sets) {
    int count = find_vector_sets(features, sets);
    sets[count] = (InstructionSet){"baseline", &baseline_float32, &baseline_float64, 0};
    return count + 1;
}
