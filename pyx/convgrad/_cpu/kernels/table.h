/* Builds the table named TABLE from the instruction set's header, which comes first. */
// clang-format off
#include "access.h"
#include "tile.h"
#include "stencil.h"
#include "opaque.h"
#include "moves.h"
#include "sums.h"
#include "peaks.h"
#include "rows.h"
#include "transforms.h"
// clang-format on

static void broadcast_tile(const Tile *tile, int rows, int vectors) { any_tile(tile, BROADCAST, rows, vectors); }
static void lanewise_tile(const Tile *tile, int rows, int vectors) { any_tile(tile, LANEWISE, rows, vectors); }

/* The arrays by kind are in the order float32, float64, float16, bfloat16. */
const Leaves TABLE = {
    .real_bytes = REAL_BYTES,
    .lanes = LANES,
    .tile_vectors = TILE_VECTORS,
    .tile_rows = TILE_ROWS,
    .stencil_positions = STENCIL_POSITIONS,
    .stencil_run = STENCIL_RUN,
    .stencil_masks = STENCIL_MASKS,
    .tile = {broadcast_tile, lanewise_tile, NULL},
    .stencil = stencil,
    .transform = transform,
#if REAL_BYTES == 4
    .load = {load_reals, NULL, load_float16, load_bfloat16},
    .store = {store_reals, NULL, store_float16, store_bfloat16},
    .round = {NULL, NULL, round_float16, round_bfloat16},
    .pair = pair,
#else
    .load = {NULL, load_reals},
    .store = {NULL, store_reals},
#endif
    .load_opaque = load_opaque,
    .store_opaque = store_opaque,
    .fold = fold,
    .sum_columns = sum_columns,
    .sum_row = sum_row,
    .column_moments = column_moments,
    .row_moments = row_moments,
    .all_finite = all_finite,
    .mend = mend,
    .pixel_peaks = pixel_peaks,
    .window_peaks = window_peaks,
    .prelu = prelu,
    .prelu_grad = prelu_grad,
    .normalize = normalize,
    .rectify = rectify,
    .gate = gate,
    .norm_sums = norm_sums,
    .norm_grad = norm_grad,
};
