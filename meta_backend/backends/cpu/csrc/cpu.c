/* What this CPU can run. */
#define _GNU_SOURCE
#include <string.h>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef MB_BF16
#include <sys/syscall.h>
#include <unistd.h>

/* Linux hands out the tile registers only to processes that ask. */
static bool has_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & AMX_BF16 && d & AMX_TILE &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

MB_API int64_t mb_runs_build(const char *name) {
#ifdef __x86_64__
    if (!strcmp(name, "avx2")) return has_avx2();
    if (!strcmp(name, "avx512")) return has_avx2() && has_avx512();
#endif
    return !strcmp(name, "generic");
}

/* ggml asks this between ops, to learn whether another thread has cancelled the graph. */
MB_API bool mb_is_set(const volatile int32_t *flag) { return *flag != 0; }

/* NULL if this build or this CPU lacks it. */
MB_API const engine *mb_engine(const char *name) {
#ifdef __AVX2__
    if (!strcmp(name, "int8")) return &engine_int8;
    if (!strcmp(name, "int8-halves")) return &engine_int8_halves;
#ifndef __AVX512F__
    if (!strcmp(name, "int16")) return &engine_int16;
#endif
#endif
#ifdef MB_BF16
    if (__builtin_cpu_supports("avx512bf16")) {
        if (!strcmp(name, "bf16")) return &engine_bf16;
        if (!strcmp(name, "amx") && has_amx()) return &engine_amx;
        if (!strcmp(name, "amx-split") && has_amx()) return &engine_amx_split;
    }
#endif
    return !strcmp(name, "f32") ? &engine_f32 : NULL;
}
