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
    FIELDS_OF(Sweep); // in arguments.py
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

// The packs of one cut that fall to a thread. It takes one in each turn.
template <int ARRAYS> struct Cut {
    const Walk<ARRAYS> &summed;
    Index origin[ARRAYS];   // the offsets of the thread's place on the kept axes
    Index first, step, end; // on the summed axes; `end` is 0 for a thread that has no such place
    Index turns;            // the same in the whole block, so a thread may have no pack in the last

    INLINE bool has(Index turn) const { return first + turn * step < end; }

    // Of a pack that it has.
    INLINE void locate(Index turn, Index (&offset)[ARRAYS]) const {
        UNROLLED for (int array = 0; array < ARRAYS; array++) offset[array] = origin[array];
        summed.advance(first + turn * step, offset);
    }
};

// For each of the block's cuts, takes read(slot) for each lane of the thread's packs, calls work(cut, those, sums) on
// every thread, and stores the block's totals of the sums. `work` may use shared memory, and must end with a barrier
// then.
template <int SUMS, class Sum = Real, int ARRAYS, class Read, class Work>
INLINE void for_each_cut(const Sweep<ARRAYS> &p, Read read, Work work) {
    const int thread = threadIdx.x, kept_threads = 1 << (int)p.kept_bits, summed_threads = THREADS >> (int)p.kept_bits;
    const int summed_bits = 8 - (int)p.kept_bits;
    static_assert(THREADS == 1 << 8);
    const int kept_lane = p.fastest_is_kept ? thread & (kept_threads - 1) : thread >> summed_bits;
    const int summed_lane = p.fastest_is_kept ? thread >> (int)p.kept_bits : thread & (summed_threads - 1);

    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        Index number = piece;
        const Index first_kept = p.kept_blocks.split(number) * kept_threads, kept = first_kept + kept_lane;
        decltype(read(0)) slots[WIDTH];
        if constexpr (sizeof *slots > sizeof(Nothing))
            read_slots(p, first_kept, kept_lane, read, slots);
        const bool active = kept < p.kept.count;
        const Index start = number * p.cut_length, end = lesser(start + p.cut_length, p.summed.count);
        const Index turns = (end - start + summed_threads - 1) >> summed_bits;
        Cut<ARRAYS> cut = {p.summed, {}, start + summed_lane, summed_threads, active ? end : 0, turns};
        if (active)
            p.kept.advance(kept, cut.origin);
        Sum sums[SUMS ? SUMS : 1][WIDTH] = {};
        work(cut, slots, sums);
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
                    ((Sum *)p.partials)[(number * SUMS + sum) * p.slots + cut.origin[SLOT] + lane * p.slot_step] =
                        tree[sum][lane][thread];
            __syncthreads();
        }
    }
}

// The same, where the work is visit(offsets, slots, sums) for one pack after another.
template <int SUMS, int ARRAYS, class Read, class Visit>
INLINE void run_sweep(const Sweep<ARRAYS> &p, Read read, Visit visit) {
    for_each_cut<SUMS>(p, read, [&](const Cut<ARRAYS> &cut, const auto &slots, auto &sums) {
        for (Index turn = 0; cut.has(turn); turn++) {
            Index offset[ARRAYS];
            cut.locate(turn, offset);
            visit(offset, slots, sums);
        }
    });
}
