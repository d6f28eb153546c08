// What a compiled module and the driver know of each other.
#pragma once

#include <stddef.h>

namespace emulator {

constexpr size_t MOST_DYNAMIC_SHARED = 227 * 1024; // an H100's
constexpr int WARP = 32;

struct Triple {
    unsigned x, y, z;
};

struct Indices {
    Triple thread, block, block_size, grid_size;
};

struct Kernel {
    const char *name;
    void (*call)(const char *arguments);
    size_t argument_bytes;
};

// A module exports one of these as `emulated_module`. Its zero-initialised data is its shared memory.
struct Module {
    const Kernel *kernels; // up to one with no name
    const char *image, *shared, *end;
    const char *dynamic_shared;
};

// What one lane shows the others in a warp-wide instruction.
union Offer {
    unsigned words[6];
    unsigned short halves[12];
};

extern Indices indices; // of the running thread

void wait_for_block();
int lane();
const Offer *exchange(const Offer &mine);                      // the offers of all lanes, once all have made one
unsigned exchange_with_neighbour(unsigned mine, int distance); // the lane whose number differs in that bit
void note_matrix_product();
void check_access(const void *address, size_t bytes, bool writes, const void *instruction);
void check_alignment(const void *address, size_t bytes);

void start_copy(void *target, const void *source, bool wanted);
void commit_copies();
void wait_for_copies(int pending);

} // namespace emulator
