// Runs a launch one block at a time. Each thread is a fiber, which runs until it has to wait for others.
#include "driver.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>

using namespace emulator;

Indices emulator::indices;
Running emulator::running;
std::string emulator::fault_message;
CUresult emulator::fault;

namespace {
enum class Waits { FOR_BLOCK, FOR_WARP, FOR_NEIGHBOUR, NO_MORE };

struct Copy {
    void *target;
    char bytes[16];
    int group;
};

// swapcontext would make a system call on each switch, so ucontext only starts a fiber. This is what switches.
// Without noipa, GCC takes these functions to leave the globals alone.
struct Continuation {
    void *state[5];
};

[[gnu::noipa, noreturn]] void jump(Continuation &to) { __builtin_longjmp(to.state, 1); }

[[gnu::noipa]] void transfer(Continuation &from, Continuation &to) {
    if (!__builtin_setjmp(from.state))
        jump(to);
}

struct Fiber {
    Continuation start, resume;
    char *stack;
    Waits waits;
    int exchanges, committed_groups;
    unsigned shown[2], shuffles; // to a neighbour, in turn
    std::deque<Copy> copies;
};

Continuation scheduler;
Fiber fibers[1024];
// Two sets in turn, since a lane may make its next offer while others still read the last.
Offer offers[2][WARP];

Fiber &me() { return fibers[running.thread]; }

void pause(Waits waits) {
    me().waits = waits;
    transfer(me().resume, scheduler);
}

// Every block enters at the setjmp, whatever became of the one before.
void fiber_main() {
    if (!__builtin_setjmp(me().start.state))
        jump(scheduler);
    running.launch->kernel->call(reinterpret_cast<const char *>(running.launch->arguments.data()));
    pause(Waits::NO_MORE);
}

[[gnu::noipa]] void create_fiber(int thread) {
    running.thread = thread;
    // The odd size keeps the stacks' tops out of each other's cache sets.
    me().stack =
        static_cast<char *>(mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {me().stack, 0, STACK_BYTES - thread % 64 * 320};
    makecontext(&context, fiber_main, 0);
    if (!__builtin_setjmp(scheduler.state))
        setcontext(&context);
}

Triple position_in(Triple size, uint64_t index) {
    return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

void note_fault(CUresult error, const std::string &what) {
    fault = error;
    fault_message = what + ", in thread " + std::to_string(running.thread) + " of block " +
                    std::to_string(indices.block.x) + " of " + running.launch->kernel->name;
}

// Runs a warp's threads up to the next barrier. Returns whether any of them waits there.
bool run_warp(int first, int end, const Triple *positions) {
    for (bool is_shuffling = false;;) {
        int at_warp = 0, at_block = 0, at_neighbour = 0;
        for (running.thread = first; running.thread < end && !fault; running.thread++) {
            if (is_shuffling ? me().waits == Waits::FOR_NEIGHBOUR : me().waits != Waits::NO_MORE) {
                indices.thread = positions[running.thread];
                running.stack = reinterpret_cast<uintptr_t>(me().stack);
                transfer(scheduler, me().resume);
            }
            at_warp += me().waits == Waits::FOR_WARP;
            at_block += me().waits == Waits::FOR_BLOCK;
            at_neighbour += me().waits == Waits::FOR_NEIGHBOUR;
        }
        is_shuffling = at_neighbour > 0 && !fault;
        if (is_shuffling)
            continue;
        if (at_warp > 0 && at_warp < WARP && !fault)
            note_fault(CUDA_ERROR_LAUNCH_FAILED, "not all lanes reach a warp-wide instruction");
        if (at_warp == 0 || fault) {
            count_warp();
            return at_block > 0 && !fault;
        }
    }
}

void run_block(const std::vector<Triple> &positions) {
    const int threads = positions.size();
    for (int thread = 0; thread < threads; thread++) {
        Fiber &fiber = fibers[thread];
        if (!fiber.stack)
            create_fiber(thread);
        fiber.resume = fiber.start;
        fiber.waits = Waits::FOR_BLOCK;
        fiber.exchanges = fiber.committed_groups = fiber.shuffles = 0;
        fiber.copies.clear();
    }
    running.first_interval = running.interval + 1;
    for (bool waiting = true; waiting && !fault;) {
        running.interval++;
        waiting = false;
        for (int first = 0; first < threads; first += WARP)
            waiting |= run_warp(first, std::min(first + WARP, threads), positions.data());
    }
}
} // namespace

void emulator::run_launch(const Launch &launch) {
    const Triple block = indices.block_size = launch.block_size, grid = indices.grid_size = launch.grid_size;
    std::vector<Triple> positions;
    for (unsigned thread = 0; thread < block.x * block.y * block.z; thread++)
        positions.push_back(position_in(block, thread));
    running.launch = &launch;
    for (uint64_t index = 0; index < uint64_t(grid.x) * grid.y * grid.z && !fault; index++) {
        indices.block = position_in(grid, index);
        run_block(positions);
    }
    count_launch(launch);
    running.launch = nullptr;
}

void emulator::fail(CUresult error, const std::string &what) {
    note_fault(error, what);
    jump(scheduler);
}

void emulator::wait_for_block() { pause(Waits::FOR_BLOCK); }

int emulator::lane() { return running.thread % WARP; }

const Offer *emulator::exchange(const Offer &mine) {
    Offer *set = offers[me().exchanges++ % 2];
    set[lane()] = mine;
    pause(Waits::FOR_WARP);
    return set;
}

unsigned emulator::exchange_with_neighbour(unsigned mine, int distance) {
    const unsigned turn = me().shuffles++;
    me().shown[turn % 2] = mine;
    pause(Waits::FOR_NEIGHBOUR);
    const Fiber &neighbour = fibers[running.thread ^ distance];
    if (neighbour.shuffles <= turn)
        fail(CUDA_ERROR_LAUNCH_FAILED, "a lane's neighbour does not reach their shuffle");
    return neighbour.shown[turn % 2];
}

// Until the copy is waited for, its target holds NaNs. It counts as a write both now and then.
void emulator::start_copy(void *target, const void *source, bool wanted) {
    Copy copy = {target, {}, me().committed_groups};
    if (wanted) {
        check_alignment(source, sizeof copy.bytes);
        check_access(source, sizeof copy.bytes, false, __builtin_return_address(0));
        memcpy(copy.bytes, source, sizeof copy.bytes);
    }
    check_alignment(target, sizeof copy.bytes);
    check_access(target, sizeof copy.bytes, true, __builtin_return_address(0));
    memset(target, 0xFF, sizeof copy.bytes);
    me().copies.push_back(copy);
}

void emulator::commit_copies() { me().committed_groups++; }

void emulator::wait_for_copies(int pending) {
    for (auto &copies = me().copies; !copies.empty() && copies.front().group < me().committed_groups - pending;) {
        check_access(copies.front().target, sizeof(Copy::bytes), true, nullptr);
        memcpy(copies.front().target, copies.front().bytes, sizeof(Copy::bytes));
        copies.pop_front();
    }
}
