/* Counters in shared memory that one process advances and others wait for. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <time.h>

#include "kernels.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

/* Waking from sleep costs more than most waits between equal devices last. */
#define YIELD_SECONDS 0.002

typedef struct { _Atomic uint32_t value, sleepers; } counter;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

MB_API void mb_post(counter *c, uint32_t value) {
    atomic_store(&c->value, value);
#ifdef __linux__
    if (atomic_load(&c->sleepers)) syscall(SYS_futex, &c->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
#endif
}

static void sleep_on(counter *c, uint32_t seen) {
    atomic_fetch_add(&c->sleepers, 1);
#ifdef __linux__
    syscall(SYS_futex, &c->value, FUTEX_WAIT, seen, &(struct timespec){.tv_nsec = 100000000}, NULL, 0);
#else
    (void)seen;
    nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
#endif
    atomic_fetch_sub(&c->sleepers, 1);
}

/* Waits until `count` counters, `stride` bytes apart, have all reached `value`, giving the core to
 * whoever else wants it. Returns -1, or after `seconds` the index of one that has not. */
MB_API int64_t mb_wait(char *counters, int64_t count, int64_t stride, uint32_t value, double seconds) {
    const double start = now();
    for (int64_t i = 0; i < count; i++) {
        counter *c = (counter *)(counters + i * stride);
        for (uint32_t seen; (int32_t)((seen = atomic_load(&c->value)) - value) < 0;) {
            const double waited = now() - start;
            if (waited > seconds) return i;
            if (waited < YIELD_SECONDS) sched_yield();
            else sleep_on(c, seen);
        }
    }
    return -1;
}
