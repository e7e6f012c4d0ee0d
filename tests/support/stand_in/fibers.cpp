// Runs a grid one block at a time, with a fiber for each thread. A fiber runs until it waits or
// ends, and odd blocks take their threads backwards, so a missing barrier gives wrong results.

#include <setjmp.h>
#include <ucontext.h>

struct Index {
    unsigned x;
};

struct Offer {
    unsigned long words[3];
};

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
}

namespace {

constexpr unsigned WARP = 32, MOST = 512, STACK = 1 << 16;

struct Barrier {
    unsigned arrived, passes;
};

struct Fiber {
    jmp_buf place;
    bool started, ended;
    unsigned exchanges;
    alignas(64) char stack[STACK];
};

Fiber fibers[MOST];
Barrier block, warps[MOST / WARP];
Offer offers[2][MOST];  // a lane may be one exchange ahead of the slowest in its warp
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
unsigned long progress;

void yield() {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void live() {
    for (;;) {
        kernel(arguments);
        fibers[threadIdx.x].ended = true;
        ++progress;
        yield();
    }
}

void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.place, 1);
    static ucontext_t context;
    fiber.started = true;
    getcontext(&context);
    context.uc_stack = {fiber.stack, 0, STACK};
    makecontext(&context, live, 0);
    setcontext(&context);
}

void wait(Barrier& barrier, unsigned threads) {
    unsigned passes = barrier.passes;
    ++progress;
    if (++barrier.arrived == threads) barrier = {0, passes + 1};
    while (barrier.passes == passes) yield();
}

bool run_block() {
    block = {};
    for (Barrier& warp : warps) warp = {};
    for (unsigned i = 0; i < blockDim.x; ++i) fibers[i].ended = false, fibers[i].exchanges = 0;
    for (bool waiting = true; waiting;) {
        unsigned long before = progress;
        waiting = false;
        for (unsigned turn = 0; turn < blockDim.x; ++turn) {
            threadIdx.x = blockIdx.x % 2 ? blockDim.x - 1 - turn : turn;
            Fiber& fiber = fibers[threadIdx.x];
            if (!fiber.ended) resume(fiber);
            waiting |= !fiber.ended;
        }
        if (progress == before) return false;
    }
    return true;
}

}  // namespace

extern "C" void __syncthreads() { wait(block, blockDim.x); }

extern "C" const Offer* exchange(const Offer& value) {
    unsigned own = threadIdx.x;
    Offer* offered = offers[fibers[own].exchanges++ % 2];
    offered[own] = value;
    wait(warps[own / WARP], WARP);
    return offered + own / WARP * WARP;
}

// Returns false if some threads wait at a barrier that others never reach.
extern "C" bool launch(void (*function)(void**), void** values, unsigned blocks, unsigned threads) {
    kernel = function, arguments = values, gridDim.x = blocks, blockDim.x = threads;
    for (unsigned left = blocks; left; --left) {  // a GPU promises no order of blocks either
        blockIdx.x = left - 1;
        if (run_block()) continue;
        for (Fiber& fiber : fibers) fiber.started = false;
        return false;
    }
    return true;
}
