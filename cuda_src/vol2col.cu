// col[n, c, tap, o] = vol[n, c, o * stride - before + tap * dilation], or 0 outside.
// Neighbouring threads take neighbouring outputs.
#include "columns.cuh"

struct Vol2col {
    FIELDS_OF(Vol2col); // in arguments.py
};

struct Row {
    Index vol, col, d, h; // offsets, and the position of the first tap
};

INLINE Row find_row(const Vol2col &p, Index row) {
    const Index h = p.axis[1].output.split(row), d = p.axis[0].output.split(row);
    return {plane_offset(p.vol, p.channels, row),
            plane_offset(p.col, p.channels, row) + d * p.col.step[0] + h * p.col.step[1],
            d * p.axis[0].stride - p.axis[0].before, h * p.axis[1].stride - p.axis[1].before};
}

// The cells that a row reads with these taps, or null if they are padding.
INLINE const Element *cells_of(const Vol2col &p, const Row &row, Index kd, Index kh) {
    const Index d = row.d + kd * p.axis[0].dilation, h = row.h + kh * p.axis[1].dilation;
    const bool inside = is_within(d, p.axis[0].input.value) && is_within(h, p.axis[1].input.value);
    return inside ? p.vol.data + (row.vol + d * p.vol.step[0] + h * p.vol.step[1]) : nullptr;
}

// Writes one output's taps along the width. `read` takes a position.
template <class Read>
INLINE void write_taps(const Vol2col &p, const Row &row, Index kd, Index kh, Index output, bool inside, Read read) {
    Element *__restrict__ col =
        p.col.data + (row.col + output * p.col.step[2] + kd * p.tap_step[0] + kh * p.tap_step[1]);
    for (Index kw = 0; kw < p.axis[2].kernel.value; kw++) {
        const Index w = output * p.axis[2].stride - p.axis[2].before + kw * p.axis[2].dilation;
        Element value = {};
        if (inside && is_within(w, p.axis[2].input.value))
            value = read(w);
        col[kw * p.tap_step[2]] = value;
    }
}

KERNEL(4) vol2col(ARGUMENTS Vol2col p) {
    for (Index index = first_of_thread(); index < p.rows * p.axis[2].output.value; index += threads_in_grid()) {
        Index rest = index;
        const Index output = p.axis[2].output.split(rest);
        const Row row = find_row(p, rest);
        for (Index kd = 0; kd < p.axis[0].kernel.value; kd++)
            for (Index kh = 0; kh < p.axis[1].kernel.value; kh++) {
                const Element *__restrict__ cells = cells_of(p, row, kd, kh);
                write_taps(p, row, kd, kh, output, cells, [&](Index w) { return cells[w * p.vol.step[2]]; });
            }
    }
}

using StagedCells = Staged<Element, 16384>;
constexpr int AHEAD = sizeof(Element) <= 4 ? 8 : sizeof(Element) <= 8 ? 4 : 1; // loads that a thread has in flight

// Brings the cells that these rows read with these taps into shared memory, one row after another.
INLINE void stage_rows(const Vol2col &p, const Row *rows, Index count, Index kd, Index kh, StagedCells &staged) {
    const Index end = count * p.axis[2].input.value;
    for (Index first = threadIdx.x; first < end; first += AHEAD * THREADS) {
        Element values[AHEAD] = {};
        UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) {
            Index row = first + ahead * THREADS;
            const Index w = p.axis[2].input.split(row);
            if (const Element *cells = row < count ? cells_of(p, rows[row], kd, kh) : nullptr)
                values[ahead] = cells[w * p.vol.step[2]];
        }
        UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) if (first + ahead * THREADS < end)
            staged[first + ahead * THREADS] = values[ahead];
    }
}

// Under a long stride, neighbouring outputs read cells that lie far apart. So whole rows come in through shared memory.
// A block takes some rows, for one tap of the depth and the height.
KERNEL(4) staged_vol2col(ARGUMENTS Vol2col p) {
    struct Shared {
        Row row[THREADS];
        StagedCells cells;
    } &shared = shared_memory<Shared>();
    const Index width = p.axis[2].input.value;
    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        Index row_block = piece;
        const Index kh = p.axis[1].kernel.split(row_block), kd = p.axis[0].kernel.split(row_block);
        const Index first = row_block * p.block_rows, rows = lesser(p.block_rows, p.rows - first);
        __syncthreads();
        if (threadIdx.x < rows)
            shared.row[threadIdx.x] = find_row(p, first + threadIdx.x);
        __syncthreads();
        stage_rows(p, shared.row, rows, kd, kh, shared.cells);
        __syncthreads();
        for (Index index = threadIdx.x; index < rows * p.axis[2].output.value; index += THREADS) {
            Index row = index;
            const Index output = p.axis[2].output.split(row);
            const auto read = [&](Index w) { return shared.cells[row * width + w]; };
            write_taps(p, Row(shared.row[row]), kd, kh, output, true, read);
        }
    }
}
