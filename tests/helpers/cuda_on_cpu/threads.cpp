// Runs a grid's blocks one after another. A block's threads are coroutines, which give way at barriers. x86-64 only.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned int u32;
const int MOST_THREADS = 1024, STACK_WORDS = 8200, SAVED_REGISTERS = 6;

struct dim3 { u32 x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned short dynamic_shared_memory[1 << 16];
u32 posted_words[MOST_THREADS][6];
const unsigned short *posted_rows[MOST_THREADS];

// swapcontext would make a system call each time.
extern "C" void switch_stack(void **save, void *load);
asm(".text; switch_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

struct barrier { int arrived, passes; };

alignas(16) static void *stacks[MOST_THREADS][STACK_WORDS];
static void *tops[MOST_THREADS], *scheduler, **arguments;
static void (*kernel)(void **);
static barrier block, warps[MOST_THREADS];
static int running, flags;
static bool has_moved;

static void give_way() { switch_stack(&tops[threadIdx.x], scheduler); }

static void open_if_all_are_at(barrier &at, int count) {
    has_moved = true;
    if (at.arrived == count) at = {0, at.passes + 1};
}

static void wait_at(barrier &at, int count) {
    const int passes = at.passes;
    at.arrived++;
    open_if_all_are_at(at, count);
    while (at.passes == passes) give_way();
}

void __syncthreads() { wait_at(block, running); }
void __syncwarp(u32 mask) { wait_at(warps[(threadIdx.x & ~31) + __builtin_ctz(mask)], __builtin_popcount(mask)); }

int __syncthreads_or(int flag) {
    flags |= flag;
    __syncthreads();
    const int any = flags;
    __syncthreads();
    flags = 0;
    __syncthreads();
    return any;
}

static void run_thread() {
    kernel(arguments);
    open_if_all_are_at(block, --running);
    void *unused;
    tops[threadIdx.x] = nullptr;
    switch_stack(&unused, scheduler);
}

static void run_block(u32 shared_bytes) {
    memset(dynamic_shared_memory, 255, shared_bytes);  // NaN, which shows if it is read before it is written
    running = blockDim.x;
    for (u32 thread = 0; thread < blockDim.x; thread++) {
        void **top = stacks[thread] + STACK_WORDS - 8;
        top[SAVED_REGISTERS] = (void *)run_thread;
        tops[thread] = top;
    }
    while (running) {
        has_moved = false;
        for (u32 thread = 0; thread < blockDim.x; thread++)
            if (tops[thread]) threadIdx = {thread, 0, 0}, switch_stack(&scheduler, tops[thread]);
        if (!has_moved) fputs("the block's threads wait at different barriers\n", stderr), abort();
    }
}

extern "C" void launch(void (*entry)(void **), void **given, u32 x, u32 y, u32 z, u32 threads, u32 shared_bytes) {
    if (threads > MOST_THREADS || !x || !y || !z || y > 65535) fputs("CUDA would refuse this grid\n", stderr), abort();
    kernel = entry, arguments = given, gridDim = {x, y, z}, blockDim = {threads, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) run_block(shared_bytes);
}
