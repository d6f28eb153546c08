// Between a mask and a byte for each of its bits. Bit i of a row is bit i % 8 of its byte i / 8.
#include "indices.cuh"

struct Mask {
    FIELDS_OF(Mask); // in arguments.py
};

KERNEL(4) pack_mask(ARGUMENTS Mask p) {
    for (Index byte = first_of_thread(); byte < p.count; byte += threads_in_grid()) {
        Index row = byte;
        const Index first = 8 * p.row_bytes.split(row);
        unsigned bits = 0;
        for (int bit = 0; bit < 8 && first + bit < p.row_bits.value; bit++)
            bits |= p.flags[row * p.row_step + first + bit] << bit;
        p.mask[byte] = bits;
    }
}

KERNEL(4) unpack_mask(ARGUMENTS Mask p) {
    for (Index index = first_of_thread(); index < p.count; index += threads_in_grid()) {
        Index row = index;
        const Index bit = p.row_bits.split(row);
        p.flags[row * p.row_step + bit] = p.mask[row * p.row_bytes.value + (bit >> 3)] >> (bit & 7) & 1;
    }
}
