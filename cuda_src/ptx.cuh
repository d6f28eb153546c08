// All the inline PTX. The tests' emulator has a version of each function.
#pragma once
#ifdef __CUDACC__

__device__ inline char *dynamic_shared_memory() {
    extern __shared__ __align__(128) char block_memory[];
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

// Starts to copy 16 bytes from global to shared memory, or to write zeros where they are not `wanted`.
__device__ inline void start_copy(void *target, const void *source, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(target)), "l"(source), "r"(wanted ? 16 : 0)
                 : "memory");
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

#endif
