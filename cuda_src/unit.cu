// The fused unit after its convolutions. A slot is a channel; conv and conv_z are dense and laid out alike.
//
//   u = (conv - mean) * invstd,  y = relu(u * scale + bias + r),  r = 0, z, or the same of conv_z
//   g = y > 0 ? dy : 0,  dbias = the sum of g,  dscale = the sum of g * u,  dz = g
//   dconv = scale * invstd * (g - (dbias + u * dscale) / count), without the fraction if the statistics are frozen
//
// Bit i % 8 of mask[i / 8] is y > 0 for the i-th element of conv in memory.
#include "sweep.cuh"

enum { CONV = 1, Y, Z, ARRAYS };

struct Branch {
    const Element *conv;
    Vector scale, bias;
    const Real *mean, *mean_excess, *invstd; // the excess is what rounding took off the mean
};

struct Unit {
    Branch branch[BRANCHES];
    Element *y, *z; // going backward, dy and dz; z may be null
    unsigned char *mask;
    Number relu, accumulate;
    Sweep<ARRAYS> sweep;
};

// With WIDTH 8 a pack is one byte of the mask. Otherwise `pack_mask` writes the mask afterwards.
KERNEL(2) normalise(ARGUMENTS Unit p) {
    Real mean[BRANCHES][WIDTH], gain[BRANCHES][WIDTH], bias[WIDTH];
    const auto begin = [&](int lane, Index channel) {
        bias[lane] = 0;
        UNROLLED for (int b = 0; b < BRANCHES; b++) {
            mean[b][lane] = p.branch[b].mean[channel];
            gain[b][lane] = p.branch[b].invstd[channel] * (Real)p.branch[b].scale.read(channel);
            bias[lane] += (Real)p.branch[b].bias.read(channel) - p.branch[b].mean_excess[channel] * gain[b][lane];
        }
    };
    const auto visit = [&](const Index(&at)[ARRAYS], auto &) {
        Real y[WIDTH] = {}, conv[WIDTH];
        if (p.z)
            load_reals(p.z + at[Z], y);
        UNROLLED for (int b = 0; b < BRANCHES; b++) {
            load_reals(p.branch[b].conv + at[CONV], conv);
            UNROLLED for (int lane = 0; lane < WIDTH; lane++) y[lane] += (conv[lane] - mean[b][lane]) * gain[b][lane];
        }
        Pack<Element, WIDTH> rounded;
        unsigned bits = 0;
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            const Real value = y[lane] + bias[lane];
            rounded.at[lane] = narrow<Element>(p.relu && value <= 0 ? 0 : value);
            bits |= (widen(rounded.at[lane]) > 0) << lane;
        }
        store_pack(p.y + at[Y], rounded);
        if (WIDTH == 8 && p.mask)
            p.mask[at[CONV] >> 3] = bits;
    };
    run_sweep<0>(p.sweep, begin, visit);
}

INLINE void load_passed(const Unit &p, const Index (&at)[ARRAYS], Real (&g)[WIDTH]) {
    load_reals(p.y + at[Y], g);
    const unsigned bits = p.mask ? p.mask[at[CONV] >> 3] >> (at[CONV] & 7) : ~0u;
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) g[lane] = bits >> lane & 1 ? g[lane] : 0;
}

// Sum 0 is dbias, and sum 1 + b is the dscale of branch b.
KERNEL(2) norm_sums(ARGUMENTS Unit p) {
    Real mean[BRANCHES][WIDTH], invstd[BRANCHES][WIDTH];
    const auto begin = [&](int lane, Index channel) {
        UNROLLED for (int b = 0; b < BRANCHES; b++) {
            mean[b][lane] = p.branch[b].mean[channel];
            invstd[b][lane] = p.branch[b].invstd[channel];
        }
    };
    const auto visit = [&](const Index(&at)[ARRAYS], Real(&sums)[1 + BRANCHES][WIDTH]) {
        Real g[WIDTH], conv[WIDTH];
        load_passed(p, at, g);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) sums[0][lane] += g[lane];
        UNROLLED for (int b = 0; b < BRANCHES; b++) {
            load_reals(p.branch[b].conv + at[CONV], conv);
            UNROLLED for (int lane = 0; lane < WIDTH; lane++) sums[1 + b][lane] +=
                g[lane] * ((conv[lane] - mean[b][lane]) * invstd[b][lane]);
        }
        if (p.z)
            store_reals(p.z + at[Z], g, p.accumulate);
    };
    run_sweep<1 + BRANCHES>(p.sweep, begin, visit);
}

struct NormGrad {
    const Real *dbias, *dscale; // null if the statistics are frozen
    double count;
    Unit unit; // of one branch, with dconv as its z
};

KERNEL(2) norm_grad(ARGUMENTS NormGrad p) {
    const Branch &branch = p.unit.branch[0];
    Real mean[WIDTH], gain[WIDTH], shift[WIDTH], slope[WIDTH];
    const auto begin = [&](int lane, Index channel) {
        mean[lane] = branch.mean[channel];
        gain[lane] = branch.invstd[channel] * (Real)branch.scale.read(channel);
        shift[lane] = p.dbias ? p.dbias[channel] / (Real)p.count : 0;
        slope[lane] = p.dbias ? p.dscale[channel] / (Real)p.count * branch.invstd[channel] : 0;
    };
    const auto visit = [&](const Index(&at)[ARRAYS], auto &) {
        Real g[WIDTH], conv[WIDTH];
        load_passed(p.unit, at, g);
        if (p.dbias) {
            load_reals(branch.conv + at[CONV], conv);
            UNROLLED for (int lane = 0; lane < WIDTH; lane++) g[lane] -=
                shift[lane] + (conv[lane] - mean[lane]) * slope[lane];
        }
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) g[lane] *= gain[lane];
        store_reals(p.unit.z + at[Z], g, false);
    };
    run_sweep<0>(p.unit.sweep, begin, visit);
}
