// Writes a finished tile from shared memory, along whichever axis is fastest in the result.
// An image goes through the epilogue. For the fused unit it also gathers the statistics of the sums.
#pragma once

#include "gather.cuh"

template <int ROWS, int COLUMNS> using Results = Real[ROWS][COLUMNS + 4]; // the padding spreads rows over the banks

// Element by element.
template <int ROWS, int COLUMNS>
INLINE void store_image(const Convolution &p, const Tile &tile, const Places<ROWS> &rows, const Real (&biases)[COLUMNS],
                        const Results<ROWS, COLUMNS> &results) {
    for (int index = threadIdx.x; index < ROWS * COLUMNS; index += THREADS) {
        const int row = p.image_is_planar ? index % ROWS : index / COLUMNS;
        const int column = p.image_is_planar ? index / ROWS : index % COLUMNS;
        if (column < tile.columns && rows.place[row].exists())
            p.epilogue.store<1>(p.image.data + (rows.other[row] + (tile.first_channel + column) * p.image.channel_step),
                                {results[row][column]}, reinterpret_cast<const Pack<Real, 1> &>(biases[column]),
                                p.epilogue.bias.data != nullptr);
    }
}

// For adjacent channels. A thread takes the same 16 bytes of several rows.
template <int ROWS, int COLUMNS>
INLINE void store_image_packs(const Convolution &p, const Epilogue &epilogue, const Tile &tile,
                              const Places<ROWS> &rows, const Real (&biases)[COLUMNS],
                              const Results<ROWS, COLUMNS> &results) {
    // A tile of under 16 bytes never comes here, but must compile.
    constexpr int COUNT = COLUMNS * sizeof(Element) < 16 ? COLUMNS : 16 / sizeof(Element);
    constexpr int PACKS = COLUMNS / COUNT, TURN_ROWS = THREADS / PACKS;
    const int first_row = threadIdx.x / PACKS, column = threadIdx.x % PACKS * COUNT;
    if (column >= tile.columns)
        return;
    Element *first = p.image.data + (tile.first_channel + column);
    UNROLLED for (int turn = 0; turn < ROWS / TURN_ROWS; turn++) {
        const int row = first_row + turn * TURN_ROWS;
        const Pack<Real, COUNT> sums = load_pack<COUNT>(&results[row][column]);
        Element *target = first + rows.other[row];
        if (rows.place[row].exists())
            epilogue.store(target, sums.at, reinterpret_cast<const Pack<Real, COUNT> &>(biases[column]),
                           epilogue.bias.data != nullptr);
    }
}

// The threads of a column each measure a run of its rows. The tree that joins them overwrites the results.
template <int ROWS, int COLUMNS>
INLINE void store_moments(const Convolution &p, const Tile &tile, Results<ROWS, COLUMNS> &results) {
    constexpr int SHARES = THREADS / COLUMNS, RUN = ROWS / SHARES;
    static_assert(sizeof results >= sizeof(Moments[THREADS]));
    const int column = threadIdx.x % COLUMNS, share = threadIdx.x / COLUMNS;
    const int count = column < tile.columns ? lesser(RUN, tile.rows - share * RUN) : 0;
    const Real *first = &results[share * RUN][column];
    // Nearly every run is whole, and its own copy of the code has no test of the count.
    const Moments mine = count == RUN ? measure<RUN>(first, COLUMNS + 4, RUN) : measure<RUN>(first, COLUMNS + 4, count);
    const Moments all = add_in_tree(reinterpret_cast<Moments(&)[THREADS]>(results), mine, share, SHARES, COLUMNS);
    if (share == 0 && column < tile.columns)
        p.moments[(tile.first_channel + column) * p.row_tiles.value + tile.row_tile] = all;
}

// A cell of dx that no window reads has been summed over zeros alone, which a weight that is not finite would spoil.
template <int ROWS, int COLUMNS>
INLINE void clear_unread(const Convolution &p, const Places<ROWS> &rows, const Phase (&phase)[3],
                         Results<ROWS, COLUMNS> &results) {
    for (int row = threadIdx.x; row < ROWS; row += THREADS) {
        bool is_read = rows.place[row].exists();
        UNROLLED for (int a = 0; a < 3; a++) {
            Index tap = 0;
            while (is_read && tap < phase[a].taps &&
                   !is_within(rows.place[row].position[a] + tap * p.axis[a].tap_shift, p.axis[a].source_length))
                tap++;
            is_read &= tap < phase[a].taps;
        }
        for (int column = 0; !is_read && column < COLUMNS; column++)
            results[row][column] = 0;
    }
    __syncthreads();
}

template <int ROWS, int COLUMNS, int TERMS>
INLINE void store_tile(const Convolution &p, const Tile &tile, const Tables<ROWS, COLUMNS, TERMS> &tables,
                       Results<ROWS, COLUMNS> &results) {
    const auto &rows = tables.rows;
    __syncthreads();
    if constexpr (FOR_FILTER) {
        for (int index = threadIdx.x; index < ROWS * COLUMNS; index += THREADS) {
            const int row = index % ROWS, column = index / ROWS;
            if (column < tile.columns && row < tile.rows)
                partial_at(p, tile, tile.row_tile * ROWS + row, column) = results[row][column];
        }
    } else {
        if (p.skips_cells)
            clear_unread<ROWS, COLUMNS>(p, rows, tables.phase, results);
        if (!p.image_in_packs)
            store_image<ROWS, COLUMNS>(p, tile, rows, tables.bias, results);
        else if (p.epilogue.adds_nothing())
            store_image_packs<ROWS, COLUMNS>(p, p.epilogue.activation_alone(), tile, rows, tables.bias, results);
        else
            store_image_packs<ROWS, COLUMNS>(p, p.epilogue, tile, rows, tables.bias, results);
        if (p.moments)
            store_moments<ROWS, COLUMNS>(p, tile, results);
    }
}
