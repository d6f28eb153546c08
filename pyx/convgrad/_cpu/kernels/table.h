/* Compiles every kernel for one instruction set and one `real`, and lists them in a Simd.
 *
 * setup.py writes a source file for each such pair. It defines NAME (the instruction set's, as a string), TABLE (the
 * Simd's identifier) and REAL_BYTES, and includes isa_<NAME>.h and then this header. The order of the headers below
 * matters: each uses those before it, without including them. */
// clang-format off
#include "simd.h"
#ifndef VECTOR_BYTES
const Simd TABLE = {0}; /* the header has nothing for this architecture or type */
#elif defined(ONLY_ADDS_MICROKERNELS) /* to the table of another header */
#include "access.h"
#include "gemm.h"
const Simd TABLE = {
    .name = NAME,
    .needs = NEEDS,
    .real_bytes = REAL_BYTES,
#ifdef HAS_DOT_PAIRS
    .dot = &dot,
#endif
    .integer = &integer,
};
#else
#include "access.h"
#include "gemm.h"
#include "inner.h"
#include "stencil.h"
#include "opaque.h"
#include "transpose.h"
#include "moves.h"
#include "windows.h"
#include "sums.h"
#include "finite.h"
#include "factors.h"
#include "sparse.h"
#include "peaks.h"
#include "marks.h"
#include "screening.h"
#include "taps.h"
#if REAL_BYTES == 8
#include "conversions.h"
#else
#include "quantize.h"
#endif
#include "activations.h"
#include "rows.h"
#include "epilogue.h"
#include "transforms.h"
#include "fourier.h"
// clang-format on

/* The arrays by kind are in the order float32, float64, float16, bfloat16. */
const Simd TABLE = {
    .name = NAME,
    .needs = NEEDS,
    .real_bytes = REAL_BYTES,
    .lanes = LANES,
    .stencil_positions = SUMMING_POSITIONS,
    .stencil_run = STENCIL_RUN,
    .stencil_masks = STENCIL_MASKS,
    .broadcast = &broadcast,
    .lanewise = &lanewise,
#ifdef HAS_INTEGER_PAIRS
    .integer = &integer,
#endif
    .inner = &inner,
    .sparse_nr = MAX_SPARSE_NR,
    .mark_nonzeros = mark_nonzeros,
    .pack_finite = pack_finite,
    .sparse_gemm = sparse_gemm,
    .store_carried_transposed = store_carried_transposed,
    .stencil = stencil,
    .transform = transform,
#if REAL_BYTES == 4
    .load = {load_reals, NULL, load_float16, load_bfloat16},
    .store = {store_reals, NULL, store_float16, store_bfloat16},
    .round = {NULL, NULL, round_float16, round_bfloat16},
    .quantize_rows = quantize_rows,
    .quantize_columns = quantize_columns,
    .sum_squares = sum_squares,
#else
    .load = {NULL, load_reals},
    .store = {NULL, store_reals},
    .widen_row = widen_row,
    .narrow_row = narrow_row,
    .snap_to_whole = snap_to_whole,
#endif
    .load_opaque = load_opaque,
    .store_opaque = store_opaque,
    .move_windows = move_windows,
    .flush_sums = flush_sums,
    .sum_columns = sum_columns,
    .sum_row = sum_row,
    .column_moments = column_moments,
    .row_moments = row_moments,
    .all_finite = all_finite,
    .replace_non_finite = replace_non_finite,
    .pixel_peaks = pixel_peaks,
    .plane_peaks = plane_peaks,
    .window_peaks = window_peaks,
    .peak_below = peak_below,
    .mark_at_least = mark_at_least,
    .scale_below = scale_below,
    .add_marked = add_marked,
    .summarize = summarize,
    .mark_negative = mark_negative,
    .keep_marked = keep_marked,
    .round_to_whole = round_to_whole,
    .energy = energy,
    .product_energy = product_energy,
    .sum_taps = sum_taps,
    .dot_taps = dot_taps,
    .fourier_line = fourier_line,
    .fourier_rows = fourier_rows,
    .prelu = prelu,
    .prelu_grad = prelu_grad,
    .normalize = normalize,
    .activate = activate,
    .relu_grad = relu_grad,
    .norm_sums = norm_sums,
    .norm_grad = norm_grad,
    .epilogue = epilogue,
};
#endif

#ifdef AVX_BITS
END_TARGET
#endif
