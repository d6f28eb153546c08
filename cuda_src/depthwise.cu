// The passes of a convolution that writes few channels per group, depthwise above all: see gather.cuh.
//
// There is nothing for a matrix tile to share, so a tile's COLUMNS (4 to 64) run across groups, and each column
// gathers from its own. A thread takes four neighbouring columns, and is one of the LANES that share out the pixels.
#include "tile_store.cuh"

constexpr int COLUMNS = TILE_COLUMNS, FOUR = 4, LANES = THREADS * FOUR / COLUMNS;

INLINE int lane_of_thread(const Convolution &p) {
    return p.source_is_planar ? threadIdx.x % LANES : threadIdx.x / (COLUMNS / FOUR);
}

INLINE int column_of_thread(const Convolution &p) {
    return FOUR * (p.source_is_planar ? threadIdx.x / LANES : threadIdx.x % (COLUMNS / FOUR));
}

// A thread's columns. Those beyond the last channel repeat it, and are never stored.
struct Four {
    Index channel[FOUR], group_offset[FOUR];

    INLINE Four(const Convolution &p, Index first) {
        UNROLLED for (int j = 0; j < FOUR; j++) {
            channel[j] = lesser(first + j, p.channels - 1);
            group_offset[j] = p.outs.quotient(channel[j]) * p.ins.value * p.source.channel_step;
        }
    }

    INLINE void load_factors(const Convolution &p, Index other, Real (&values)[FOUR]) const {
        if (FOR_FILTER ? p.image_in_packs : p.source_in_packs)
            load_reals(factor_at(p, other, channel[0]), values);
        else
            UNROLLED for (int j = 0; j < FOUR; j++) values[j] = widen(*factor_at(p, other, channel[j]));
    }

    // sums[i] += G[rows[i]][deep] * factors. All loads are issued before the first is needed.
    template <int COUNT, class Sum>
    INLINE void add_products(const Convolution &p, const Place *rows, int row_step, const Place &deep,
                             const Real (&factors)[FOUR], Sum (&sums)[COUNT][FOUR]) const {
        Pack<Element, FOUR> gathered[COUNT] = {};
        if (p.source_in_packs) {
            UNROLLED for (int i = 0; i < COUNT; i++) {
                const Place row = rows[i * row_step];
                if (is_inside(p, row, deep))
                    gathered[i] = load_pack<FOUR>(source_at(p, group_offset[0], row, deep));
            }
        } else if (group_offset[0] == group_offset[FOUR - 1]) { // so one load serves all four
            UNROLLED for (int i = 0; i < COUNT; i++) {
                const Place row = rows[i * row_step];
                const Element value = is_inside(p, row, deep) ? *source_at(p, group_offset[0], row, deep) : Element();
                gathered[i] = {{value, value, value, value}};
            }
        } else {
            UNROLLED for (int i = 0; i < COUNT; i++) {
                const Place row = rows[i * row_step];
                if (is_inside(p, row, deep))
                    UNROLLED for (int j = 0; j < FOUR; j++) gathered[i].at[j] =
                        *source_at(p, group_offset[j], row, deep);
            }
        }
        UNROLLED for (int i = 0; i < COUNT; i++) UNROLLED for (int j = 0; j < FOUR; j++) sums[i][j] +=
            (Sum)widen(gathered[i].at[j]) * factors[j];
    }
};

#if FOR_FILTER
// A tile's rows are a few terms, which every thread holds; the lanes' sums are then added up in order.
constexpr int ROWS = 9, HELD = ROWS, ENTRY_STEP = LANES;
#else
// In a tile of four columns every thread is a lane, and eight rows for each would not fit in shared memory.
constexpr int HELD = COLUMNS == FOUR ? 16 / sizeof(Real) : 8, ROWS = HELD * LANES, ENTRY_STEP = 1;
#endif

struct Shared {
    Tables<ROWS, COLUMNS> tables;
    alignas(16) Results<HELD * LANES, COLUMNS> results;
};

KERNEL(sizeof(SUM) == 4 && INDEX_BITS == 32 ? 2 : 1) depthwise(ARGUMENTS Convolution p) {
    Shared &shared = shared_memory<Shared>();
    const auto &rows = shared.tables.rows;
    const auto &depths = shared.tables.depths;
    const int lane = lane_of_thread(p), column = column_of_thread(p), first_entry = FOR_FILTER ? lane : 0;

    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        const Tile tile = shared.tables.begin(p, piece);
        const Four four(p, tile.first_channel + column);
        SUM sums[HELD][FOUR] = {};
        for (Index depth = tile.first_depth; depth < tile.end_depth; depth += THREADS) {
            shared.tables.reach(p, tile, depth);
            const int entries = column < tile.columns ? lesser(THREADS, tile.end_depth - depth) : 0;
            for (int entry = first_entry; entry < entries; entry += ENTRY_STEP) {
                Real factors[FOUR];
                four.load_factors(p, depths.other[entry], factors);
                four.add_products(p, rows.place + (FOR_FILTER ? 0 : lane), FOR_FILTER ? 1 : LANES,
                                  Place(depths.place[entry]), factors, sums);
            }
        }
        UNROLLED for (int i = 0; i < HELD; i++)
            store_pack<FOUR>(&shared.results[i * LANES + lane][column],
                             {{(Real)sums[i][0], (Real)sums[i][1], (Real)sums[i][2], (Real)sums[i][3]}});
#if FOR_FILTER
        __syncthreads();
        for (int index = threadIdx.x; index < ROWS * COLUMNS; index += THREADS) {
            const int row = index / COLUMNS, at = index % COLUMNS;
            if (at >= tile.columns || !rows.place[row].exists())
                continue;
            Real sum = 0;
            for (int other = 0; other < LANES; other++)
                sum += shared.results[row * LANES + other][at];
            partial_at(p, tile, tile.row_tile * ROWS + row, at) = sum;
        }
#else
        store_tile<ROWS, COLUMNS>(p, tile, shared.tables, shared.results);
#endif
    }
}
