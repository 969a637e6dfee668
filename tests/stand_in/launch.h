// What the driver asks of launch.c, which runs a kernel's threads and looks for races.
#include "thread.h"

enum {
    ILLEGAL_ADDRESS = 700,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    JUNK = 0xcd,
};

// The latest read or write of a word.
typedef struct {
    u32 interval; // the stretch between two barriers, numbered across all launches
    u32 line : 24, warp : 6;
    u32 several : 1; // other warps read the word in that interval too
    u32 fixed : 1;   // no thread of this launch may write the word any more
} Touch;

typedef struct {
    Touch read, write;
} History;

typedef struct {
    u64 base, size;
    char *host;
    History *words; // null where no two threads can race
} Region;

typedef struct Launch {
    Kernel *kernel;
    const char *ptx;
    u32 grid[3], block[3], dynamic_shared, order;
    u64 params[32];
    Region *(*find)(struct Launch *, u64 address); // among the device's allocations
    int device;
    u64 instructions, longest_path, barriers; // the results
} Launch;

// Returns 0, or the error of a fault, which it has described on stderr.
int run_launch(Launch *);

static inline int inside(const Region *r, u64 address, u64 size) {
    return r && address >= r->base && size <= r->size && address - r->base <= r->size - size;
}
