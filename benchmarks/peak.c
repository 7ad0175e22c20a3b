/* Prints the GFLOPS of one core on data in registers, for F32 and for each narrower kind that it has:
 * the best, and the mean. */
#include <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define STEPS 200000
#define SUMS 12

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

#define BEST(name, flops_per_step, step)                                              \
    do {                                                                              \
        double best = 1e9, began = now(), work = 1e-9 * STEPS * (flops_per_step);     \
        int rounds = 0;                                                               \
        for (double start; (start = now()) < began + 1.5; rounds++) {                 \
            for (int s = 0; s < STEPS; s++) { step; }                                 \
            double took = now() - start;                                              \
            best = took < best ? took : best;                                         \
        }                                                                             \
        printf("%s %f %f\n", name, work / best, work * rounds / (now() - began));     \
    } while (0)

#define EACH_SUM(sums, instruction) \
    _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) __asm__ volatile(instruction : "+v"(sums[i]), "=&v"(spare) : "v"(x))

int main(void) {
    typedef float vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
    vector sums[SUMS] = {0}, x = sums[0] + 1.1f, spare;
    BEST("f32", SUMS * sizeof x / 2, EACH_SUM(sums, "vfmadd231ps %2, %2, %0"));
#ifdef __AVX512VNNI__
    BEST("int8", SUMS * sizeof x * 2, EACH_SUM(sums, "vpdpbusd %2, %2, %0"));
#else
    BEST("int8", SUMS * sizeof x * 2, EACH_SUM(sums, "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"));
#endif
#ifdef __AMX_BF16__
    static const uint8_t config[64] = {1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, [48] = 16, 16, 16, 16, 16, 16};
    if (syscall(SYS_arch_prctl, 0x1023, 18) == 0) {
        _tile_loadconfig(config);
        BEST("bf16", 4 * 2 * 16 * 16 * 32,
             _tile_dpbf16ps(0, 4, 5); _tile_dpbf16ps(1, 4, 5); _tile_dpbf16ps(2, 4, 5); _tile_dpbf16ps(3, 4, 5));
    }
#endif
}
