/* The register tile behind every dense product; leaves.h gives its formula. The including file
 * defines dot_pairs() if it has a DOT tile. */
#include "prefetch.h"

#if REGISTERS == 32
#define TILE_VECTORS 4
#define TILE_ROWS {0, 8, 8, 8, 6}
#define TILE_UNROLL _Pragma("GCC unroll 1")
#else
#define TILE_VECTORS 2
#define TILE_ROWS {0, 8, 6, 0, 0}
#define TILE_UNROLL _Pragma("GCC unroll 4") /* the loop's own instructions would crowd a small tile's */
#endif

INLINE vec multiply_add(vec a, vec b, vec sum, Product product) {
#ifdef HAS_DOT_PAIRS
    if (product == DOT)
        return dot_pairs(a, b, sum);
#endif
    (void)product;
    return fused(a, b, sum);
}

INLINE void sum_run(const Tile *tile, const char *const *a, const Term *term, const Term *end, Mode mode,
                    Product product, int rows, int vectors) {
    vec sum[8][TILE_VECTORS];
    UNROLLED for (int m = 0; m < rows; m++) { UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] = (vec){0}; }
    const char *b = tile->b;
    const int64_t stretch = (REGISTERS == 32 ? 384 : 768) / (rows * vectors); /* terms between prefetches */
    do {
        const Term *stop = term + least(end - term, stretch);
        prefetch_for(tile->soon, (stop - term) * rows * vectors);
        prefetch_for(tile->ahead, (stop - term) * rows * vectors);
        TILE_UNROLL do {
            vec right[TILE_VECTORS];
            UNROLLED for (int n = 0; n < vectors; n++) {
                right[n] = load(b + term->b + n * VECTOR_BYTES);
                if (rows > 1)
                    KEEP_IN_REGISTER(right[n]);
            }
            UNROLLED for (int m = 0; m < rows; m++) {
                vec left = product == LANEWISE ? load(a[m] + term->a) : splat_bits(a[m] + term->a);
                if (vectors > 1)
                    KEEP_IN_REGISTER(left);
                UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] = multiply_add(left, right[n], sum[m][n], product);
            }
        }
        while (++term != stop)
            ;
    } while (term != end);

    char *c = tile->c;
    const int64_t *c_rows = tile->c_rows;
    UNROLLED for (int m = 0; m < rows; m++) {
        char *row = c + c_rows[m];
        if (mode == ADD) {
            UNROLLED for (int n = 0; n < vectors; n++) sum[m][n] += load(row + n * VECTOR_BYTES);
        }
        if (mode == STREAM) {
            UNROLLED for (int n = 0; n < vectors; n++) stream(row + n * VECTOR_BYTES, sum[m][n]);
        } else {
            UNROLLED for (int n = 0; n < vectors; n++) store(row + n * VECTOR_BYTES, sum[m][n]);
        }
    }
}

INLINE void sized_tile(const Tile *tile, Product product, int rows, int vectors) {
    const char *a[8];
    UNROLLED for (int m = 0; m < rows; m++) a[m] = tile->a + tile->a_rows[m];
    for (int64_t first = 0; first < tile->count; first += tile->run) {
        sum_run(tile, a, tile->terms + first, tile->terms + least(first + tile->run, tile->count),
                first ? ADD : tile->mode, product, rows, vectors);
    }
}

INLINE void tile_of_width(const Tile *tile, Product product, int rows, int vectors) {
    const int tallest[] = TILE_ROWS;
    switch (rows) {
    case 1:
        sized_tile(tile, product, 1, vectors);
        break;
    case 2:
        sized_tile(tile, product, 2, vectors);
        break;
    case 3:
        sized_tile(tile, product, 3, vectors);
        break;
    case 4:
        sized_tile(tile, product, 4, vectors);
        break;
    case 5:
        sized_tile(tile, product, 5, vectors);
        break;
    case 6:
        sized_tile(tile, product, 6, vectors);
        break;
    case 7:
        if (tallest[vectors] >= 7)
            sized_tile(tile, product, 7, vectors);
        break;
    case 8:
        if (tallest[vectors] >= 8)
            sized_tile(tile, product, 8, vectors);
        break;
    }
}

INLINE void any_tile(const Tile *tile, Product product, int rows, int vectors) {
    switch (vectors) {
    case 1:
        tile_of_width(tile, product, rows, 1);
        break;
    case 2:
        tile_of_width(tile, product, rows, 2);
        break;
#if TILE_VECTORS == 4
    case 3:
        tile_of_width(tile, product, rows, 3);
        break;
    case 4:
        tile_of_width(tile, product, rows, 4);
        break;
#endif
    }
}
