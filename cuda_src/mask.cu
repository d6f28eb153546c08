// Bit i % 8 of mask[i / 8] belongs to the i-th element of the fused unit's convolution in memory.
#include "elements.cuh"

struct Packing {
    unsigned char *mask;
    const Element *y;
    Walk<1> order; // from i to y
};

KERNEL(4) pack_mask(ARGUMENTS Packing p) {
    for (Index byte = first_of_thread(); byte < (p.order.count + 7) >> 3; byte += threads_in_grid()) {
        unsigned bits = 0;
        for (int bit = 0; bit < 8 && 8 * byte + bit < p.order.count; bit++) {
            Index place[1] = {};
            p.order.advance(8 * byte + bit, place);
            bits |= (widen(p.y[place[0]]) > 0) << bit;
        }
        p.mask[byte] = bits;
    }
}

struct Unpacking {
    const unsigned char *mask;
    bool *flags;
    Number count;
};

KERNEL(4) unpack_mask(ARGUMENTS Unpacking p) {
    for (Index index = first_of_thread(); index < p.count; index += threads_in_grid())
        p.flags[index] = p.mask[index >> 3] >> (index & 7) & 1;
}
