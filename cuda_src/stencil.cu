// dx and dw of a depthwise convolution in one pass, for a filter of DEPTH_TAPS x SIDE x SIDE without dilation.
// STRIDE is that of the height and the width. With a flipped filter, the dx of stride 1 is also a forward pass.
//
// Along an axis, the padded position cell * STRIDE + r meets the taps r + j * STRIDE at the outputs cell - j:
//   dx[position] = the sum over taps of w[tap] * dy[output],  dw[tap] = the sum over positions of x[position] *
//   dy[output]
// dx is stored through the epilogue.
//
// A thread takes CELLS cells of a row, in WIDTH channels, and goes down a strip of rows. The weights, the sums of dw
// and the outputs that its cells meet all stay in registers, so each new row loads one row of dy.
#include "stencil_rows.cuh"

constexpr int TAPS = DEPTH_TAPS * SIDE * SIDE;

struct Filter {
    Real weights[TAPS], bias;
};

INLINE Filter read_filter(const Stencil &p, Index channel) {
    Filter filter;
    filter.bias = p.epilogue.bias_of(channel);
    UNROLLED for (int tap = 0; tap < TAPS; tap++) {
        const Index offset = channel * p.w.batch_step + tap / (SIDE * SIDE) * p.w.step[0] +
                             tap / SIDE % SIDE * p.w.step[1] + tap % SIDE * p.w.step[2];
        filter.weights[tap] = p.w.data ? widen(p.w.data[offset]) : 0;
    }
    return filter;
}

template <int SUMS, class Sums>
INLINE void run_strip(const Stencil &p, const Strip &strip, const Filter (&filters)[WIDTH], Sums &dw) {
    constexpr int ENTRIES = DY_ENTRIES + (SUMS ? X_ENTRIES : 0);
    const Index d = strip.depth + p.axis[0].before;
    Pack<Real, WIDTH> biases;
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) biases.at[lane] = filters[lane].bias;
    // window[kd][j][i] is the output (d - kd, row - j, left + CELLS - 1 - i).
    Real window[DEPTH_TAPS][REACH][SPAN][WIDTH] = {};
    for_each_row<ENTRIES>(p, strip, [&](Index row, const Entry(&entries)[ENTRIES]) {
        UNROLLED for (int kd = 0; kd < DEPTH_TAPS; kd++) UNROLLED for (int i = 0; i < SPAN; i++) {
            UNROLLED for (int j = REACH - 1; j >= 0; j--) UNROLLED for (int lane = 0; lane < WIDTH; lane++)
                window[kd][j][i][lane] = j ? window[kd][j - 1][i][lane] : widen(entries[kd * SPAN + i].at[lane]);
        }
        if (row < strip.top || row >= strip.bottom)
            return;
        const auto is_output = [&](int kd, int j, int i) {
            return is_within(d - kd, p.axis[0].output) & is_within(row - j, p.axis[1].output) &
                   is_within(strip.left + CELLS - 1 - i, p.axis[2].output);
        };
        const Index h = row * STRIDE - p.axis[1].before, w = strip.left * STRIDE - p.axis[2].before;
        UNROLLED for (int r = 0; r < STRIDE; r++) UNROLLED for (int c = 0; c < CELLS * STRIDE; c++) {
            if (!(is_within(h + r, p.axis[1].input) & is_within(w + c, p.axis[2].input)))
                continue;
            Real dx[WIDTH] = {};
            UNROLLED for (int tap = 0; tap < TAPS; tap++) {
                const int kd = tap / (SIDE * SIDE), kh = tap / SIDE % SIDE, kw = tap % SIDE;
                if (kh % STRIDE != r || kw % STRIDE != c % STRIDE)
                    continue;
                const int j = kh / STRIDE, i = CELLS - 1 - c / STRIDE + kw / STRIDE;
                if (!is_output(kd, j, i)) // or an infinite x or weight would spoil a sum that never reads it
                    continue;
                UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
                    dx[lane] += filters[lane].weights[tap] * window[kd][j][i][lane];
                    if constexpr (SUMS > 0)
                        dw[tap][lane] +=
                            widen(entries[DY_ENTRIES + r * CELLS * STRIDE + c].at[lane]) * window[kd][j][i][lane];
                }
            }
            if (p.dx.data)
                p.epilogue.store(p.dx.data + (Index)offset_in(p.dx, strip, strip.depth, h + r, w + c), dx, biases);
        }
    });
}

template <int SUMS> INLINE void run_stencil(const Stencil &p) {
    const auto work = [&](const Cut<ARRAYS> &cut, const Filter(&filters)[WIDTH], auto &dw) {
        for (Index turn = 0; turn < cut.turns; turn++) {
            Index at[ARRAYS] = {};
            if (cut.has(turn))
                cut.locate(turn, at);
            const Index top = p.first_row + at[ROW];
            const Index bottom = cut.has(turn) ? lesser(top + p.strip_rows, p.end_row) : top - REACH;
            run_strip<SUMS>(p, {at[IMAGE], at[SLOT], at[DEPTH], top, bottom, p.first_column + at[COLUMN]}, filters, dw);
        }
    };
    for_each_cut<SUMS>(p.sweep, [&](Index channel) { return read_filter(p, channel); }, work);
}

constexpr int BLOCKS = TAPS == 9 && sizeof(Real) == 4 && INDEX_BITS == 32 ? 2 : 1;
KERNEL(BLOCKS) stencil(ARGUMENTS Stencil p) { run_stencil<0>(p); }
KERNEL(BLOCKS) stencil_sums(ARGUMENTS Stencil p) { run_stencil<TAPS>(p); }
