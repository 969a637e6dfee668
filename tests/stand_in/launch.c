// Runs a launch: block by block, and within a block each thread as far as its next barrier.
//
// Every word remembers its latest read and write. That finds a race in whichever order the warps
// run, and also where this order happens to give the right result.
#define _GNU_SOURCE
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include "launch.h"

enum { WARP = 32 };

typedef struct Block {
    Launch *launch;
    Region shared, tables;
    u32 number, warp;
    u32 interval, block_began, launch_began;
    jmp_buf escape;
} Block;

static u32 intervals;

static u32 next_interval(void) { return __atomic_add_fetch(&intervals, 1, __ATOMIC_SEQ_CST); }

static void quote(Block *b, int line) {
    const char *text = b->launch->ptx;
    for (int n = 1; n < line; n++) text = strchr(text, '\n') + 1;
    text += strspn(text, " \t");
    fprintf(stderr, "  line %d: %.*s\n", line, (int)(strchrnul(text, '\n') - text), text);
}

// Says what is wrong, quotes one or two lines of the PTX, and ends the launch.
static _Noreturn void fail(Block *b, int code, int line, int other, const char *format, ...) {
    va_list values;
    va_start(values, format);
    fprintf(stderr, "stand-in GPU: in block %u of %s, ", b->number, b->launch->kernel->name);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    va_end(values);
    if (line > 0) quote(b, line);
    if (other > 0) quote(b, other);
    longjmp(b->escape, code);
}

static _Noreturn void race(Block *b, Region *r, u64 word, Touch now, int writes, Touch before,
                           int wrote) {
    char place[32] = "shared memory", other[48] = "another block";
    if (r != &b->shared) strcpy(place, "an allocation");
    for (int i = 0; i < b->launch->kernel->params; i++)
        if (inside(r, b->launch->params[i], 1)) sprintf(place, "parameter %d", i);
    if (before.interval == b->interval && before.warp != now.warp)
        sprintf(other, "warp %u", before.warp);
    else if (before.interval >= b->block_began)
        strcpy(other, before.fixed || now.fixed ? "another block or a .nc load" : "another warp");
    if (now.fixed && wrote) strcpy(other, "this launch");
    fail(b, LAUNCH_FAILED, now.line, before.line, "a race: warp %u %s word %lu of %s, which %s %s",
         now.warp, writes ? "writes" : "reads", word, place, other, wrote ? "wrote" : "read");
}

static int by_another_block(Block *b, Touch x) {
    return x.interval >= b->launch_began && x.interval < b->block_began;
}

static int by_another_warp(Block *b, Touch x) {
    return x.interval == b->interval && (x.several || x.warp != b->warp);
}

// A load with .nc may come from a stale cache, so its word must not change during the launch.
static void touch(Block *b, Region *r, u64 word, int kind, int line) {
    History *h = r->words + word;
    Touch now = {b->interval, line, b->warp, 0, kind == LOAD_NC};
    if (by_another_block(b, h->write) || by_another_warp(b, h->write) ||
        (now.fixed && h->write.interval >= b->launch_began))
        race(b, r, word, now, kind == STORE, h->write, 1);
    int fixed = by_another_block(b, h->read);
    fixed |= h->read.fixed && h->read.interval >= b->launch_began;
    if (kind == STORE) {
        if (fixed || by_another_warp(b, h->read)) race(b, r, word, now, 1, h->read, 0);
        h->write = now;
    } else {
        now.fixed |= fixed, now.several = by_another_warp(b, h->read);
        h->read = now;
    }
}

static char *access_memory(Thread *t, int space, int kind, u64 address, u64 size, int line) {
    Block *b = t->block;
    Region local = {LOCAL, b->launch->kernel->local, t->local}, *r;
    int found = address >> 32 || address >= TABLES ? 'g' : address >= SHARED ? 's' : 'l';
    if (found == 'l') r = &local;
    else if (found == 's') r = &b->shared;
    else if (address >> 32) r = b->launch->find(b->launch, address);
    else r = kind == STORE ? 0 : &b->tables;
    if ((space != 'a' && space != found) || !inside(r, address, size))
        fail(b, ILLEGAL_ADDRESS, line, 0, "the address %#lx is illegal", address);
    if (address & (size - 1))
        fail(b, MISALIGNED_ADDRESS, line, 0, "the address %#lx is misaligned", address);
    u64 offset = address - r->base;
    if (r->words)
        for (u64 word = offset / 4; 4 * word < offset + size; word++) touch(b, r, word, kind, line);
    return r->host + offset;
}

