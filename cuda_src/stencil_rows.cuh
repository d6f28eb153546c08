// How a thread of stencil.cu gets its rows of dy and x. Both ways ask for several rows before the first is needed.
//
// What a thread loads for a row is a list of entries, each of WIDTH channels: first the newest row of its window of dy,
// as [depth tap][column, from the right], and then, if dw is wanted, the positions of its cells in x, as [row][column].
#pragma once

#include "epilogue.cuh"
#include "sweep.cuh"

enum { IMAGE = 1, DEPTH, ROW, COLUMN, ARRAYS }; // coordinates; the last two count cells
constexpr int CELLS = 2, REACH = (SIDE + STRIDE - 1) / STRIDE, SPAN = CELLS + REACH - 1;
constexpr int DY_ENTRIES = DEPTH_TAPS * SPAN, X_ENTRIES = STRIDE * CELLS * STRIDE;

struct Stencil {
    FIELDS_OF(Stencil); // in arguments.py
};

// The cells that a thread takes in one turn. It goes through the rows from `top - (REACH - 1)`, to fill its window.
struct Strip {
    Index image, channel, depth;
    Index top, bottom, left; // in cells; `bottom` is the first row beyond it, and `top - REACH` if it is empty
};

// Where one entry lies in each row of a strip. Where it is outside its image it has no value, and is not used.
struct Source {
    const Element *data;
    Unsigned offset, step; // at row 0, where it may wrap; and from a row to the next
    Index first_row, end_row;

    INLINE bool exists(Index row) const { return row >= first_row && row < end_row; }
    INLINE const Element *at(Index row) const { return data + (Index)(offset + row * step); }
};

INLINE Unsigned offset_in(const Image &image, const Strip &strip, Unsigned d, Unsigned h, Unsigned w) {
    return strip.image * image.batch_step + strip.channel * image.channel_step + d * (Index)image.step[0] +
           h * (Index)image.step[1] + w * (Index)image.step[2];
}

INLINE Source source_of(const Stencil &p, const Strip &strip, int entry) {
    if (entry < DY_ENTRIES) {
        const Index d = strip.depth + p.axis[0].before - entry / SPAN, w = strip.left + CELLS - 1 - entry % SPAN;
        const bool inside = is_within(d, p.axis[0].output) && is_within(w, p.axis[2].output);
        const Index end_row = inside ? lesser(strip.bottom, p.axis[1].output) : 0;
        return {p.dy.data, offset_in(p.dy, strip, d, 0, w), (Unsigned)p.dy.step[1], 0, end_row};
    }
    // Row `row` reads x at the height row * STRIDE + h.
    const Index h = (entry - DY_ENTRIES) / (CELLS * STRIDE) - p.axis[1].before;
    const Index w = strip.left * STRIDE - p.axis[2].before + (entry - DY_ENTRIES) % (CELLS * STRIDE);
    const auto first_row_from = [&](Index height) { return (height - h + STRIDE - 1) / STRIDE; };
    const Index end_row = is_within(w, p.axis[2].input) ? lesser(strip.bottom, first_row_from(p.axis[1].input)) : 0;
    return {p.x.data, offset_in(p.x, strip, strip.depth, h, w), (Unsigned)p.x.step[1] * STRIDE,
            greater(strip.top, first_row_from(0)), end_row};
}

using Entry = Pack<Element, WIDTH>;

#if STAGED
// For 16-bit images whose channels are adjacent, in aligned eights. A thread has no registers for the sums of eight
// channels, so a team of neighbouring threads shares them. Each member copies some of the team's entries to shared
// memory, 16 bytes at a time, and then reads its own channels of them all.
constexpr int EIGHT = 8, TEAM = EIGHT / WIDTH, STAGES = 4;
constexpr int SPARE = 8; // entries after each line of a stage, which put a team's copies into different banks

// Calls use(row, entries) for each row of the strip. The whole block must call it.
template <int ENTRIES, class Use> INLINE void for_each_row(const Stencil &p, const Strip &strip, Use use) {
    constexpr int COPIES = (ENTRIES + TEAM - 1) / TEAM;
    auto &stages = shared_memory<Entry[STAGES][ENTRIES][THREADS + SPARE]>();
    const int member = threadIdx.x % TEAM, leader = threadIdx.x - member;
    Strip of_team = strip;
    of_team.channel -= member * WIDTH;
    Source sources[COPIES];
    UNROLLED for (int copy = 0; copy < COPIES; copy++) sources[copy] =
        source_of(p, of_team, lesser(member + copy * TEAM, ENTRIES - 1));

    // A group is committed even when it is empty, so that the count of pending groups stays the same.
    const Index first_row = strip.top - (REACH - 1), rows = p.strip_rows + REACH - 1;
    const auto start = [&](Index number) {
        const Index row = first_row + number;
        UNROLLED for (int copy = 0; copy < COPIES; copy++) {
            const int entry = member + copy * TEAM;
            const bool wanted = sources[copy].exists(row);
            if (entry < ENTRIES && row < strip.bottom)
                start_copy(&stages[(Unsigned)number % STAGES][entry][leader],
                           wanted ? sources[copy].at(row) : p.dy.data, wanted);
        }
        commit_copies();
    };
    for (int number = 0; number < STAGES - 1; number++)
        start(number);
    for (Index number = 0; number < rows; number++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads(); // this row is whole, and every thread has left the one before
        start(number + STAGES - 1);
        if (first_row + number < strip.bottom) {
            Entry entries[ENTRIES];
            UNROLLED for (int entry = 0; entry < ENTRIES; entry++) entries[entry] =
                stages[(Unsigned)number % STAGES][entry][threadIdx.x];
            use(first_row + number, entries);
        }
    }
    __syncthreads();
}
#else
constexpr int REGISTERS_AHEAD = 28, MOST_ROWS_AHEAD = 6; // for loads in flight; each row repeats the code

// Calls use(row, entries) for each row of the strip.
template <int ENTRIES, class Use> INLINE void for_each_row(const Stencil &p, const Strip &strip, Use use) {
    constexpr int FITTING = REGISTERS_AHEAD / (ENTRIES * WIDTH * sizeof(Real) / 4); // once they are widened
    constexpr int ROWS_AHEAD = FITTING < 1 ? 1 : FITTING < MOST_ROWS_AHEAD ? FITTING : MOST_ROWS_AHEAD;
    for (Index first = strip.top - (REACH - 1); first < strip.bottom; first += ROWS_AHEAD) {
        Entry entries[ROWS_AHEAD][ENTRIES];
        UNROLLED for (int ahead = 0; ahead < ROWS_AHEAD; ahead++) UNROLLED for (int at = 0; at < ENTRIES; at++) {
            const Source source = source_of(p, strip, at);
            if (source.exists(first + ahead))
                entries[ahead][at] = load_pack<WIDTH>(source.at(first + ahead));
        }
        UNROLLED for (int ahead = 0; ahead < ROWS_AHEAD; ahead++) use(first + ahead, entries[ahead]);
    }
}
#endif
