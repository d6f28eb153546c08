// A convolution's passes as products of matrices that are never formed.
//
// A term is one tap of one channel that is read. With G[pixel][term] the source element that they pick, or 0:
//   an image pass (y from x, or dx from dy) is    image[pixel][channel] = sum over terms of G * filter[term][channel]
//   the filter pass (FOR_FILTER) is               filter[term][channel] = sum over pixels of G * image[pixel][channel]
// The result's index is called the row, the summed index the depth, and the channel the column.
// `filter` is dense. A packed w is [term][channel], and a cut's part of dw [channel][term], which is nearer to the
// order of dw itself. A term is [tap][channel read, in its group].
//
// dx has a phase for each remainder of its position by the stride. A phase is a dense problem with its own taps.
#pragma once

#include "epilogue.cuh"
#include "moments.cuh"
#include "phases.cuh"

struct Convolution {
    FIELDS_OF(Convolution); // in arguments.py
};

constexpr Index NOWHERE = -((Index)1 << (INDEX_BITS - 2));

// What a pixel or a term adds to the source's offset and position. The offset may wrap where the position is outside.
struct alignas(16) Place {
    Unsigned offset;
    Index position[3];

    INLINE bool exists() const { return position[0] != NOWHERE; }
};

template <int COUNT> struct Places {
    Place place[COUNT];
    Index other[COUNT]; // a pixel's offset in the image, or a term's in the filter
};

// One block's share of the work.
struct Tile {
    Index row_tile, cut, first_channel, rows, columns, first_depth, end_depth;
    Index group_offset; // in the source
};

INLINE bool is_inside(const Convolution &p, const Place &a, const Place &b) {
    return is_within(a.position[0] + b.position[0], p.axis[0].source_length) &
           is_within(a.position[1] + b.position[1], p.axis[1].source_length) &
           is_within(a.position[2] + b.position[2], p.axis[2].source_length);
}

INLINE const Element *source_at(const Convolution &p, Index channel_offset, const Place &a, const Place &b) {
    return p.source.data + (Index)(channel_offset + a.offset + b.offset);
}

INLINE Index count_terms(const Convolution &p, const Phase (&phase)[3]) {
    return phase[0].taps * phase[1].taps * phase[2].taps * p.ins.value;
}

INLINE void place_pixel(const Convolution &p, const Phase (&phase)[3], Index pixel, Place &place, Index &other) {
    Place found = {};
    Unsigned image_offset = 0;
    bool exists = true;
    UNROLLED for (int a = 2; a >= 0; a--) {
        const Index within = p.axis[a].positions.split(pixel);
        const Index position = phase[a].first + within * p.axis[a].reach.period.value;
        exists &= position < p.axis[a].image_length;
        image_offset += (Unsigned)position * p.image.step[a];
        found.position[a] = within * p.axis[a].pixel_shift + phase[a].origin + p.axis[a].origin;
        found.offset += (Unsigned)found.position[a] * p.source.step[a];
    }
    found.offset += pixel * p.source.batch_step;
    found.position[0] = exists ? found.position[0] : NOWHERE;
    place = found;
    other = image_offset + pixel * p.image.batch_step;
}

INLINE void place_term(const Convolution &p, const Phase (&phase)[3], Index term, Place &place, Index &other) {
    const Index channel = p.ins.split(term);
    Place found = {(Unsigned)(channel * p.source.channel_step)};
    Index filter_offset = channel * p.pitch;
    UNROLLED for (int a = 2; a >= 0; a--) {
        const Index within = p.axis[a].taps[phase[a].taps != p.axis[a].taps[0].value].split(term);
        found.position[a] = within * p.axis[a].tap_shift;
        found.offset += (Unsigned)found.position[a] * p.source.step[a];
        filter_offset += (phase[a].first_tap + within * p.axis[a].reach.tap_period.value) * p.axis[a].filter_step;
    }
    place = found;
    other = filter_offset;
}

