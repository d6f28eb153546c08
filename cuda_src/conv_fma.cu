// Any pass of a convolution, on the ordinary arithmetic units: see gather.cuh.
// A thread holds 8 x 4 results. The next slab of operands waits in registers while the current one is multiplied.
#include "tile_store.cuh"

constexpr int ROWS = 128, COLUMNS = 64, SLAB = 16;
// Terms that an image pass adds up before their sum moves to the total, of type SUM. The filter pass is cut short.
constexpr int RUN = 512;
constexpr int GATHERS = ROWS * SLAB / THREADS, FACTORS = COLUMNS * SLAB / THREADS;

struct Shared {
    Tables<ROWS, COLUMNS> tables;
    union alignas(16) {
        struct {
            Real gathered[SLAB][ROWS + 4], factor[SLAB][COLUMNS + 4];
        } slab;
        Results<ROWS, COLUMNS> results;
    };
};

struct Cell {
    int depth, across;
};

// The cell of a SLAB x ACROSS matrix that this thread moves in a turn.
template <int ACROSS> INLINE Cell cell_of(int turn, bool along_depth) {
    const int thread = threadIdx.x;
    return along_depth ? Cell{thread % SLAB, thread / SLAB + turn * (THREADS / SLAB)}
                       : Cell{thread / ACROSS + turn * (THREADS / ACROSS), thread % ACROSS};
}

INLINE void fill_slab(Shared &shared, const Element (&gathered)[GATHERS], const Element (&factor)[FACTORS],
                      bool gather_along_depth, bool factor_along_depth) {
    UNROLLED for (int turn = 0; turn < GATHERS; turn++) {
        const Cell cell = cell_of<ROWS>(turn, gather_along_depth);
        shared.slab.gathered[cell.depth][cell.across] = widen(gathered[turn]);
    }
    UNROLLED for (int turn = 0; turn < FACTORS; turn++) {
        const Cell cell = cell_of<COLUMNS>(turn, factor_along_depth);
        shared.slab.factor[cell.depth][cell.across] = widen(factor[turn]);
    }
}

KERNEL(sizeof(SUM) == 4 && INDEX_BITS == 32 ? 2 : 1) conv_fma(ARGUMENTS Convolution p) {
    Shared &shared = shared_memory<Shared>();
    const auto &rows = shared.tables.rows;
    const auto &depths = shared.tables.depths;
    // SOURCE_IS_PLANAR repeats the argument, so that a thread's cells lie at fixed distances and need no registers.
    constexpr bool gather_along_depth = FOR_FILTER == SOURCE_IS_PLANAR;
    const bool factor_along_depth = FOR_FILTER && p.image_is_planar;
    const int first_row = threadIdx.x / 16 * 4, first_column = threadIdx.x % 16 * 4;

    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        const Tile tile = shared.tables.begin(p, piece);
        Element gathered[GATHERS], factor[FACTORS];
        const auto fetch = [&](Index depth) {
            const int entry = shared.tables.reach(p, tile, depth);
            UNROLLED for (int turn = 0; turn < GATHERS; turn++) {
                const Cell cell = cell_of<ROWS>(turn, gather_along_depth);
                const Place row = rows.place[cell.across], deep = depths.place[entry + cell.depth];
                gathered[turn] = is_inside(p, row, deep) ? *source_at(p, tile.group_offset, row, deep) : Element();
            }
            UNROLLED for (int turn = 0; turn < FACTORS; turn++) {
                const Cell cell = cell_of<COLUMNS>(turn, factor_along_depth);
                factor[turn] = cell.across < tile.columns && depth + cell.depth < tile.end_depth
                                   ? *factor_at(p, depths.other[entry + cell.depth], tile.first_channel + cell.across)
                                   : Element();
            }
        };

        Real sums[8][4] = {};
        SUM totals[8][4] = {};
        if (tile.first_depth < tile.end_depth)
            fetch(tile.first_depth);
        for (Index depth = tile.first_depth; depth < tile.end_depth; depth += SLAB) {
            fill_slab(shared, gathered, factor, gather_along_depth, factor_along_depth);
            __syncthreads();
            if (depth + SLAB < tile.end_depth)
                fetch(depth + SLAB);
            UNROLLED for (int k = 0; k < SLAB; k++) {
                const auto b = load_pack<4>(&shared.slab.factor[k][first_column]);
                UNROLLED for (int half = 0; half < 2; half++) {
                    const auto a = load_pack<4>(&shared.slab.gathered[k][first_row + half * ROWS / 2]);
                    UNROLLED for (int i = 0; i < 4; i++) UNROLLED for (int j = 0; j < 4; j++) sums[4 * half + i][j] +=
                        a.at[i] * b.at[j];
                }
            }
            __syncthreads();
            if (!FOR_FILTER && (Unsigned)depth % RUN == RUN - SLAB)
                UNROLLED for (int i = 0; i < 8; i++) UNROLLED for (int j = 0; j < 4; j++) {
                    totals[i][j] += sums[i][j];
                    sums[i][j] = 0;
                }
        }
        UNROLLED for (int i = 0; i < 8; i++) UNROLLED for (int j = 0; j < 4; j++)
            shared.results[first_row + i % 4 + i / 4 * ROWS / 2][first_column + j] = totals[i][j] + sums[i][j];
        store_tile<ROWS, COLUMNS>(p, tile, shared.tables, shared.results);
    }
}
