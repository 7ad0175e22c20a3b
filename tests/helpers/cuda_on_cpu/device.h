// What CUDA gives a kernel, and what cusrc/ptx.cu does, in plain C++. threads.cpp runs a block's threads.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <type_traits>
#include <utility>

typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

#define KERNEL extern "C" void
#define INLINE static inline
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __expf expf

struct dim3 { u32 x, y, z; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern u16 dynamic_shared_memory[];
// Each thread posts here what the others of its warp are to read.
extern u32 posted_words[1024][6];
extern const u16 *posted_rows[1024];
void __syncthreads();
int __syncthreads_or(int flag);
void __syncwarp(u32 mask = ~0u);

template <class To, class From> INLINE To with_bits_of(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

INLINE uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
INLINE uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
INLINE float __int_as_float(int x) { return with_bits_of<float>(x); }
INLINE float __uint_as_float(u32 x) { return with_bits_of<float>(x); }
INLINE int __float_as_int(float x) { return with_bits_of<int>(x); }
INLINE u32 __float_as_uint(float x) { return with_bits_of<u32>(x); }
INLINE float __int2float_rn(int x) { return x; }
INLINE int __float2int_rz(float x) { return x != x ? 0 : fmax(fmin(x, 2147483647.0), -2147483648.0); }
INLINE int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
INLINE u32 __umulhi(u32 a, u32 b) { return (unsigned long long)a * b >> 32; }
INLINE int __popc(u32 x) { return __builtin_popcount(x); }
INLINE float __fdividef(float a, float b) { return a / b; }
INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
INLINE float exp2_fast(float x) { return exp2f(x); }
template <class A, class B> INLINE std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B> INLINE std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }

INLINE u32 __byte_perm(u32 low, u32 high, u32 selectors) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

INLINE float __shfl_xor_sync(u32 mask, float x, int lanes) {
    const u32 self = threadIdx.x, other = self ^ lanes;
    if (!(mask >> self % 32 & mask >> other % 32 & 1)) abort();
    posted_words[self][0] = __float_as_uint(x);
    __syncwarp(mask);
    x = __uint_as_float(posted_words[other][0]);
    __syncwarp(mask);
    return x;
}

INLINE float from_f16(u16 bits) { return with_bits_of<_Float16>(bits); }
INLINE u32 to_f16(float x) { return with_bits_of<u16>((_Float16)x); }

INLINE u32 to_bf16(float x) {
    const u32 bits = x != x ? 0x7fc00000 : __float_as_uint(x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE u32 to_f8(float x) {
    if (x != x) return 127;
    const float size = fminf(fabsf(x), 448);
    const int exponent = max(ilogbf(size), -6);
    return (x < 0) << 7 | (exponent + 6) * 8 + (int)rintf(ldexpf(size, 3 - exponent));
}

INLINE u32 f16_pair(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
INLINE u32 bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
INLINE u32 f8_pair(float low, float high) { return to_f8(low) | to_f8(high) << 8; }

template <bool transposed> INLINE void load_matrices(u32 r[4], const u16 *row) {
    const u32 warp = threadIdx.x & ~31, down = threadIdx.x % 32 / 4, across = threadIdx.x % 4 * 2;
    if ((size_t)row % 16) abort();
    posted_rows[threadIdx.x] = row;
    __syncwarp();
    for (int matrix = 0; matrix < 4; matrix++) {
        const u16 **rows = posted_rows + warp + 8 * matrix;
        r[matrix] = transposed ? rows[across][down] | rows[across + 1][down] << 16 : rows[down][across] | rows[down][across + 1] << 16;
    }
    __syncwarp();
}

INLINE void multiply_add(float c[4], const u32 a[4], const u32 b[2]) {
    const u32 warp = threadIdx.x & ~31, down = threadIdx.x % 32 / 4, across = threadIdx.x % 4 * 2;
    memcpy(posted_words[threadIdx.x], a, 16);
    memcpy(posted_words[threadIdx.x] + 4, b, 8);
    __syncwarp();
    // Step k of the row or column that the four threads of `group` hold in that word.
    auto factor = [&](u32 group, int word, int k) {
        const u16 bits = posted_words[warp + 4 * group + k % 8 / 2][word] >> k % 2 * 16;
        return __CUDA_ARCH__ >= 800 ? __uint_as_float((u32)bits << 16) : from_f16(bits);
    };
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++) c[i] += factor(down, i / 2 + k / 8 * 2, k) * factor(across + i % 2, 4 + k / 8, k);
    __syncwarp();
}

#if __CUDA_ARCH__ >= 800
template <int bytes> INLINE void copy_async(void *shared, const void *global) {
    if ((size_t)shared % bytes || (size_t)global % bytes) abort();
    memcpy(shared, global, bytes);
}

INLINE void wait_for_copies() {}
#endif

// Calls a kernel with arguments as cuLaunchKernel takes them.
template <class... Types, size_t... at> void call_with(void (*kernel)(Types...), void **arguments, std::index_sequence<at...>) {
    kernel(*(Types *)arguments[at]...);
}

template <class... Types> void call_with(void (*kernel)(Types...), void **arguments) {
    call_with(kernel, arguments, std::index_sequence_for<Types...>{});
}
