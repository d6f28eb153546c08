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
    void *partials; // [cut][sum][slot], or null
};

struct Nothing {
    template <class... Anything> INLINE Nothing operator()(const Anything &...) const { return {}; }
};

// Many threads of a block have the same slots. So each slot is read by one, and handed on through shared memory.
template <int ARRAYS, class Read, class Slot>
INLINE void read_slots(const Sweep<ARRAYS> &p, Index first_kept, int kept_lane, Read read, Slot (&slots)[WIDTH]) {
    auto &table = shared_memory<Slot[THREADS]>();
    const int lanes = p.fastest_is_kept ? WIDTH : 1, packs = p.fastest_is_kept ? THREADS / WIDTH : THREADS;
    const int lane = threadIdx.x % lanes, pack = threadIdx.x / lanes;
    const int count = lesser(1 << (int)p.kept_bits, p.kept.count - first_kept);
    for (int first = 0; first < count; first += packs) {
        if (first + pack < count) {
            Index at[ARRAYS] = {};
            p.kept.advance(first_kept + first + pack, at);
            table[lane * packs + pack] = read(at[SLOT] + lane * p.slot_step);
        }
        __syncthreads();
        if (kept_lane < count && is_within(kept_lane - first, packs))
            UNROLLED for (int mine = 0; mine < WIDTH; mine++) slots[mine] =
                table[(p.fastest_is_kept ? mine * packs : 0) + kept_lane - first];
        __syncthreads();
    }
}

// Takes read(slot) for each lane of the thread's pack. Then calls visit(offsets, those, sums) for each pack of its cut,
// and at last end(sums).
template <int SUMS, class Sum = Real, int ARRAYS, class Read, class Visit, class End = Nothing>
INLINE void run_sweep(const Sweep<ARRAYS> &p, Read read, Visit visit, End end = {}) {
    const int thread = threadIdx.x, kept_threads = 1 << (int)p.kept_bits, summed_threads = THREADS >> (int)p.kept_bits;
    const int summed_bits = 8 - (int)p.kept_bits;
    static_assert(THREADS == 1 << 8);
    const int kept_lane = p.fastest_is_kept ? thread & (kept_threads - 1) : thread >> summed_bits;
    const int summed_lane = p.fastest_is_kept ? thread >> (int)p.kept_bits : thread & (summed_threads - 1);

    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        Index cut = piece, origin[ARRAYS] = {};
        const Index first_kept = p.kept_blocks.split(cut) * kept_threads, kept = first_kept + kept_lane;
        decltype(read(0)) slots[WIDTH];
        if constexpr (sizeof *slots > sizeof(Nothing))
            read_slots(p, first_kept, kept_lane, read, slots);
        const bool active = kept < p.kept.count;
        Sum sums[SUMS ? SUMS : 1][WIDTH] = {};
        if (active) {
            p.kept.advance(kept, origin);
            const Index last = lesser((cut + 1) * p.cut_length, p.summed.count);
            for (Index index = cut * p.cut_length + summed_lane; index < last; index += summed_threads) {
                Index offset[ARRAYS];
                UNROLLED for (int array = 0; array < ARRAYS; array++) offset[array] = origin[array];
                p.summed.advance(index, offset);
                visit(offset, slots, sums);
            }
            end(sums);
        }
        if constexpr (SUMS > 0) {
            if (!p.partials)
                continue;
            auto &tree = shared_memory<Sum[SUMS][WIDTH][THREADS]>();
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
                    ((Sum *)p.partials)[(cut * SUMS + sum) * p.slots + origin[SLOT] + lane * p.slot_step] =
                        tree[sum][lane][thread];
            __syncthreads();
        }
    }
}