// Forwards, backwards or shuffled, in turn.
static void arrange(u32 *order, u32 count, u32 turn) {
    for (u32 i = 0; i < count; i++) order[i] = turn % 3 == 1 ? count - 1 - i : i;
    for (u32 i = count, seed = turn; turn % 3 == 2 && i > 1; i--) {
        u32 j = rand_r(&seed) % i, moved = order[j];
        order[j] = order[i - 1], order[i - 1] = moved;
    }
}

// Runs the threads to their next barrier. Returns the instructions of the slowest one.
static u64 run_interval(Block *b, Thread *threads, u32 count, u32 turn) {
    u32 order[32], warps = (count + WARP - 1) / WARP;
    u64 slowest = 0;
    arrange(order, warps, turn);
    for (u32 i = 0; i < warps; i++)
        for (u32 lane = WARP; lane--;) { // backwards: no order is promised
            b->warp = order[i];
            if (b->warp * WARP + lane >= count) continue;
            Thread *t = threads + b->warp * WARP + lane;
            u64 instructions = b->launch->kernel->run(t);
            if (t->line == TRAPPED) fail(b, LAUNCH_FAILED, 0, 0, "warp %u traps", b->warp);
            b->launch->instructions += instructions;
            if (instructions > slowest) slowest = instructions;
        }
    return slowest;
}

// All threads must wait at one barrier, or all have left. Each one learns how many voted.
static void meet(Block *b, Thread *threads, u32 count) {
    u32 votes = 0;
    for (u32 i = 0; i < count; i++) {
        int first = threads[0].line, line = threads[i].line;
        if (line != first)
            fail(b, LAUNCH_FAILED, first, line, "threads 0 and %u %s", i,
                 first == EXITED || line == EXITED ? "diverge: one exits while the other waits"
                                                   : "diverge: they wait at different barriers");
        votes += threads[i].votes;
    }
    for (u32 i = 0; i < count; i++) threads[i].votes = votes;
}

static void place(u32 *position, u64 number, const u32 *shape) {
    for (int axis = 0; axis < 3; number /= shape[axis++]) position[axis] = number % shape[axis];
}

static void run_block(Block *b, Thread *threads, u32 count, char *own, u64 each) {
    Launch *l = b->launch;
    memset(own, JUNK, count * each);
    memset(b->shared.host, JUNK, b->shared.size);
    memset(b->shared.words, 0, (b->shared.size / 4 + 1) * sizeof(History));
    for (u32 i = 0; i < count; i++) {
        Register *registers = (Register *)(own + i * each);
        threads[i] = (Thread){.ntid = l->block, .nctaid = l->grid, .params = l->params,
                              .registers = registers, .block = b, .access = access_memory,
                              .local = (char *)(registers + l->kernel->variables)};
        place(threads[i].tid, i, l->block);
        place(threads[i].ctaid, b->number, l->grid);
    }
    u64 path = 0, barriers = 0;
    b->block_began = next_interval();
    for (;; barriers++) {
        b->interval = next_interval();
        path += run_interval(b, threads, count, l->order + b->number + barriers);
        meet(b, threads, count);
        if (threads[0].line == EXITED) break;
    }
    if (path > l->longest_path) l->longest_path = path, l->barriers = barriers;
}

int run_launch(Launch *l) {
    Kernel *k = l->kernel;
    u32 count = l->block[0] * l->block[1] * l->block[2];
    u32 blocks = l->grid[0] * l->grid[1] * l->grid[2], *order = malloc(4 * blocks);
    u64 each = (k->variables * sizeof(Register) + k->local + 15) / 16 * 16;
    u64 shared = k->shared + l->dynamic_shared;
    Block b = {l,
               {SHARED, shared, malloc(shared + 1), malloc((shared / 4 + 1) * sizeof(History))},
               {TABLES, k->table_bytes, k->tables},
               .launch_began = next_interval()};
    Thread *threads = malloc(count * sizeof(Thread));
    char *own = malloc(count * each + 1); // each thread's registers and local memory
    arrange(order, blocks, l->order);
    int error = setjmp(b.escape);
    for (u32 i = 0; !error && i < blocks; i++)
        b.number = order[i], run_block(&b, threads, count, own, each);
    free(order), free(b.shared.host), free(b.shared.words), free(threads), free(own);
    return error;
}
