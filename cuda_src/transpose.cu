// target = source, where the two have different fastest axes. Tiles turn in shared memory, so that reads run along the
// source's fastest axis and writes along the target's. A tile has READ_SIDE elements of the first, and WRITTEN_SIDE of
// the other.
#include "elements.cuh"

constexpr int TURNS = READ_SIDE * WRITTEN_SIDE / THREADS;
enum { TARGET, SOURCE };

struct Transposition {
    FIELDS_OF(Transposition); // in arguments.py
};

// A thread's elements of a tile in one of the arrays. It stays at one place `along` that array's fastest axis, of which
// the tile has SIDE elements, and takes another line in each turn.
template <int SIDE> struct Elements {
    static constexpr int TURN_LINES = THREADS / SIDE;
    int along, first_line;
    Index lines_left;
    Unsigned first_offset, line_step; // the offset may wrap where the thread has no element

    template <class Fast, class Slow>
    INLINE Elements(int array, Index origin, const Fast &fast, Index fast_start, const Slow &slow, Index slow_start) {
        along = threadIdx.x % SIDE, first_line = threadIdx.x / SIDE;
        lines_left = fast_start + along < fast.length ? slow.length - slow_start - first_line : 0;
        line_step = (Index)slow.step[array];
        first_offset =
            origin + Unsigned(fast_start + along) * (Index)fast.step[array] + (slow_start + first_line) * line_step;
    }

    INLINE bool has(int turn) const { return turn * TURN_LINES < lines_left; }
    INLINE int line(int turn) const { return first_line + turn * TURN_LINES; }
    INLINE Index offset(int turn) const { return first_offset + turn * TURN_LINES * line_step; }
};

KERNEL(4) transpose(ARGUMENTS Transposition p) {
    auto &tile = shared_memory<Element[WRITTEN_SIDE][READ_SIDE + 1]>();
    for (Index index = blockIdx.x; index < p.tiles; index += gridDim.x) {
        Index rest = index, origin[2] = {};
        const Index read = p.read.tiles.split(rest) * READ_SIDE, written = p.written.tiles.split(rest) * WRITTEN_SIDE;
        p.others.advance(rest, origin);
        const Elements<READ_SIDE> loaded(SOURCE, origin[SOURCE], p.read, read, p.written, written);
        const Elements<WRITTEN_SIDE> stored(TARGET, origin[TARGET], p.written, written, p.read, read);
        Element values[TURNS] = {};
        UNROLLED for (int turn = 0; turn < TURNS; turn++) if (loaded.has(turn)) values[turn] =
            p.source[loaded.offset(turn)];
        UNROLLED for (int turn = 0; turn < TURNS; turn++) tile[loaded.line(turn)][loaded.along] = values[turn];
        __syncthreads();
        UNROLLED for (int turn = 0; turn < TURNS; turn++) if (stored.has(turn)) p.target[stored.offset(turn)] =
            tile[stored.along][stored.line(turn)];
        __syncthreads();
    }
}
