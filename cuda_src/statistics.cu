// Settles the mean and 1 / sqrt(variance + eps) that each channel is normalised with: from the moments that the
// convolution's tiles left, in which case it also updates the running statistics, or else from those.
//
// One launch serves both branches, so that their running statistics are updated together or not at all.
#include "moments.cuh"

struct Statistics {
    struct {
        const Moments *moments; // [channel][tile], or null
        Number tiles, tile_rows;
        Vector running_mean, running_var;
        Real *mean, *mean_excess, *invstd;
    } branch[2];
    Divisor channels;
    Number pieces, count; // channels of all branches; values per channel
    double momentum, eps;
};

INLINE double sum_over_block(double value) {
    auto &tree = shared_memory<double[THREADS]>();
    __syncthreads();
    tree[threadIdx.x] = value;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half)
            tree[threadIdx.x] += tree[threadIdx.x + half];
    }
    __syncthreads();
    return tree[0];
}

KERNEL(4) statistics(ARGUMENTS Statistics p) {
    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        Index which = piece;
        const Index channel = p.channels.split(which);
        const auto &branch = p.branch[which];
        double mean = 0, deviations = 0;
        if (branch.moments) {
            const Moments *tiles = branch.moments + channel * branch.tiles;
            const auto rows_of = [&](Index tile) {
                return lesser(branch.tile_rows, p.count - tile * branch.tile_rows);
            };
            for (Index tile = threadIdx.x; tile < branch.tiles; tile += THREADS)
                mean += rows_of(tile) * tiles[tile].mean;
            mean = sum_over_block(mean) / p.count;
            for (Index tile = threadIdx.x; tile < branch.tiles; tile += THREADS) {
                const double distance = tiles[tile].mean - mean;
                deviations += tiles[tile].deviations + rows_of(tile) * distance * distance;
            }
            deviations = sum_over_block(deviations);
        }
        if (threadIdx.x > 0)
            continue;
        const double running_mean = branch.running_mean.read(channel), running_var = branch.running_var.read(channel);
        const double used = branch.moments ? mean : running_mean;
        branch.mean[channel] = used;
        branch.mean_excess[channel] = isfinite(used) ? used - (Real)used : 0;
        branch.invstd[channel] = 1 / sqrt((branch.moments ? deviations / p.count : running_var) + p.eps);
        if (branch.moments) {
            branch.running_mean.write(channel, p.momentum * running_mean + (1 - p.momentum) * mean);
            branch.running_var.write(channel, p.momentum * running_var + (1 - p.momentum) * deviations / (p.count - 1));
        }
    }
}
