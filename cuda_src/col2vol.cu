// vol[n, c, position] = the sum of col[n, c, tap, o] over the taps with o * stride - before + tap * dilation =
// position.
//
// Only the taps of a position's phase are visited. A block takes some rows of one phase, and a run of their columns.
// Its threads go through one phase of the columns after another, so that neighbours read neighbours in col. The sums
// then pass through shared memory, to be written in the order of vol.
//
// A cell may have a single entry, so a thread sums one column of several rows at once, to have as many loads in flight.
#include "columns.cuh"
#include "phases.cuh"

constexpr int ROWS_AT_ONCE = sizeof(SUM) == 4 ? 8 : 4;

struct Col2vol {
    FIELDS_OF(Col2vol); // in arguments.py
};

// The entries of col along one axis. Their offsets may wrap where there are none.
struct Entries {
    Index count, output;
    Unsigned offset; // of the first one's tap
};

struct Row {
    Index exists, vol;
    Unsigned col;
    Index planes, lines; // how many entries it has along the depth and the height
};

struct Shared {
    Row row[THREADS];
    Entries column[THREADS];
    Staged<Real, 32768> sums;
};

INLINE Entries entries_of(const Col2vol &p, int a, Index position) {
    const Phase phase = p.axis[a].reach.of(position);
    return {phase.taps, phase.origin, (Unsigned)phase.first_tap * p.axis[a].tap_step};
}

INLINE Unsigned next_tap(const Col2vol &p, int a) {
    return (Unsigned)p.axis[a].reach.tap_period.value * p.axis[a].tap_step;
}

INLINE Unsigned next_entry(const Col2vol &p, int a) {
    return next_tap(p, a) - (Unsigned)p.axis[a].shift.value * p.col.step[a];
}

// Returns how many of them meet an output, and adds the offset of the first that does.
INLINE Index clip(const Col2vol &p, int a, Entries entries, Unsigned &offset) {
    const auto &axis = p.axis[a];
    const Index first = entries.output < axis.output ? 0 : axis.shift.quotient(entries.output - axis.output) + 1;
    offset += entries.offset + (Unsigned)entries.output * p.col.step[a] + first * next_entry(p, a);
    return entries.output < 0 ? 0 : lesser(entries.count, axis.shift.quotient(entries.output) + 1) - first;
}

INLINE Row find_row(const Col2vol &p, Index index) {
    Index plane = index;
    const Index within = p.axis[1].positions.split(plane), phase = p.axis[1].phases.split(plane);
    const Index h = within * p.axis[1].reach.period.value + phase, d = p.axis[0].input.split(plane);
    if (index >= p.rows || h >= p.axis[1].input.value)
        return {};
    Row row = {true, plane_offset(p.vol, p.channels, plane) + d * p.vol.step[0] + h * p.vol.step[1]};
    row.col = plane_offset(p.col, p.channels, plane);
    row.planes = clip(p, 0, entries_of(p, 0, d), row.col);
    row.lines = clip(p, 1, entries_of(p, 1, h), row.col);
    return row;
}

// The sums of one column, in the rows at `rows` that lie `row_step` apart.
// SUM is Real, or double where a cell has so many entries that Real would drift.
// A thread whose tap meets no output reads the nearest, and drops it, so that the warp stays on one row of col.
INLINE void add_entries(const Col2vol &p, const Row *rows, int row_step, Entries column, SUM (&sums)[ROWS_AT_ONCE]) {
    Index planes = 0, lines = 0;
    UNROLLED for (int i = 0; i < ROWS_AT_ONCE; i++) {
        planes = greater(planes, rows[i * row_step].planes);
        lines = greater(lines, rows[i * row_step].lines);
    }
    for (Index plane = 0; plane < planes; plane++)
        for (Index line = 0; line < lines; line++) {
            unsigned has_line = 0; // a bit for each row
            Unsigned row_offset[ROWS_AT_ONCE];
            UNROLLED for (int i = 0; i < ROWS_AT_ONCE; i++) {
                const Row &row = rows[i * row_step];
                has_line |= (plane < row.planes && line < row.lines) << i;
                row_offset[i] = row.col;
            }
            Unsigned offset = plane * next_entry(p, 0) + line * next_entry(p, 1) + column.offset;
            NOT_UNROLLED for (Index tap = 0; tap < column.count; tap++, offset += next_tap(p, 2)) {
                const Index output = column.output - tap * p.axis[2].shift.value;
                const Index nearest = output < 0 ? 0 : lesser(output, p.axis[2].output - 1);
                Element values[ROWS_AT_ONCE] = {};
                UNROLLED for (int i = 0; i < ROWS_AT_ONCE; i++) if (has_line >> i & 1) values[i] =
                    p.col.data[(Index)(row_offset[i] + offset + nearest * p.col.step[2])];
                UNROLLED for (int i = 0; i < ROWS_AT_ONCE; i++) sums[i] += output == nearest ? widen(values[i]) : 0;
            }
        }
}

// With four blocks, a thread would have too few registers for eight rows.
KERNEL(ROWS_AT_ONCE == 8 ? 3 : 4) col2vol(ARGUMENTS Col2vol p) {
    Shared &shared = shared_memory<Shared>();
    const Index groups = p.row_groups.value, rows = groups * ROWS_AT_ONCE;
    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        Index row_block = piece;
        const Index first = p.column_blocks.split(row_block) * p.block_columns.value;
        const Index columns = lesser(p.block_columns.value, p.axis[2].input.value - first);
        __syncthreads();
        if (threadIdx.x < rows)
            shared.row[threadIdx.x] = find_row(p, row_block * rows + threadIdx.x);
        if (threadIdx.x < columns)
            shared.column[threadIdx.x] = entries_of(p, 2, first + threadIdx.x);
        __syncthreads();
        for (Index index = threadIdx.x; index < groups * p.block_columns.value; index += THREADS) {
            Index phase = index;
            const Index within = p.block_positions.split(phase), group = p.row_groups.split(phase);
            const Index column = within * p.block_phases.value + phase;
            if (column >= columns)
                continue;
            SUM sums[ROWS_AT_ONCE] = {};
            add_entries(p, &shared.row[group], groups, shared.column[column], sums);
            UNROLLED for (int i = 0; i < ROWS_AT_ONCE; i++)
                shared.sums[(group + i * groups) * p.block_columns.value + column] = sums[i];
        }
        __syncthreads();
        for (Index index = threadIdx.x; index < rows * p.block_columns.value; index += THREADS) {
            Index row = index;
            const Index column = p.block_columns.split(row);
            if (column < columns && shared.row[row].exists) {
                Element *target = p.vol.data + (shared.row[row].vol + (first + column) * p.vol.step[2]);
                store_reals<1>(target, {shared.sums[index]}, p.accumulate);
            }
        }
    }
}