// The tables of one tile, in shared memory. The depths' table holds THREADS entries at a time.
// An entry is a pixel, or the first of TERMS terms that lie next to each other.
template <int ROWS, int COLUMNS, int TERMS = 1> struct Tables {
    static constexpr int DEPTHS = FOR_FILTER ? THREADS : THREADS * TERMS;

    Places<FOR_FILTER ? ROWS / TERMS : ROWS> rows;
    Places<THREADS> depths;
    Phase phase[3];
    alignas(16) Real bias[COLUMNS]; // of the tile's columns, if the pass has one

    template <bool OF_PIXELS, int COUNT>
    INLINE void fill(const Convolution &p, Places<COUNT> &table, Index first, Index end) {
        for (int entry = threadIdx.x; entry < COUNT; entry += THREADS) {
            const Index index = first + entry * (OF_PIXELS ? 1 : TERMS);
            if (index >= end) {
                table.place[entry] = {0, {NOWHERE, 0, 0}};
                table.other[entry] = 0;
            } else if (OF_PIXELS) {
                place_pixel(p, phase, index, table.place[entry], table.other[entry]);
            } else {
                place_term(p, phase, index, table.place[entry], table.other[entry]);
            }
        }
    }

    // Ends with both tables and the bias filled, and all of shared memory free from the tile before.
    INLINE Tile begin(const Convolution &p, Index piece) {
        const Index first_column = p.column_tiles.split(piece) * COLUMNS, group = p.groups.split(piece);
        __syncthreads();
        UNROLLED for (int a = 2; a >= 0; a--) {
            const Index first = p.axis[a].phases.split(piece);
            if (threadIdx.x == 32 * a)
                phase[a] = p.axis[a].reach.of(first);
        }
        __syncthreads();
        Tile tile;
        tile.row_tile = p.row_tiles.split(piece);
        tile.cut = piece;
        tile.first_channel = group * p.outs.value + first_column;
        tile.columns = lesser(COLUMNS, (p.groups.value == 1 ? p.channels : p.outs.value) - first_column);
        tile.group_offset = group * p.ins.value * p.source.channel_step;
        tile.first_depth = FOR_FILTER ? tile.cut * p.cut_length : 0;
        tile.end_depth = FOR_FILTER ? lesser(tile.first_depth + p.cut_length, p.pixels) : count_terms(p, phase);
        const Index all_rows = FOR_FILTER ? count_terms(p, phase) : p.pixels;
        tile.rows = lesser(ROWS, all_rows - tile.row_tile * ROWS);
        fill<!FOR_FILTER>(p, rows, tile.row_tile * ROWS, all_rows);
        fill<FOR_FILTER>(p, depths, tile.first_depth, tile.end_depth);
        if (!FOR_FILTER && p.epilogue.bias.data && threadIdx.x < COLUMNS)
            bias[threadIdx.x] =
                threadIdx.x < tile.columns ? (Real)p.epilogue.bias.read(tile.first_channel + threadIdx.x) : 0;
        __syncthreads();
        return tile;
    }

    // Returns the depth's place in the table, after refilling that if it has run out. The whole block must call it.
    INLINE int reach(const Convolution &p, const Tile &tile, Index depth) {
        const int entry = (Unsigned)(depth - tile.first_depth) % DEPTHS;
        if (entry == 0 && depth != tile.first_depth) {
            __syncthreads();
            fill<FOR_FILTER>(p, depths, depth, tile.end_depth);
            __syncthreads();
        }
        return entry;
    }
};

// Where the filter pass stores its cut's part of the sum for one of the tile's rows and columns.
INLINE Real &partial_at(const Convolution &p, const Tile &tile, Index row, int column) {
    return ((Real *)p.filter)[tile.cut * p.cut_step + (tile.first_channel + column) * p.terms + row];
}

// The factor that is not gathered, at a depth with this `other` offset.
INLINE const Element *factor_at(const Convolution &p, Index other, Index channel) {
    return FOR_FILTER ? p.image.data + (other + channel * p.image.channel_step)
                      : (const Element *)p.filter + (other + channel);
}
