// CUDA's keywords and built-ins, for g++. The stand-in for nvcc puts this before every file.
#pragma once

#include "../abi.h"
#include <math.h>

#define __global__ __attribute__((used, section(".text.kernels"))) // the stand-in finds kernels by this
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx emulator::indices.thread
#define blockIdx emulator::indices.block
#define blockDim emulator::indices.block_size
#define gridDim emulator::indices.grid_size
#define __syncthreads emulator::wait_for_block

// In a rolled loop one instruction would stand for several, and a lane that skips one would be matched with the next.
#ifdef COUNTED
#define UNROLLED _Pragma("GCC unroll 64")
#endif

// For code that stands for an instruction, whose accesses are not the kernel's.
#define UNCHECKED __attribute__((no_sanitize("thread", "undefined"), noinline)) inline

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __shfl_xor_sync(unsigned, unsigned value, int distance) {
    return emulator::exchange_with_neighbour(value, distance);
}
inline void sincos(float angle, float *sine, float *cosine) { sincosf(angle, sine, cosine); } // PyCUDA's headers use it

#include "instructions.h"
