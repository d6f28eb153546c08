// The functions of cuda_src/ptx.cuh.
//
// A kernel and its emulator could share a mistake about which lane holds which element. So the layouts here are not
// worked out as the kernels' are: they are the strides that NVIDIA's CUTLASS gives for each instruction, in
// cute/atom/mma_traits_sm80.hpp (SM80_16x8x16_F32F16F16F32_TN) and copy_traits_sm75.hpp (U32x4_LDSM_N, U16x8_LDSM_T).
#pragma once

namespace emulator {

alignas(128) static char dynamic_shared[MOST_DYNAMIC_SHARED];

// Where a lane's value lies: the sum of each digit of (lane % 4, lane / 4; the value's bits) times its stride.
struct Layout {
    int lane_strides[2], value_strides[3];

    constexpr int place(int lane, int value) const {
        return lane % 4 * lane_strides[0] + lane / 4 * lane_strides[1] + (value & 1) * value_strides[0] +
               (value >> 1 & 1) * value_strides[1] + (value >> 2) * value_strides[2];
    }
};

constexpr Layout A = {{32, 1}, {16, 8, 128}}; // at m + 16 k
constexpr Layout B = {{16, 1}, {8, 64}};      // at n + 8 k
constexpr Layout C = {{32, 1}, {16, 8}};      // at m + 16 n
// In the 32 rows of 8 that the lanes name. CUTLASS counts these in bits.
constexpr Layout LOADED = {{2, 8}, {1, 64, 128}};
constexpr Layout LOADED_TRANSPOSED = {{16, 1}, {8, 64, 128}};

} // namespace emulator

inline char *dynamic_shared_memory() { return emulator::dynamic_shared; }

inline float float_from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short half_from_float(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

inline unsigned short bfloat_from_float(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

using emulator::commit_copies;
using emulator::start_copy;
template <int PENDING> void wait_for_copies() { emulator::wait_for_copies(PENDING); }

template <bool TRANSPOSED> UNCHECKED void load_matrices(unsigned (&pairs)[4], const void *row) {
    using namespace emulator;
    check_alignment(row, 16);
    check_access(row, 16, false, __builtin_return_address(0));
    Offer mine = {};
    __builtin_memcpy(mine.halves, row, 16);
    const Offer *rows = exchange(mine);
    const int me = lane();
    for (int value = 0; value < 8; value++) {
        const int place = (TRANSPOSED ? LOADED_TRANSPOSED : LOADED).place(me, value);
        mine.halves[value] = rows[place / 8].halves[place % 8];
    }
    __builtin_memcpy(pairs, mine.words, 16);
}

template <bool BFLOAT>
UNCHECKED void multiply_matrices(float (&c)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
    using namespace emulator;
    // Lane 0 runs first, and the others follow before any other warp does. It unpacks the matrices for them all.
    static float whole_a[16 * 16] = {1}, whole_b[8 * 16] = {1}; // not zero, so not taken for shared memory
    note_matrix_product();
    const Offer *offers = exchange({{a[0], a[1], a[2], a[3], b_low, b_high}});
    const int me = lane();
    for (int from = 0; from < WARP && me == 0; from++)
        for (int value = 0; value < 12; value++) {
            const unsigned short bits = offers[from].halves[value];
            (value < 8 ? whole_a[A.place(from, value)] : whole_b[B.place(from, value - 8)]) =
                BFLOAT ? __builtin_bit_cast(float, (unsigned)bits << 16) : (float)__builtin_bit_cast(_Float16, bits);
        }
    for (int value = 0; value < 4; value++) {
        const int m = C.place(me, value) % 16, n = C.place(me, value) / 16;
        float sum = c[value];
        for (int k = 0; k < 16; k++)
            sum += whole_a[m + 16 * k] * whole_b[n + 8 * k];
        c[value] = sum;
    }
}
