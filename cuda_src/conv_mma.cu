// Any pass of a 16-bit convolution, on the tensor cores: see gather.cuh.
//
// Both factors have their channels adjacent in memory, in aligned eights, and are copied to shared memory as they lie
// there, STAGES slabs ahead. So a slab is [depth][column], and [row][depth] in an image pass but [depth][row] in the
// filter pass. COLUMNS is 32, 64 or 128; a warp holds 32 columns, and a share of the rows.
#include "tile_store.cuh"

constexpr int ROWS = 128, COLUMNS = TILE_COLUMNS, SLAB = 32, STAGES = 3, EIGHT = 8;
constexpr int WARPS_ACROSS = COLUMNS / 32, WARP_ROWS = ROWS * WARPS_ACROSS / (THREADS / 32);
constexpr int GATHERED_LINES = FOR_FILTER ? SLAB : ROWS, GATHERED_LENGTH = FOR_FILTER ? ROWS : SLAB;

// The spare eight in each line puts the eight lines of a matrix into different banks.
struct Slab {
    Element gathered[GATHERED_LINES][GATHERED_LENGTH + EIGHT], factor[SLAB][COLUMNS + EIGHT];
};

struct Shared {
    Tables<ROWS, COLUMNS, EIGHT> tables;
    union alignas(16) {
        Slab slab[STAGES];
        Results<ROWS, COLUMNS> results;
    };
};

using Sums = float[WARP_ROWS / 16][4][4];

// The eight of a slab that this thread copies in a turn. Eight threads write at once. In lines of 32 they take two that
// are four apart, as the nearer ones share banks.
template <int LENGTH> INLINE void find_eight(int turn, int &line, int &along) {
    const int index = (turn * THREADS + threadIdx.x) * EIGHT;
    line = index / LENGTH, along = index % LENGTH;
    if (LENGTH == 32)
        line = line / 8 * 8 + line % 2 * 4 + line % 8 / 2;
}

INLINE void start_slab(const Convolution &p, const Tile &tile, Tables<ROWS, COLUMNS, EIGHT> &tables, Index depth,
                       Slab &slab) {
    const int entry = tables.reach(p, tile, depth);
    int line, along;
    UNROLLED for (int turn = 0; turn < ROWS * SLAB / EIGHT / THREADS; turn++) {
        find_eight<GATHERED_LENGTH>(turn, line, along);
        const Place row = tables.rows.place[FOR_FILTER ? along / EIGHT : line];
        const Place deep = tables.depths.place[FOR_FILTER ? entry + line : (entry + along) / EIGHT];
        const bool wanted = is_inside(p, row, deep);
        start_copy(&slab.gathered[line][along], wanted ? source_at(p, tile.group_offset, row, deep) : p.source.data,
                   wanted);
    }
    UNROLLED for (int turn = 0; turn * THREADS < COLUMNS * SLAB / EIGHT; turn++) {
        find_eight<COLUMNS>(turn, line, along);
        if (COLUMNS * SLAB / EIGHT < THREADS && line >= SLAB)
            break;
        const bool wanted = along < tile.columns && depth + line < tile.end_depth;
        const Index other = FOR_FILTER ? tables.depths.other[entry + line]
                                       : tables.depths.other[(entry + line) / EIGHT] + line % EIGHT * p.pitch;
        start_copy(&slab.factor[line][along], factor_at(p, other, tile.first_channel + (wanted ? along : 0)), wanted);
    }
}

INLINE void multiply_slab(const Slab &slab, int first_row, int first_column, Sums &sums) {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int k = 0; k < SLAB; k += 16) {
        unsigned b[2][4];
        UNROLLED for (int n = 0; n < 2; n++)
            load_matrices<true>(b[n], &slab.factor[k + lane % 16][first_column + 16 * n + lane / 16 * 8]);
        UNROLLED for (int m = 0; m < WARP_ROWS / 16; m++) {
            unsigned a[4];
            const int row = first_row + 16 * m;
            if constexpr (FOR_FILTER)
                load_matrices<true>(a, &slab.gathered[k + lane / 16 * 8 + lane % 8][row + lane / 8 % 2 * 8]);
            else
                load_matrices<false>(a, &slab.gathered[row + lane % 16][k + lane / 16 * 8]);
            UNROLLED for (int n = 0; n < 4; n++)
                multiply_matrices<KIND == BFLOAT16>(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
    }
}

KERNEL(INDEX_BITS == 32 ? 2 : 1) conv_mma(ARGUMENTS Convolution p) {
    Shared &shared = shared_memory<Shared>();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first_row = warp / WARPS_ACROSS * WARP_ROWS, first_column = warp % WARPS_ACROSS * 32;

    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        const Tile tile = shared.tables.begin(p, piece);
        // A group is committed even when it is empty, so that the count of pending groups stays the same.
        const auto start = [&](Index depth, int stage) {
            if (depth < tile.end_depth)
                start_slab(p, tile, shared.tables, depth, shared.slab[stage]);
            commit_copies();
        };
        Sums sums = {};
        for (int stage = 0; stage < STAGES - 1; stage++)
            start(tile.first_depth + stage * SLAB, stage);
        int current = 0, vacant = STAGES - 1;
        for (Index depth = tile.first_depth; depth < tile.end_depth; depth += SLAB) {
            wait_for_copies<STAGES - 2>();
            __syncthreads(); // the current slab is whole, and every warp has left the vacant one
            start(depth + (STAGES - 1) * SLAB, vacant);
            multiply_slab(shared.slab[current], first_row, first_column, sums);
            vacant = current;
            current = current + 1 < STAGES ? current + 1 : 0;
        }
        __syncthreads();
        UNROLLED for (int eight = 0; eight < WARP_ROWS / 8; eight++) {
            Real *row = shared.results[first_row + 8 * eight + lane / 4] + first_column + lane % 4 * 2;
            UNROLLED for (int n = 0; n < 4; n++) {
                const float *pair = sums[eight / 2][n] + eight % 2 * 2;
                store_pack<2>(row + 8 * n, {{pair[0], pair[1]}});
            }
        }
        store_tile<ROWS, COLUMNS>(p, tile, shared.tables, shared.results);
    }
}
