// What vol2col and col2vol share. A row is one line of cells along the width.
#pragma once

#include "elements.cuh"

// The rows that a block holds in shared memory.
// A spare cell after every 32 lets a warp take every second, fourth or eighth without a conflict in the banks.
template <class Cell, int BYTES> struct Staged {
    static constexpr int CELLS = BYTES / sizeof(Cell);
    Cell cell[CELLS + CELLS / 32];

    INLINE Cell &operator[](int index) { return cell[index + index / 32]; }
};

INLINE Index plane_offset(const Image &image, const Divisor &channels, Index plane) {
    const Index channel = channels.split(plane);
    return plane * image.batch_step + channel * image.channel_step;
}
