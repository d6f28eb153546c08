// One pass over equally shaped arrays that may also sum over some of their axes.
//
// Parameters and sums belong to slots. The kept axes pick the slot and the summed axes do not, so a thread stays
// at one place of the kept axes, with its parameters in registers, and runs over a cut of the summed ones. It takes
// WIDTH neighbours of the fastest axis at a time: WIDTH slots if that axis is kept, else one.
#pragma once

#include "elements.cuh"

// Array 0 is the slot; the kernel names the others.
constexpr int SLOT = 0;

template <int ARRAYS> struct Sweep {
    Walk<ARRAYS> kept, summed; // in packs
    Divisor kept_blocks;
    Number pieces, cut_length;
    Number kept_bits; // a block has 2^kept_bits threads along the kept axes, and the rest along the summed
    Number fastest_is_kept;
    Number slot_step; // within a pack
    Number slots;
    Real *partials; // [cut][sum][slot], or null
};

// Calls begin(lane, slot) for each lane of the thread's pack, then visit(offsets, sums) for each pack of its cut.
template <int SUMS, int ARRAYS, class Begin, class Visit>
INLINE void run_sweep(const Sweep<ARRAYS> &p, Begin begin, Visit visit) {
    const int thread = threadIdx.x, kept_threads = 1 << (int)p.kept_bits, summed_threads = THREADS >> (int)p.kept_bits;
    const int summed_bits = 8 - (int)p.kept_bits;
    static_assert(THREADS == 1 << 8);
    const int kept_lane = p.fastest_is_kept ? thread & (kept_threads - 1) : thread >> summed_bits;
    const int summed_lane = p.fastest_is_kept ? thread >> (int)p.kept_bits : thread & (summed_threads - 1);

    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        Index cut = piece, origin[ARRAYS] = {};
        const Index kept = p.kept_blocks.split(cut) * kept_threads + kept_lane;
        const bool active = kept < p.kept.count;
        Real sums[SUMS ? SUMS : 1][WIDTH] = {};
        if (active) {
            p.kept.advance(kept, origin);
            UNROLLED for (int lane = 0; lane < WIDTH; lane++) begin(lane, origin[SLOT] + lane * p.slot_step);
            const Index end = lesser((cut + 1) * p.cut_length, p.summed.count);
            for (Index index = cut * p.cut_length + summed_lane; index < end; index += summed_threads) {
                Index offset[ARRAYS];
                UNROLLED for (int array = 0; array < ARRAYS; array++) offset[array] = origin[array];
                p.summed.advance(index, offset);
                visit(offset, sums);
            }
        }
        if constexpr (SUMS > 0) {
            if (!p.partials)
                continue;
            auto &tree = shared_memory<Real[SUMS][WIDTH][THREADS]>();
            const int lanes = p.fastest_is_kept ? WIDTH : 1, neighbour = p.fastest_is_kept ? kept_threads : 1;
            UNROLLED for (int sum = 0; sum < SUMS; sum++) UNROLLED for (int lane = WIDTH - 1; lane >= 0; lane--) {
                if (lane < lanes)
                    tree[sum][lane][thread] = sums[sum][lane];
                else
                    sums[sum][0] += sums[sum][lane];
            }
            for (int half = summed_threads / 2; half > 0; half /= 2) {
                __syncthreads();
                for (int sum = 0; sum < SUMS && summed_lane < half; sum++)
                    for (int lane = 0; lane < lanes; lane++)
                        tree[sum][lane][thread] += tree[sum][lane][thread + half * neighbour];
            }
            for (int sum = 0; sum < SUMS && active && summed_lane == 0; sum++)
                for (int lane = 0; lane < lanes; lane++)
                    p.partials[(cut * SUMS + sum) * p.slots + origin[SLOT] + lane * p.slot_step] =
                        tree[sum][lane][thread];
            __syncthreads();
        }
    }
}
