// Any pass of a 16-bit convolution, on the tensor cores: see gather.cuh.
//
// Both factors have their channels adjacent in memory, in aligned eights, and are copied to shared memory as they lie
// there, into a ring of STAGES slabs. So a slab is [depth][column], and [row][depth] in an image pass but [depth][row]
// in the filter pass. COLUMNS is 32, 64 or 128. If SOURCE_IS_THIN, a pixel fills only half a sector, so the L1 cache
// keeps the rest for its neighbour. Otherwise that cache only slows the copies.
//
// With WARPGROUPS, Hopper's instructions multiply straight from shared memory, and a warp holds 16 whole rows. Without,
// a warp loads its operands into registers, and holds 32 columns of a share of the rows.
#include "slab.cuh"
#include "tile_store.cuh"

constexpr int ROWS = 128, COLUMNS = TILE_COLUMNS, SLAB = 64;
constexpr int WARP_COLUMNS = WARPGROUPS ? COLUMNS : 32, WARPS_ACROSS = COLUMNS / WARP_COLUMNS;
constexpr int WARP_ROWS = ROWS * WARPS_ACROSS / (THREADS / 32);

using Gathered = Matrix<FOR_FILTER ? SLAB : ROWS, FOR_FILTER ? ROWS : SLAB>;
using Factor = Matrix<SLAB, COLUMNS>;
using TileTables = Tables<ROWS, COLUMNS, EIGHT>;
using Sums = float[WARP_ROWS / 16][WARP_COLUMNS / 8][4];

struct Slab {
    Gathered gathered;
    Factor factor;
};

struct Shared {
    union {
        Slab slab[STAGES];
        Results<ROWS, COLUMNS> results;
    };
    TileTables tables;
};

// The rows that a thread copies are the same in every slab, so it keeps their places in registers.
struct RowPlaces {
    static constexpr int COUNT = FOR_FILTER ? 1 : Gathered::TURNS;
    Place at[COUNT];

    INLINE RowPlaces(const TileTables &tables) {
        UNROLLED for (int turn = 0; turn < COUNT; turn++) at[turn] =
            tables.rows.place[FOR_FILTER ? Gathered::eight_of_thread() / EIGHT
                                         : Gathered::first_line_of_thread() + turn * Gathered::TURN_LINES];
    }
};

// `entry` is the slab's first in the table of depths. The table is read before the first copy, which the compiler would
// not move a read across.
INLINE void start_gathered(const Convolution &p, const Tile &tile, const TileTables &tables, const RowPlaces &rows,
                           int entry, Gathered &target) {
    constexpr int DEPTHS = FOR_FILTER ? Gathered::TURNS : 1;
    const int first =
        FOR_FILTER ? entry + Gathered::first_line_of_thread() : entry / EIGHT + Gathered::eight_of_thread() / EIGHT;
    Place depths[DEPTHS];
    UNROLLED for (int turn = 0; turn < DEPTHS; turn++) depths[turn] =
        tables.depths.place[first + turn * Gathered::TURN_LINES];
    UNROLLED for (int turn = 0; turn < Gathered::TURNS; turn++) {
        const Place &row = rows.at[FOR_FILTER ? 0 : turn], &deep = depths[FOR_FILTER ? turn : 0];
        start_copy<SOURCE_IS_THIN>(target.target_of_thread(turn), source_at(p, tile.group_offset, row, deep),
                                   is_inside(p, row, deep));
    }
}

INLINE void start_factor(const Convolution &p, const Tile &tile, const TileTables &tables, Index depth, int entry,
                         Factor &target) {
    constexpr int ENTRY_LINES = FOR_FILTER ? 1 : EIGHT; // that share an entry of the table
    const int line = Factor::first_line_of_thread(), along = Factor::eight_of_thread();
    if (along >= COLUMNS)
        return;
    const Index lines_left = along < tile.columns ? tile.end_depth - depth - line : 0;
    const Index *others = &tables.depths.other[entry / ENTRY_LINES + line / ENTRY_LINES];
    const Index channel = tile.first_channel + (along < tile.columns ? along : 0);
    Index offsets[Factor::TURNS];
    UNROLLED for (int turn = 0; turn < Factor::TURNS; turn++) offsets[turn] =
        others[turn * Factor::TURN_LINES / ENTRY_LINES] + line % ENTRY_LINES * p.pitch;
    UNROLLED for (int turn = 0; turn < Factor::TURNS; turn++) start_copy(
        target.target_of_thread(turn), factor_at(p, offsets[turn], channel), turn * Factor::TURN_LINES < lines_left);
}

