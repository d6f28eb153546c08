// The hooks that GCC's sanitizers call from a kernel: every load and store, and some undefined behaviour.
#include "driver.h"

using namespace emulator;

namespace {
constexpr int16_t SEVERAL = -1;

// The last write and reads of a byte of shared memory, and between which barriers they were.
struct History {
    uint32_t written, read;
    int16_t writer, reader;
};

History histories[MOST_DYNAMIC_SHARED + (64 << 10)];

[[noreturn, gnu::cold]] void fail_on_race(const char *with) {
    fail(CUDA_ERROR_LAUNCH_FAILED, std::string("shared-memory race with another thread's ") + with);
}

void check_shared(size_t offset, size_t bytes, bool writes) {
    const uint32_t now = running.interval;
    const int thread = running.thread;
    for (History *byte = histories + offset, *end = byte + bytes; byte < end; byte++) {
        if (byte->written == now && byte->writer != thread)
            fail_on_race("write");
        if (writes) {
            if (byte->read == now && byte->reader != thread)
                fail_on_race("read");
            byte->written = now;
            byte->writer = thread;
        } else {
            if (byte->written < running.first_interval)
                fail(CUDA_ERROR_LAUNCH_FAILED, "shared-memory race, or a read of a byte that is never written");
            byte->reader = byte->read == now && byte->reader != thread ? SEVERAL : thread;
            byte->read = now;
        }
    }
}

bool lies_in(uintptr_t address, const void *start, size_t bytes) { return address - uintptr_t(start) < bytes; }

[[noreturn, gnu::cold]] void fail_out_of_bounds(size_t bytes, bool writes) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS,
         std::string("out-of-bounds ") + (writes ? "write" : "read") + " of " + std::to_string(bytes) + " bytes");
}
} // namespace

void emulator::check_access(const void *pointer, size_t bytes, bool writes, const void *instruction) {
    const uintptr_t address = uintptr_t(pointer);
    if (address - running.stack < STACK_BYTES || lies_in(address, &indices, sizeof indices) || !running.launch)
        return;
    const Module &module = *running.launch->module;
    const bool is_shared = lies_in(address, module.shared, module.end - module.shared);
    if (is_shared) {
        if (lies_in(address, module.dynamic_shared, MOST_DYNAMIC_SHARED) &&
            !lies_in(address + bytes - 1, module.dynamic_shared, running.launch->dynamic_shared_bytes))
            fail_out_of_bounds(bytes, writes);
        check_shared(address - uintptr_t(module.shared), bytes, writes);
    } else if (!is_allocated(address, bytes, running.launch->context)) {
        if (writes || !lies_in(address, module.image, module.shared - module.image))
            fail_out_of_bounds(bytes, writes);
        return;
    }
    if (is_counting && instruction)
        note_access(instruction, address, bytes, writes, is_shared);
}

void emulator::check_alignment(const void *address, size_t bytes) {
    if (uintptr_t(address) % bytes != 0)
        fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access");
}

#define CALLER __builtin_return_address(0)
#define ACCESS_HOOKS(BYTES)                                                                                            \
    void __tsan_read##BYTES(void *address) { check_access(address, BYTES, false, CALLER); }                            \
    void __tsan_write##BYTES(void *address) { check_access(address, BYTES, true, CALLER); }

#define UNDEFINED_HOOK(NAME, WHAT)                                                                                     \
    void __ubsan_handle_##NAME(const SourceLocation *at) {                                                             \
        fail(CUDA_ERROR_LAUNCH_FAILED, std::string(WHAT " at ") + at->file + ":" + std::to_string(at->line));          \
    }

struct SourceLocation {
    const char *file;
    uint32_t line;
};

extern "C" {
void __tsan_init() {}
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __tsan_read_range(void *address, size_t bytes) { check_access(address, bytes, false, CALLER); }
void __tsan_write_range(void *address, size_t bytes) { check_access(address, bytes, true, CALLER); }

UNDEFINED_HOOK(type_mismatch_v1, "misaligned access")
UNDEFINED_HOOK(out_of_bounds, "out-of-bounds index")
UNDEFINED_HOOK(add_overflow, "signed overflow")
UNDEFINED_HOOK(sub_overflow, "signed overflow")
UNDEFINED_HOOK(mul_overflow, "signed overflow")
UNDEFINED_HOOK(negate_overflow, "signed overflow")
UNDEFINED_HOOK(divrem_overflow, "signed overflow")
}
