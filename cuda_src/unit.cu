// The fused unit after its convolutions, and `normalize`, whose conv is its x. The branches' conv are laid out alike.
//
//   u = (conv - mean) * invstd,  t = u * scale + bias + r,  r = 0, z, or the same of conv_z;  y = act(t)
//   g = act'(t) * dy,  dbias = the sum of g,  dscale = the sum of g * u,  dz = g
//   dconv = invstd * (scale * g - (the sum of scale * g + u * the sum of scale * g * u) / count)
// The last two sums run over a group, and are left out if the statistics are frozen.
//
// A slot is a channel, or in a group norm a channel of an image. A group is `group_size` adjacent slots.
// The mask has a bit for each element, at the offset BIT. With SMOOTH there is none, and t is computed again.
#include "activations.cuh"
#include "sweep.cuh"

enum { CONV = 1, Y, Z, OUT, BIT, ARRAYS };

struct Branch {
    FIELDS_OF(Branch); // in arguments.py
};

struct Unit {
    FIELDS_OF(Unit); // in arguments.py
};

struct Slot {
    Real mean[BRANCHES], invstd[BRANCHES], gain[BRANCHES], bias;
    Real shift, slope; // the sums' share of dconv, and its factor of u
};

using Slots = Slot[WIDTH];

INLINE Slot read_slot(const Unit &p, Index index) {
    const Index group = p.group_size.quotient(index), channel = p.channels.split(index);
    Slot slot = {};
    UNROLLED for (int b = 0; b < BRANCHES; b++) {
        const Branch &branch = p.branch[b];
        slot.mean[b] = branch.mean.read(group);
        slot.invstd[b] = branch.invstd.read(group);
        slot.gain[b] = slot.invstd[b] * (Real)branch.scale.read_or(channel, 1);
        slot.bias += (Real)branch.bias.read_or(channel, 0) - (Real)branch.mean_excess.read_or(group, 0) * slot.gain[b];
    }
    if (p.sums[0]) {
        slot.shift = p.sums[0][group] / (Real)p.count * slot.invstd[0];
        slot.slope = p.sums[1][group] / (Real)p.count * slot.invstd[0];
    }
    return slot;
}

template <int SUMS, class Visit> INLINE void run_unit(const Unit &p, Visit visit) {
    run_sweep<SUMS>(p.sweep, [&](Index index) { return read_slot(p, index); }, visit);
}

using Centred = Real[BRANCHES][WIDTH]; // conv - mean

INLINE void load_centred(const Unit &p, const Slots &slots, const Index (&at)[ARRAYS], Centred &centred) {
    UNROLLED for (int b = 0; b < BRANCHES; b++) {
        load_reals(p.branch[b].conv + at[CONV], centred[b]);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) centred[b][lane] -= slots[lane].mean[b];
    }
}

INLINE void find_argument(const Unit &p, const Slots &slots, const Index (&at)[ARRAYS], const Centred &centred,
                          Real (&t)[WIDTH]) {
    if (p.z)
        load_reals(p.z + at[Z], t);
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
        t[lane] = p.z ? t[lane] : 0;
        UNROLLED for (int b = 0; b < BRANCHES; b++) t[lane] += centred[b][lane] * slots[lane].gain[b];
        t[lane] += slots[lane].bias;
    }
}

// The threads whose packs make up a byte are neighbours.
INLINE void store_bits(const Unit &p, Index first, unsigned bits) {
    if (p.flags) {
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) p.flags[first + lane] = bits >> lane & 1;
    } else if (p.mask) {
        constexpr int SHARING = 8 / WIDTH;
        const unsigned neighbours = ((1u << SHARING) - 1) << (threadIdx.x % 32 / SHARING * SHARING);
        bits <<= first & 7;
        UNROLLED for (int distance = 1; distance < SHARING; distance *= 2) bits |=
            __shfl_xor_sync(neighbours, bits, distance);
        if (first % 8 == 0)
            p.mask[first >> 3] = bits;
    }
}

// With fewer blocks, the one load of a unit without z would leave the memory idle.
KERNEL(BRANCHES == 1 && !SMOOTH && INDEX_BITS == 32 && sizeof(Real) == 4 ? 4 : 2) normalise(ARGUMENTS Unit p) {
    const auto visit = [&](const Index(&at)[ARRAYS], const Slots &slots, auto &) {
        Centred centred;
        Real t[WIDTH];
        load_centred(p, slots, at, centred);
        find_argument(p, slots, at, centred, t);
        unsigned bits = 0;
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            bits |= passes(p.activation, t[lane]) << lane;
            t[lane] = activate(p.activation, p.slope, t[lane]);
        }
        store_reals(p.y + at[Y], t, false);
        if (!SMOOTH)
            store_bits(p, at[BIT], bits);
    };
    run_unit<0>(p, visit);
}

INLINE void load_passed(const Unit &p, const Slots &slots, const Index (&at)[ARRAYS], const Centred &centred,
                        Real (&g)[WIDTH]) {
    load_reals(p.y + at[Y], g);
    if (SMOOTH) {
        Real t[WIDTH];
        find_argument(p, slots, at, centred, t);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) g[lane] =
            smooth_activation_grad(p.activation, t[lane], g[lane]);
    } else if (p.mask) {
        const unsigned bits = p.mask[at[BIT] >> 3] >> (at[BIT] & 7);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) if (!(bits >> lane & 1)) g[lane] =
            p.activation == ACT_LEAKY_RELU ? (Real)p.slope * g[lane] : 0;
    }
}

// Sum 0 is of g, and sum 1 + b of g * u in branch b.
KERNEL(2) norm_sums(ARGUMENTS Unit p) {
    const auto visit = [&](const Index(&at)[ARRAYS], const Slots &slots, Real(&sums)[1 + BRANCHES][WIDTH]) {
        Centred centred;
        Real g[WIDTH];
        load_centred(p, slots, at, centred);
        load_passed(p, slots, at, centred, g);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            sums[0][lane] += g[lane];
            UNROLLED for (int b = 0; b < BRANCHES; b++) sums[1 + b][lane] +=
                g[lane] * (centred[b][lane] * slots[lane].invstd[b]);
        }
        if (p.out)
            store_reals(p.out + at[OUT], g, p.accumulate);
    };
    run_unit<1 + BRANCHES>(p, visit);
}

// The dconv of branch 0.
KERNEL(2) norm_grad(ARGUMENTS Unit p) {
    const auto visit = [&](const Index(&at)[ARRAYS], const Slots &slots, auto &) {
        Centred centred = {};
        Real g[WIDTH];
        if (SMOOTH || p.sums[0])
            load_centred(p, slots, at, centred);
        load_passed(p, slots, at, centred, g);
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            g[lane] *= slots[lane].gain[0];
            if (p.sums[0])
                g[lane] -= slots[lane].shift + centred[0][lane] * slots[lane].invstd[0] * slots[lane].slope;
        }
        store_reals(p.out + at[OUT], g, p.accumulate);
    };
    run_unit<0>(p, visit);
}
