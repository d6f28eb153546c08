// The functions of cuda_src/ptx.cuh.
//
// A kernel and its emulator could share a mistake about which lane holds which element. So the layouts here are not
// worked out as the kernels' are: they are the strides that NVIDIA's CUTLASS gives for each instruction, in
// cute/atom/mma_traits_sm80.hpp (SM80_16x8x16_F32F16F16F32_TN) and copy_traits_sm75.hpp (U32x4_LDSM_N, U16x8_LDSM_T).
#pragma once

namespace emulator {

alignas(1024) static char dynamic_shared[MOST_DYNAMIC_SHARED];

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

inline unsigned shared_address(const void *pointer) { return (const char *)pointer - emulator::dynamic_shared; }

inline float float_from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short half_from_float(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

inline unsigned short bfloat_from_float(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

using emulator::commit_copies;
template <bool THROUGH_L1 = false> __forceinline__ void start_copy(void *target, const void *source, bool wanted) {
    emulator::start_copy(target, source, wanted);
}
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

// Hopper's products are done at once here, so there is nothing to order or to wait for.
inline void publish_to_products() {}
inline void begin_products() {}
inline void commit_products() {}
template <int EIGHTS> void finish_products(float (&)[EIGHTS][4]) {}

namespace emulator {

// An operand with the 128-byte swizzle, by the "canonical layouts" of the PTX manual. `across` is A's row or B's
// column.
UNCHECKED const unsigned short *element_of(unsigned long long descriptor, bool is_k_major, int across, int k) {
    const unsigned start = descriptor % 0x4000 * 16, leading = (descriptor >> 16) % 0x4000 * 16,
                   stride = (descriptor >> 32) % 0x4000 * 16;
    const unsigned plain = is_k_major ? start + across % 8 * 128 + across / 8 * stride + k * 2
                                      : start + across % 64 * 2 + across / 64 * leading + k % 8 * 128 + k / 8 * stride;
    return (const unsigned short *)(dynamic_shared + (plain ^ (plain >> 7 & 7) << 4));
}

} // namespace emulator

template <bool BFLOAT, bool A_IS_TRANSPOSED, int EIGHTS>
UNCHECKED void start_product(float (&c)[EIGHTS][4], unsigned long long a, unsigned long long b) {
    using namespace emulator;
    // Lane 0 runs first, and the others follow before any other warp does. It reads the matrices for them all.
    static float whole_a[16][16] = {{1}}, whole_b[8 * EIGHTS][16] = {{1}}; // not zero, so not taken for shared memory
    note_matrix_product();
    exchange({});
    const int me = lane(), first_row = threadIdx.x / WARP % 4 * 16;
    for (int across = -16; across < 8 * EIGHTS && me == 0; across++)
        for (int k = 0; k < 16; k++) {
            const unsigned short *bits = across < 0 ? element_of(a, !A_IS_TRANSPOSED, first_row + across + 16, k)
                                                    : element_of(b, false, across, k);
            check_access(bits, 2, false, nullptr);
            (across < 0 ? whole_a[across + 16] : whole_b[across])[k] =
                BFLOAT ? __builtin_bit_cast(float, (unsigned)*bits << 16) : (float)__builtin_bit_cast(_Float16, *bits);
        }
    for (int eight = 0; eight < EIGHTS; eight++)
        for (int value = 0; value < 4; value++) {
            const int m = C.place(me, value) % 16, n = 8 * eight + C.place(me, value) / 16;
            for (int k = 0; k < 16; k++)
                c[eight][value] += whole_a[m][k] * whole_b[n][k];
        }
}
