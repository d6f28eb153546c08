/* Prints this processor's limits under OMP_NUM_THREADS threads: float32 FLOP/s, bfloat16 dot-product FLOP/s
 * (0 without the instruction), and bytes/s, read plus written, of a copy with streaming stores. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define VECTOR_BYTES 64
#define STREAM(to, value) _mm512_stream_ps((float *)(to), value)
#elif defined(__AVX__)
#include <immintrin.h>
#define VECTOR_BYTES 32
#define STREAM(to, value) _mm256_stream_ps((float *)(to), value)
#else
#define VECTOR_BYTES 16
#define STREAM(to, value) (*(to) = (value))
#endif

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

/* Enough independent sums to hide the latency of every FMA pipe, and few enough to stay in registers. */
#if defined(__AVX512F__) || defined(__aarch64__)
enum { CHAINS = 24 };
#else
enum { CHAINS = 12 };
#endif
enum { LANES = VECTOR_BYTES / 4, STEPS = 1 << 20, REPEATS = 12, COPY_BYTES = 1 << 28 };

static volatile float opaque = 0.5f;
static vector *source, *target;

static inline __attribute__((always_inline)) double multiply_add(int bfloat16) {
    vector sums[CHAINS], factor = opaque - (vector){0};
    for (int chain = 0; chain < CHAINS; chain++)
        sums[chain] = opaque + factor;
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
        for (int chain = 0; chain < CHAINS; chain++) {
#if defined(__AVX512BF16__)
            if (bfloat16) {
                sums[chain] = _mm512_dpbf16_ps(sums[chain], (__m512bh)factor, (__m512bh)factor);
                continue;
            }
#endif
            sums[chain] = sums[chain] * factor + factor;
        }
    }
    vector total = factor;
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; chain++)
        total += sums[chain];
    volatile vector kept = total;
    (void)kept;
    return (bfloat16 ? 4.0 : 2.0) * LANES * CHAINS * STEPS;
}

static double float32_flops(void) { return multiply_add(0); }

static double bfloat16_flops(void) {
#if defined(__AVX512BF16__)
    return multiply_add(1);
#else
    return 0;
#endif
}

static double copied_bytes(void) {
    size_t count = COPY_BYTES / VECTOR_BYTES / omp_get_num_threads(), first = count * omp_get_thread_num();
    const vector *from = source + first;
    vector *to = target + first;
    for (size_t i = 0; i < count; i++)
        STREAM(to + i, from[i]);
    return 2.0 * count * VECTOR_BYTES;
}

static double best_rate(double (*work)(void)) {
    double best = 0;
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        double done = 0, start = omp_get_wtime();
#pragma omp parallel reduction(+ : done)
        done += work();
        double rate = done / (omp_get_wtime() - start);
        best = rate > best ? rate : best;
    }
    return best;
}

static vector *touched_buffer(void) {
    enum { HUGE_PAGE = 1 << 21 };
    vector *buffer = aligned_alloc(HUGE_PAGE, COPY_BYTES);
    if (!buffer)
        exit(EXIT_FAILURE);
    madvise(buffer, COPY_BYTES, MADV_HUGEPAGE); /* as NumPy does for large arrays */
    return memset(buffer, 1, COPY_BYTES);
}

int main(void) {
    source = touched_buffer();
    target = touched_buffer();
    printf("%g %g %g\n", best_rate(float32_flops), best_rate(bfloat16_flops), best_rate(copied_bytes));
    return 0;
}
