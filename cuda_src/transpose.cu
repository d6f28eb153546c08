// target = source, where the two have different fastest axes. Square tiles turn in shared memory, so that reads
// run along the source's fastest axis and writes along the target's.
#include "elements.cuh"

constexpr int SIDE = 32;
enum { TARGET, SOURCE };

struct Transposition {
    FIELDS_OF(Transposition); // in arguments.py
};

KERNEL(4) transpose(ARGUMENTS Transposition p) {
    auto &tile = shared_memory<Element[SIDE][SIDE + 1]>();
    const int lane = threadIdx.x % SIDE;
    for (Index index = blockIdx.x; index < p.tiles; index += gridDim.x) {
        Index rest = index, offset[2] = {};
        const Index read = p.read.tiles.split(rest) * SIDE, written = p.written.tiles.split(rest) * SIDE;
        p.others.advance(rest, offset);
        const auto locate = [&](int array, int along_read, int along_written, Index &place) {
            const Index r = read + along_read, w = written + along_written;
            if (r >= p.read.length || w >= p.written.length)
                return false;
            place = offset[array] + r * p.read.step[array] + w * p.written.step[array];
            return true;
        };
        Index place;
        UNROLLED for (int turn = 0; turn < SIDE * SIDE / THREADS; turn++) {
            const int line = (turn * THREADS + threadIdx.x) / SIDE;
            if (locate(SOURCE, lane, line, place))
                tile[line][lane] = p.source[place];
        }
        __syncthreads();
        UNROLLED for (int turn = 0; turn < SIDE * SIDE / THREADS; turn++) {
            const int line = (turn * THREADS + threadIdx.x) / SIDE;
            if (locate(TARGET, line, lane, place))
                p.target[place] = tile[lane][line];
        }
        __syncthreads();
    }
}
