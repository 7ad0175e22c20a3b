// Shared by all our CUDA kernels. NVRTC compiles them at run time, joined in order, so none includes a header.
// A `narrow` flag says that a tensor is BF16.

typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

#define KERNEL extern "C" __global__ void
#define INLINE static __device__ __forceinline__
#define NEGATIVE_INFINITY __int_as_float(0xff800000)
#define LEAST_FLOAT __int_as_float(0xff7fffff)

enum { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
       Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30 };

INLINE float half_at(const void *at) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(*(const u16 *)at));
    return x;
}

INLINE u32 bf16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    // Rounding up would carry the GPU's NaN, whose payload is all ones, over to zero.
    const u32 a = low != low ? 0x7fc00000 : __float_as_uint(low), b = high != high ? 0x7fc00000 : __float_as_uint(high);
    return (a + 0x7fff + (a >> 16 & 1)) >> 16 | (b + 0x7fff + (b >> 16 & 1)) & 0xffff0000;
#endif
}

INLINE float load1(const void *from, i64 type, i64 i) {
    if (type == F32) return ((const float *)from)[i];
    return type == F16 ? half_at((const u16 *)from + i) : __uint_as_float((u32)((const u16 *)from)[i] << 16);
}

// Up to 8 elements from i on, in one access where there are 8 and they are aligned.
INLINE void load8(const void *from, i64 type, i64 i, i64 count, float x[8]) {
    if (count < 8 || i % 8) {
#pragma unroll
        for (int j = 0; j < 8; j++) x[j] = j < count ? load1(from, type, i + j) : 0;
    } else if (type == F32) {
        const float4 a = ((const float4 *)from)[i / 4], b = ((const float4 *)from)[i / 4 + 1];
        x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
    } else {
        const uint4 raw = ((const uint4 *)from)[i / 8];
        const u32 words[4] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
        for (int j = 0; j < 8; j++) {
            const u16 bits = words[j / 2] >> j % 2 * 16;
            x[j] = type == F16 ? half_at(&bits) : __uint_as_float((u32)bits << 16);
        }
    }
}

INLINE void store8(void *to, i64 narrow, i64 i, i64 count, const float x[8]) {
    if (count < 8 || i % 8) {
#pragma unroll
        for (int j = 0; j < 8; j++)
            if (j < count && narrow) ((u16 *)to)[i + j] = bf16_pair(x[j], 0);
            else if (j < count) ((float *)to)[i + j] = x[j];
    } else if (narrow) {
        ((uint4 *)to)[i / 8] = make_uint4(bf16_pair(x[0], x[1]), bf16_pair(x[2], x[3]), bf16_pair(x[4], x[5]), bf16_pair(x[6], x[7]));
    } else {
        ((float4 *)to)[i / 4] = make_float4(x[0], x[1], x[2], x[3]);
        ((float4 *)to)[i / 4 + 1] = make_float4(x[4], x[5], x[6], x[7]);
    }
}

INLINE i64 thread_start() { return 8 * ((i64)blockIdx.x * blockDim.x + threadIdx.x); }

INLINE float warp_sum(float x) {
    for (int lanes = 16; lanes; lanes /= 2) x += __shfl_xor_sync(~0u, x, lanes);
    return x;
}

// NaN wins.
INLINE float largest_of(float a, float b) { return a > b || a != a ? a : b; }

enum { GELU_TANH = 1, GELU, QUICK_GELU, SILU, TANH, SIGMOID, ELU };

INLINE float activate(int kind, float x) {
    if (kind == TANH) return tanhf(x);
    if (kind == SIGMOID) return 1 / (1 + expf(-x));
    if (kind == ELU) return x < 0 ? expm1f(x) : x;
    if (kind == GELU) return 0.5f * x * (1 + erff(x * 0.70710678119f));
    const float slope = kind == GELU_TANH ? x * x * 0.0713548162726f + 1.5957691216057f : kind == SILU ? 1.0f : 1.702f;
    return __fdividef(x, 1 + __expf(fminf(-x * slope, 80)));
}
