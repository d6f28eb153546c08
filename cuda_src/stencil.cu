// dx and dw of a depthwise convolution in one pass, for a filter of DEPTH_TAPS x SIDE x SIDE without dilation.
// STRIDE is that of the height and the width. With a flipped filter, the dx of stride 1 is also a forward pass.
//
// Along an axis, the padded position cell * STRIDE + r meets the taps r + j * STRIDE at the outputs cell - j:
//   dx[position] = the sum over taps of w[tap] * dy[output],  dw[tap] = the sum over positions of x[position] *
//   dy[output]
// A thread takes CELLS cells of a row, in WIDTH channels, and goes down a strip of rows. The weights, the sums of dw
// and the outputs that its cells meet all stay in registers, so each new row loads one row of dy.
#include "sweep.cuh"

enum { IMAGE = 1, DEPTH, ROW, COLUMN, ARRAYS }; // coordinates; the last two count cells
constexpr int CELLS = 2, REACH = (SIDE + STRIDE - 1) / STRIDE, SPAN = CELLS + REACH - 1;
constexpr int TAPS = DEPTH_TAPS * SIDE * SIDE;

struct Stencil {
    Image x, w, dy, dx; // x is null unless dw is wanted, and w and dx unless dx is
    Vector bias;        // its data may be null
    struct {
        Number input, output, before;
    } axis[3];
    Number first_row, end_row, first_column, strip_rows; // in cells
    Number accumulate;
    Sweep<ARRAYS> sweep; // a slot is a channel, and a sum a tap
};

INLINE Element *locate(const Image &image, const Index (&at)[ARRAYS], Index d, Index h, Index w) {
    return image.data + (at[IMAGE] * image.batch_step + at[SLOT] * image.channel_step + d * image.step[0] +
                         h * image.step[1] + w * image.step[2]);
}

struct Filter {
    Real weights[TAPS], bias;
};

template <int SUMS> INLINE void run_stencil(const Stencil &p) {
    const auto read = [&](Index channel) {
        Filter filter;
        filter.bias = p.bias.read_or(channel, 0);
        UNROLLED for (int tap = 0; tap < TAPS; tap++) {
            const Index offset = channel * p.w.batch_step + tap / (SIDE * SIDE) * p.w.step[0] +
                                 tap / SIDE % SIDE * p.w.step[1] + tap % SIDE * p.w.step[2];
            filter.weights[tap] = p.w.data ? widen(p.w.data[offset]) : 0;
        }
        return filter;
    };
    const auto visit = [&](const Index(&at)[ARRAYS], const Filter(&filters)[WIDTH], auto &dw) {
        const Index top = p.first_row + at[ROW], bottom = lesser(top + p.strip_rows, p.end_row);
        const Index left = p.first_column + at[COLUMN], d = at[DEPTH] + p.axis[0].before;
        // window[kd][j][i] is the output (d - kd, row - j, left + CELLS - 1 - i).
        Real window[DEPTH_TAPS][REACH][SPAN][WIDTH] = {};
        for (Index row = top - (REACH - 1); row < bottom; row++) {
            const auto is_output = [&](int kd, int j, int i) {
                return is_within(d - kd, p.axis[0].output) & is_within(row - j, p.axis[1].output) &
                       is_within(left + CELLS - 1 - i, p.axis[2].output);
            };
            UNROLLED for (int kd = 0; kd < DEPTH_TAPS; kd++) UNROLLED for (int i = 0; i < SPAN; i++) {
                Real newest[WIDTH] = {};
                if (is_output(kd, 0, i))
                    load_reals(locate(p.dy, at, d - kd, row, left + CELLS - 1 - i), newest);
                UNROLLED for (int j = REACH - 1; j >= 0; j--) UNROLLED for (int lane = 0; lane < WIDTH; lane++)
                    window[kd][j][i][lane] = j ? window[kd][j - 1][i][lane] : newest[lane];
            }
            if (row < top)
                continue;
            const Index h = row * STRIDE - p.axis[1].before, w = left * STRIDE - p.axis[2].before;
            const auto is_input = [&](int r, int c) {
                return is_within(h + r, p.axis[1].input) & is_within(w + c, p.axis[2].input);
            };
            Real x[STRIDE][CELLS * STRIDE][WIDTH];
            UNROLLED for (int r = 0; r < STRIDE; r++) UNROLLED for (int c = 0; c < CELLS * STRIDE; c++) {
                if (SUMS && is_input(r, c))
                    load_reals(locate(p.x, at, at[DEPTH], h + r, w + c), x[r][c]);
            }
            UNROLLED for (int r = 0; r < STRIDE; r++) UNROLLED for (int c = 0; c < CELLS * STRIDE; c++) {
                if (!is_input(r, c))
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
                            dw[tap][lane] += x[r][c][lane] * window[kd][j][i][lane];
                    }
                }
                UNROLLED for (int lane = 0; lane < WIDTH; lane++) dx[lane] += filters[lane].bias;
                if (p.dx.data)
                    store_reals(locate(p.dx, at, at[DEPTH], h + r, w + c), dx, p.accumulate);
            }
        }
    };
    run_sweep<SUMS>(p.sweep, read, visit);
}

constexpr int BLOCKS = TAPS == 9 && sizeof(Real) == 4 && INDEX_BITS == 32 ? 2 : 1;
KERNEL(BLOCKS) stencil(ARGUMENTS Stencil p) { run_stencil<0>(p); }
KERNEL(BLOCKS) stencil_sums(ARGUMENTS Stencil p) { run_stencil<TAPS>(p); }
