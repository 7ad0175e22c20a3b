// Shared by all our CUDA kernels: tensors' types, and activations.

#define NEGATIVE_INFINITY __int_as_float(0xff800000)
#define LEAST_FLOAT __int_as_float(0xff7fffff)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// The numbers are ggml's, which has no F8.
enum { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
       Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, I8 = 24, BF16 = 30, F8 = 100 };

INLINE float half_at(const void *at) { return from_f16(*(const u16 *)at); }

// One access of up to 16 bytes, or two of 16.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) vector { T at[N]; };

// The N elements from i on, which is a multiple of N.
template <int N, int type> INLINE void load(const void *from, i64 i, float *x) {
    if constexpr (type == F32) {
        const auto raw = *(const vector<float, N> *)((const float *)from + i);
        EACH(j, N) x[j] = raw.at[j];
    } else if constexpr (N == 1) {
        const u16 bits = ((const u16 *)from)[i];
        x[0] = type == F16 ? from_f16(bits) : __uint_as_float((u32)bits << 16);
    } else {
        const auto raw = *(const vector<u32, N / 2> *)((const u16 *)from + i);
        EACH(j, N) {
            const u32 pair = raw.at[j / 2];
            x[j] = type == F16 ? from_f16(pair >> j % 2 * 16) : __uint_as_float(j % 2 ? pair & 0xffff0000 : pair << 16);
        }
    }
}

template <int type> INLINE u32 pair_as(float low, float high) {
    if constexpr (type == F16) return f16_pair(low, high);
    else if constexpr (type == BF16) return bf16_pair(low, high);
    else if constexpr (type == F8) return f8_pair(low, high);
    else return (__float2int_rn(low) & 255) | (__float2int_rn(high) & 255) << 8;
}

// N is 1 or 8.
template <int N, int type> INLINE void store(void *to, i64 i, const float *x) {
    if constexpr (type == F32) {
        vector<float, N> raw;
        EACH(j, N) raw.at[j] = x[j];
        *(vector<float, N> *)((float *)to + i) = raw;
    } else if constexpr (N == 1) {
        if (type == F8 || type == I8) ((u8 *)to)[i] = pair_as<type>(x[0], 0);
        else ((u16 *)to)[i] = pair_as<type>(x[0], 0);
    } else {
        u32 pairs[4];
        EACH(j, 4) pairs[j] = pair_as<type>(x[2 * j], x[2 * j + 1]);
        if (type == F8 || type == I8) *(uint2 *)((u8 *)to + i) = make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
        else *(uint4 *)((u16 *)to + i) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}

// As those, for up to 8 elements that may start anywhere.
template <int type> INLINE void load_some(const void *from, i64 i, i64 count, float x[8]) {
    if (count >= 8 && i % 8 == 0) return load<8, type>(from, i, x);
    EACH(j, 8) {
        x[j] = 0;
        if (j < count) load<1, type>(from, i + j, x + j);
    }
}

template <int type> INLINE void store_some(void *to, i64 i, i64 count, const float x[8]) {
    if (count >= 8 && i % 8 == 0) return store<8, type>(to, i, x);
    EACH(j, 8) if (j < count) store<1, type>(to, i + j, x + j);
}

INLINE i64 thread_start() { return 8 * ((i64)blockIdx.x * blockDim.x + threadIdx.x); }

// NaN wins.
INLINE float largest_of(float a, float b) { return a > b || a != a ? a : b; }

enum { SUM, MAX };

template <int function> INLINE float fold(float a, float b) { return function == SUM ? a + b : largest_of(a, b); }

// Over the threads of a row: a power of two within a warp, or else the whole block. A MAX must not be negative.
template <int function, int threads> INLINE float fold_row(float x, float by_warp[32]) {
    const int lanes = threads < 32 ? threads : 32;
    const u32 mask = ~0u >> (32 - lanes) << (threadIdx.x % 32 / lanes * lanes);
    EACH(step, 5) if (lanes >> (step + 1)) x = fold<function>(x, __shfl_xor_sync(mask, x, lanes >> (step + 1)));
    if constexpr (threads > 32) {
        if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = x;
        __syncthreads();
        return fold_row<function, 32>(threadIdx.x % 32 < threads / 32 ? by_warp[threadIdx.x % 32] : 0, nullptr);
    }
    return x;
}

enum { GELU_TANH = 1, GELU, QUICK_GELU, SILU, TANH, SIGMOID, ELU };

INLINE float activate(int kind, float x) {
    if (kind == TANH) return tanhf(x);
    if (kind == SIGMOID) return 1 / (1 + expf(-x));
    if (kind == ELU) return x < 0 ? expm1f(x) : x;
    if (kind == GELU) return 0.5f * x * (1 + erff(x * 0.70710678119f));
    const float slope = kind == GELU_TANH ? x * x * 0.0713548162726f + 1.5957691216057f : kind == SILU ? 1.0f : 1.702f;
    return __fdividef(x, 1 + __expf(fminf(-x * slope, 80)));
}
