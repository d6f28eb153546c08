// Counts what each launch asks of global and shared memory, one request of a warp at a time. README.md has the rules.
#include "driver.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <tuple>
#include <utility>

using namespace emulator;

bool emulator::is_counting;

namespace {
constexpr size_t WIDEST = 16, SECTOR = 32, BANKS = 32, WORD = 4;

struct Access {
    uintptr_t instruction, address;
    uint8_t bytes, lane;
    bool writes, is_shared;
};

using Request = std::vector<Access>;

struct Counts {
    uint64_t accesses[2], used_bytes[2], sectors[2]; // of global loads, and of global stores
    uint64_t wavefronts, conflicts, main_loop_wavefronts, main_loop_conflicts;
} counts;

std::vector<Access> lanes[WARP];
bool has_multiplied;
std::string report;

// How many different units of this size the accesses touch, in each of `BINS` interleaved bins.
template <size_t BINS> std::array<uint64_t, BINS> units_touched(const Request &request, size_t unit) {
    std::vector<uintptr_t> units;
    for (const Access &access : request)
        for (uintptr_t at = access.address / unit; at <= (access.address + access.bytes - 1) / unit; at++)
            units.push_back(at);
    std::sort(units.begin(), units.end());
    units.erase(std::unique(units.begin(), units.end()), units.end());
    std::array<uint64_t, BINS> bins = {};
    for (uintptr_t at : units)
        bins[at % BINS]++;
    return bins;
}

void count_global(const Request &request) {
    const auto [bytes, writes] = std::pair(request[0].bytes, request[0].writes);
    const size_t unit = bytes & -bytes;
    counts.accesses[writes] += request.size();
    counts.used_bytes[writes] += units_touched<1>(request, unit)[0] * unit;
    counts.sectors[writes] += units_touched<1>(request, SECTOR)[0];
}

void count_shared(const Request &request) {
    const size_t together = BANKS * WORD / std::max<size_t>(request[0].bytes, WORD);
    std::map<size_t, Request> phases;
    for (const Access &access : request)
        phases[access.lane / together].push_back(access);
    for (const auto &[_, phase] : phases) {
        const auto words = units_touched<BANKS>(phase, WORD);
        const uint64_t wavefronts = *std::max_element(words.begin(), words.end());
        counts.wavefronts += wavefronts;
        counts.conflicts += wavefronts - 1;
        counts.main_loop_wavefronts += has_multiplied * wavefronts;
        counts.main_loop_conflicts += has_multiplied * (wavefronts - 1);
    }
}

// Lanes run one after another here. Instructions that every lane executes equally often show where they are in step.
std::map<std::tuple<uintptr_t, int, int>, Request> requests_of_warp() {
    std::map<uintptr_t, std::array<int, WARP>> executions;
    for (const auto &lane : lanes)
        for (const Access &access : lane)
            executions[access.instruction][access.lane]++;
    std::map<uintptr_t, bool> is_in_step;
    for (const auto &[instruction, times] : executions)
        is_in_step[instruction] = std::all_of(lanes, lanes + WARP, [&times = times](const auto &lane) {
            return lane.empty() || times[lane[0].lane] == *std::max_element(times.begin(), times.end());
        });
    std::map<std::tuple<uintptr_t, int, int>, Request> requests;
    for (const auto &lane : lanes) {
        std::map<uintptr_t, int> repeats;
        int steps = 0;
        for (const Access &access : lane) {
            requests[{access.instruction, steps, repeats[access.instruction]++}].push_back(access);
            if (is_in_step[access.instruction]) {
                steps++;
                repeats.clear();
            }
        }
    }
    return requests;
}
} // namespace

void emulator::note_matrix_product() { has_multiplied = true; }

void emulator::note_access(const void *instruction, uintptr_t address, size_t bytes, bool writes, bool is_shared) {
    const uint8_t me = lane();
    const size_t width = std::min(bytes & -bytes, WIDEST);
    for (size_t part = 0; part * width < bytes; part++) {
        const uintptr_t key = uintptr_t(instruction) << 8 | part << 1 | writes;
        lanes[me].push_back({key, address + part * width, uint8_t(width), me, writes, is_shared});
    }
}

void emulator::count_warp() {
    if (is_counting) {
        for (const auto &[_, request] : requests_of_warp())
            (request[0].is_shared ? count_shared : count_global)(request);
        for (auto &lane : lanes)
            lane.clear();
    }
    has_multiplied = false;
}

void emulator::count_launch(const Launch &launch) {
    if (!is_counting)
        return;
    const Counts c = std::exchange(counts, {});
    const std::pair<const char *, uint64_t> fields[] = {
        {"loads", c.accesses[0]},
        {"loaded_bytes", c.used_bytes[0]},
        {"load_sectors", c.sectors[0]},
        {"stored_bytes", c.used_bytes[1]},
        {"store_sectors", c.sectors[1]},
        {"wavefronts", c.wavefronts},
        {"conflicts", c.conflicts},
        {"main_loop_wavefronts", c.main_loop_wavefronts},
        {"main_loop_conflicts", c.main_loop_conflicts},
    };
    report += std::string("{\"kernel\": \"") + launch.kernel->name + "\"";
    for (const auto &[name, value] : fields)
        report += std::string(", \"") + name + "\": " + std::to_string(value);
    report += "}\n";
}

extern "C" void emulator_start_counting() {
    report.clear();
    is_counting = true;
}

// A line of JSON for each launch that has run since the start.
extern "C" const char *emulator_stop_counting() {
    is_counting = false;
    return report.c_str();
}
