// A matrix of 16-bit values in shared memory: its layout for the tensor cores, and which thread copies what.
#pragma once

#include "elements.cuh"

constexpr int EIGHT = 8;  // elements in the 16 bytes that a thread copies at once
constexpr int PANEL = 64; // elements in 128 bytes, which span all the banks

// LINES lines of LENGTH elements, cut into panels that are PANEL long. Within a panel, the eight number e of line l
// lies at place e ^ (l % 8). That is NVIDIA's 128-byte swizzle, which puts the same eight of 8 lines into different
// banks.
template <int LINES, int LENGTH> struct alignas(1024) Matrix {
    static constexpr int PANELS = (LENGTH + PANEL - 1) / PANEL;
    Element panel[PANELS][LINES][PANEL];

    INLINE Element *at(int line, int along) { return &panel[along / PANEL][line][along % PANEL ^ line % 8 * EIGHT]; }

    // How start_product finds the part that begins here, where `line` is a multiple of 8. From the lowest bit, in units
    // of 16 bytes: its address, the step from a panel to the next, and that from 8 lines to the next. Last, the
    // swizzle.
    INLINE unsigned long long descriptor(unsigned line, unsigned along) {
        constexpr unsigned long long PANEL_STEP = sizeof panel[0] / 16, LINES_STEP = 8 * sizeof panel[0][0] / 16;
        const unsigned start = shared_address(this) / 16 % (1 << 14);
        const unsigned offset = along / PANEL * PANEL_STEP + line / 8 * LINES_STEP + along % PANEL / EIGHT;
        return start + offset + unsigned(PANEL_STEP << 16) | LINES_STEP << 32 | 1ull << 62;
    }

    // In each turn, a thread copies the same eight of a line. Its lines are a multiple of 8 apart, so swizzled alike.
    static constexpr int LINE_THREADS = PANELS * PANEL / EIGHT;
    static constexpr int TURN_LINES = THREADS / LINE_THREADS, TURNS = LINES / TURN_LINES;

    static INLINE int first_line_of_thread() { return threadIdx.x / LINE_THREADS; }
    static INLINE int eight_of_thread() { return threadIdx.x % LINE_THREADS * EIGHT; } // perhaps beyond a short LENGTH

    INLINE Element *target_of_thread(int turn) {
        return at(first_line_of_thread(), eight_of_thread()) + turn * TURN_LINES * PANEL;
    }
};
