// All the inline PTX. The tests' emulator has a version of each function.
#pragma once
#ifdef __CUDACC__

__device__ inline char *dynamic_shared_memory() {
    extern __shared__ __align__(1024) char block_memory[]; // as the swizzle of slab.cuh needs
    return block_memory;
}

__device__ inline float float_from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short half_from_float(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline unsigned short bfloat_from_float(float value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline unsigned shared_address(const void *pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

#define CP_ASYNC(CACHE)                                                                                                \
    asm volatile("cp.async." CACHE ".shared.global [%0], [%1], 16, %2;"                                                \
                 :                                                                                                     \
                 : "r"(shared_address(target)), "l"(source), "r"(wanted ? 16 : 0)                                      \
                 : "memory")

// Starts to copy 16 bytes from global to shared memory. Where they are not `wanted` it writes zeros, and reads nothing.
template <bool THROUGH_L1 = false> __device__ inline void start_copy(void *target, const void *source, bool wanted) {
    if constexpr (THROUGH_L1)
        CP_ASYNC("ca");
    else
        CP_ASYNC("cg");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for this thread's copies, but for the last PENDING committed groups.
template <int PENDING> __device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of 16-bit values. Lane 8 * i + r names row r of matrix i.
// Lane 4 * g + q receives in pairs[i] the elements (g, 2q) and (g, 2q + 1) of matrix i, or of its transpose.
template <bool TRANSPOSED> __device__ inline void load_matrices(unsigned (&pairs)[4], const void *row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(shared_address(row))
                     : "memory");
}

#define MMA_M16N8K16(TYPE)                                                                                             \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                                        \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                     \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

// C[16][8] += A[16][16] * B[16][8] across a warp. In lane 4 * g + q:
//   a[i] is A[g + 8 * (i % 2)][2q + 8 * (i / 2)] and its right neighbour;
//   b_low is B[2q][g] and the element below it, and b_high the same 8 rows further down;
//   c[i] is C[g + 8 * (i / 2)][2q + i % 2].
template <bool BFLOAT>
__device__ inline void multiply_matrices(float (&c)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
    if constexpr (BFLOAT)
        MMA_M16N8K16("bf16");
    else
        MMA_M16N8K16("f16");
}

// ---- Hopper's products, by a warpgroup of four warps. They read shared memory, and run in the background.

// Before the barrier after which a product reads what this thread has written to shared memory.
__device__ inline void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

// Waits for the committed products. Naming their sums keeps the compiler from reading them earlier.
template <int EIGHTS> __device__ inline void finish_products(float (&c)[EIGHTS][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
    _Pragma("unroll") for (int n = 0; n < EIGHTS; n++) asm volatile("" : "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]),
                                                                    "+f"(c[n][3]) : : "memory");
}

// The descriptors are operands 0 and 1, so that the numbers of the sums do not depend on their count.
#define SUMS_OF_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define SUMS_OF_64 SUMS_OF_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define SUMS_OF_128                                                                                                    \
    SUMS_OF_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"                      \
               ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define BIND_8(N) "+f"(c[N][0]), "+f"(c[N][1]), "+f"(c[N][2]), "+f"(c[N][3])
#define BIND_32(N) BIND_8(N), BIND_8(N + 1), BIND_8(N + 2), BIND_8(N + 3)
#define BIND_64(N) BIND_32(N), BIND_32(N + 4)
#define BIND_128(N) BIND_64(N), BIND_64(N + 8)
#define WGMMA(COLUMNS, TYPE, TRANSPOSE_A)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" SUMS_OF_##COLUMNS          \
                 "}, "                                                                                                 \
                 "%0, %1, 1, 1, 1, " #TRANSPOSE_A ", 1;"                                                               \
                 : "+l"(a), "+l"(b), BIND_##COLUMNS(0)                                                                 \
                 :                                                                                                     \
                 : "memory")
#define WGMMA_IF(COLUMNS)                                                                                              \
    if constexpr (8 * EIGHTS == COLUMNS && BFLOAT && A_IS_TRANSPOSED)                                                  \
        WGMMA(COLUMNS, "bf16", 1);                                                                                     \
    else if constexpr (8 * EIGHTS == COLUMNS && BFLOAT)                                                                \
        WGMMA(COLUMNS, "bf16", 0);                                                                                     \
    else if constexpr (8 * EIGHTS == COLUMNS && A_IS_TRANSPOSED)                                                       \
        WGMMA(COLUMNS, "f16", 1);                                                                                      \
    else if constexpr (8 * EIGHTS == COLUMNS)                                                                          \
    WGMMA(COLUMNS, "f16", 0)

// Starts C[64][8 * EIGHTS] += A[64][16] * B[16][8 * EIGHTS], where `a` and `b` are descriptors: see slab.cuh.
// A lies in memory as [16][64] if it is transposed. Warp w of the four has the rows from 16 * w, and its c[n] is the
// columns from 8 * n, spread over the lanes as in multiply_matrices.
template <bool BFLOAT, bool A_IS_TRANSPOSED, int EIGHTS>
__device__ inline void start_product(float (&c)[EIGHTS][4], unsigned long long a, unsigned long long b) {
    static_assert(EIGHTS == 4 || EIGHTS == 8 || EIGHTS == 16);
    WGMMA_IF(32);
    WGMMA_IF(64);
    WGMMA_IF(128);
}

#endif
