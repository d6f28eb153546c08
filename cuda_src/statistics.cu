// Settles the mean and 1 / sqrt(variance + eps) that each group of slots is normalised with: from the moments of its
// parts, in which case it also updates any running statistics, or else from those.
//
// One launch serves both branches, so that their running statistics are updated together or not at all.
#include "moments.cuh"

constexpr int AHEAD = 4; // loads that a thread has in flight

struct Statistics {
    FIELDS_OF(Statistics); // in arguments.py
};

KERNEL(2) statistics(ARGUMENTS Statistics p) {
    for (Index piece = blockIdx.x; piece < p.pieces; piece += gridDim.x) {
        Index which = piece;
        const Index group = p.groups.split(which);
        const auto &branch = p.branch[which];
        Moments all = {};
        for (Index first = threadIdx.x; first < branch.parts.count; first += AHEAD * THREADS) {
            Moments parts[AHEAD] = {};
            UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) if (first + ahead * THREADS < branch.parts.count) {
                Index place[1] = {group * branch.group_step};
                branch.parts.advance(first + ahead * THREADS, place);
                parts[ahead] = branch.moments[place[0]];
            }
            UNROLLED for (int ahead = 0; ahead < AHEAD; ahead++) all += parts[ahead];
        }
        all = add_in_tree(shared_memory<Moments[THREADS]>(), all, threadIdx.x, p.threads, 1);
        if (threadIdx.x > 0)
            continue;
        const double running_mean = branch.running_mean.read_or(group, 0);
        const double running_var = branch.running_var.read_or(group, 1);
        const double used = branch.moments ? all.mean : running_mean;
        branch.mean.write(group, used);
        branch.mean_excess.write(group, isfinite(used) ? used - (Real)used : 0);
        branch.invstd.write(group, branch.moments ? all.inverse_deviation(p.eps) : 1 / sqrt(running_var + p.eps));
        if (branch.moments && branch.running_mean.data) {
            const double unbiased = all.variance(all.count - 1);
            branch.running_mean.write(group, p.momentum * running_mean + (1 - p.momentum) * all.mean);
            branch.running_var.write(group, p.momentum * running_var + (1 - p.momentum) * unbiased);
        }
    }
}