// Adds a slab's product to the sums. `meanwhile` starts the copies of a later slab.
#if WARPGROUPS
template <class Work> INLINE void multiply_slab(Slab &slab, int first_row, int, Sums &sums, Work meanwhile) {
    const unsigned row = (unsigned)first_row / 64 * 64; // the warpgroup's first
    begin_products();
    UNROLLED for (int k = 0; k < SLAB; k += 16) {
        const auto a = FOR_FILTER ? slab.gathered.descriptor(k, row) : slab.gathered.descriptor(row, k);
        start_product<KIND == BFLOAT16, FOR_FILTER>(sums[0], a, slab.factor.descriptor(k, 0));
    }
    commit_products();
    meanwhile();
    finish_products(sums[0]);
}
#else
template <class Work>
INLINE void multiply_slab(Slab &slab, int first_row, int first_column, Sums &sums, Work meanwhile) {
    const int lane = threadIdx.x % 32;
    meanwhile();
    UNROLLED for (int k = 0; k < SLAB; k += 16) {
        unsigned b[2][4];
        UNROLLED for (int n = 0; n < 2; n++)
            load_matrices<true>(b[n], slab.factor.at(k + lane % 16, first_column + 16 * n + lane / 16 * 8));
        UNROLLED for (int m = 0; m < WARP_ROWS / 16; m++) {
            unsigned a[4];
            const int row = first_row + 16 * m;
            if constexpr (FOR_FILTER)
                load_matrices<true>(a, slab.gathered.at(k + lane / 16 * 8 + lane % 8, row + lane / 8 % 2 * 8));
            else
                load_matrices<false>(a, slab.gathered.at(row + lane % 16, k + lane / 16 * 8));
            UNROLLED for (int n = 0; n < 4; n++)
                multiply_matrices<KIND == BFLOAT16>(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
    }
}
#endif

KERNEL(INDEX_BITS == 32 ? BLOCKS : 1) conv_mma(ARGUMENTS Convolution p) {
    Shared &shared = shared_memory<Shared>();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first_row = warp / WARPS_ACROSS * WARP_ROWS, first_column = warp % WARPS_ACROSS * WARP_COLUMNS;

    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        const Tile tile = shared.tables.begin(p, piece);
        const RowPlaces rows(shared.tables);
        // A group is committed even when it is empty, so that the count of pending groups stays the same.
        const auto start = [&](Index depth, int stage) {
            if (depth < tile.end_depth) {
                const int entry = shared.tables.reach(p, tile, depth);
                start_gathered(p, tile, shared.tables, rows, entry, shared.slab[stage].gathered);
                start_factor(p, tile, shared.tables, depth, entry, shared.slab[stage].factor);
            }
            commit_copies();
        };
        for (int stage = 0; stage < STAGES - 1; stage++)
            start(tile.first_depth + stage * SLAB, stage);
        Sums sums = {};
        int current = 0, vacant = STAGES - 1;
        for (Index depth = tile.first_depth; depth < tile.end_depth; depth += SLAB) {
            wait_for_copies<STAGES - 2>();
#if WARPGROUPS
            publish_to_products();
#endif
            __syncthreads(); // the current slab is whole, and every warp has left the vacant one
            multiply_slab(shared.slab[current], first_row, first_column, sums,
                          [&] { start(depth + (STAGES - 1) * SLAB, vacant); });
            vacant = current;
            current = current + 1 < STAGES ? current + 1 : 0;
        }
        __syncthreads();
        UNROLLED for (int eight = 0; eight < WARP_ROWS / 8; eight++) {
            Real *row = shared.results[first_row + 8 * eight + lane / 4] + first_column + lane % 4 * 2;
            UNROLLED for (int n = 0; n < WARP_COLUMNS / 8; n++) {
                const float *pair = sums[eight / 2][n] + eight % 2 * 2;
                store_pack<2>(row + 8 * n, {{pair[0], pair[1]}});
            }
        }
        store_tile<ROWS, COLUMNS>(p, tile, shared.tables, shared.results);
    }
}
