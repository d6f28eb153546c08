/* The DOT tile over a stand-in for VDPBF16PS, so that tests reach it on any processor. */
#define REAL_BYTES 4
#include "isa_baseline.h"

#define HAS_DOT_PAIRS
INLINE vec dot_pairs(vec a, vec b, vec sum) {
    sum = fused((vec)((words)a & 0xffff0000), (vec)((words)b & 0xffff0000), sum);
    return fused((vec)((words)a << 16), (vec)((words)b << 16), sum);
}

#include "tile.h"

void emulated_dot_tile(const Tile *tile, int rows, int vectors) { any_tile(tile, DOT, rows, vectors); }
