// Index arithmetic, and the rules that every kernel follows.
//
// A kernel takes one struct, which its launcher fills by name. The fields of all such structs are defined in
// _gpu/runtime/arguments.py, each with its meaning and unit. The compiler is given their declarations as macros, for
// FIELDS_OF, so a struct here adds only methods. A block has THREADS threads, and loops over the work that the grid
// does not cover.
//
// INDEX_BITS is 32 only where every count, position and offset of the launch is under 2^30.
// MOST_AXES bounds the rank of a Walk.
#pragma once

#include "ptx.cuh"

#define KERNEL(BLOCKS_PER_MULTIPROCESSOR)                                                                              \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
#define ARGUMENTS const __grid_constant__
#define FIELDS_OF(STRUCT) FIELDS_OF_##STRUCT
#define INLINE __device__ __forceinline__
#ifndef UNROLLED // the emulator may have its own
#define UNROLLED _Pragma("unroll")
#endif
#define NOT_UNROLLED _Pragma("unroll 1")

constexpr int THREADS = 256;

#if INDEX_BITS == 32
using Index = int;
using Unsigned = unsigned;
INLINE Unsigned high_product(Unsigned a, Unsigned b) { return __umulhi(a, b); }
#else
using Index = long long;
using Unsigned = unsigned long long;
INLINE Unsigned high_product(Unsigned a, Unsigned b) { return __umul64hi(a, b); }
#endif

struct Number {
    long long wide;
    INLINE operator Index() const { return (Index)wide; }
};

// Divides numbers that are not negative by a multiplication, after Granlund and Montgomery (1994).
struct Divisor {
    FIELDS_OF(Divisor); // in arguments.py

    INLINE Index quotient(Index number) const { return (high_product(number, multiplier) + number) >> (int)shift; }

    // Returns the remainder, and leaves the quotient in `number`.
    INLINE Index split(Index &number) const {
        const Index whole = number;
        number = quotient(whole);
        return whole - number * value;
    }
};

// Turns an index into an offset for each of several arrays. Axes run from the fastest to the slowest.
template <int ARRAYS> struct Walk {
    FIELDS_OF(Walk); // in arguments.py

    INLINE void advance(Index index, Index (&offset)[ARRAYS]) const {
        UNROLLED for (int at = 0; at < MOST_AXES && at < rank; at++) {
            const Index position = axis[at].length.split(index);
            UNROLLED for (int array = 0; array < ARRAYS; array++) offset[array] += position * axis[at].step[array];
        }
    }
};

INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }
INLINE Index greater(Index a, Index b) { return a > b ? a : b; }
INLINE bool is_within(Index position, Index length) { return (Unsigned)position < (Unsigned)length; }
INLINE Index first_of_thread() { return (Index)blockIdx.x * THREADS + (Index)threadIdx.x; }
INLINE Index threads_in_grid() { return (Index)gridDim.x * THREADS; }

// Neighbours in memory, moved by instructions of up to 16 bytes.
template <class Value, int COUNT, int BYTES = COUNT * sizeof(Value)>
struct alignas(COUNT == 1   ? alignof(Value)
               : BYTES < 16 ? BYTES
                            : 16) Pack {
    Value at[COUNT];
};

template <int COUNT, class Value> INLINE Pack<Value, COUNT> load_pack(const Value *first) {
    return *reinterpret_cast<const Pack<Value, COUNT> *>(first);
}

template <int COUNT, class Value> INLINE void store_pack(Value *first, const Pack<Value, COUNT> &pack) {
    *reinterpret_cast<Pack<Value, COUNT> *>(first) = pack;
}

// Adds the values of `count` threads, a power of 2, that lie `distance` apart. The one at `place` 0 gets their sum.
// The whole block must call it.
template <class Sum> INLINE Sum add_in_tree(Sum (&tree)[THREADS], Sum value, int place, int count, int distance) {
    __syncthreads();
    for (int half = count / 2; half > 0; half /= 2) {
        if (place >= half && place < 2 * half)
            tree[threadIdx.x] = value;
        __syncthreads();
        if (place < half)
            value += tree[threadIdx.x + half * distance];
    }
    return value;
}

// `Layout` may be smaller than what the launcher provides, never larger.
template <class Layout> INLINE Layout &shared_memory() {
    static_assert(sizeof(Layout) <= SHARED_BYTES);
    return *reinterpret_cast<Layout *>(dynamic_shared_memory());
}
