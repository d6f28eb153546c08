// Describes a file's kernels to the driver. The stand-in for nvcc puts this after the file, and lists them in KERNELS.
#pragma once

#include <utility>

namespace emulator {

// Where the arguments lie in a launch's buffer, each at its own alignment, and then where they end.
template <class... Arguments> struct Buffer {
    size_t offset[sizeof...(Arguments) + 1] = {};

    constexpr Buffer() {
        size_t end = 0, index = 0;
        ((offset[index] = (end + alignof(Arguments) - 1) / alignof(Arguments) * alignof(Arguments),
          end = offset[index++] + sizeof(Arguments)),
         ...);
        offset[index] = end;
    }
};

template <class... Arguments, size_t... INDEX>
UNCHECKED void call(void (*kernel)(Arguments...), const char *buffer, std::index_sequence<INDEX...>) {
    constexpr Buffer<Arguments...> layout;
    kernel(*reinterpret_cast<const Arguments *>(buffer + layout.offset[INDEX])...);
}

template <auto KERNEL, class... Arguments> constexpr Kernel describe(const char *name, void (*)(Arguments...)) {
    return {name, [](const char *buffer) { call(KERNEL, buffer, std::index_sequence_for<Arguments...>()); },
            Buffer<Arguments...>().offset[sizeof...(Arguments)]};
}

} // namespace emulator

#define DESCRIBE(name) emulator::describe<name>(#name, name),

extern "C" {
__attribute__((visibility("hidden"))) extern const char __ehdr_start[], __bss_start[], _end[]; // from the linker
static constexpr emulator::Kernel emulated_kernels[] = {KERNELS{}};
extern const emulator::Module emulated_module = {emulated_kernels, __ehdr_start, __bss_start, _end,
                                                 emulator::dynamic_shared};
}
