/* Chains of element-wise ops. A piece of the tensors goes through all the steps while it is in the first cache. */
#include <math.h>

#include "simd.h"

#define PIECE 512

INLINE uint32_t bits_of(float x) { return (union { float real; uint32_t bits; }){.real = x}.bits; }
INLINE float from_bits(uint32_t x) { return (union { float real; uint32_t bits; }){.bits = x}.real; }

INLINE uint16_t to_bf16(float x) { return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16; }

INLINE uint16_t to_f16(float x) {
    const uint32_t sign = bits_of(x) >> 16 & 0x8000, magnitude = bits_of(x) & 0x7fffffff;
    if (!(fabsf(x) < 65520.0f)) return sign | (x != x ? 0x7e00 : 0x7c00);
    /* Adding a half rounds to multiples of 2^-24, which is the step of the subnormals. */
    if (fabsf(x) < 0x1p-14f) return sign | (bits_of(fabsf(x) + 0.5f) - bits_of(0.5f));
    return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

INLINE float from_f16(uint32_t half) {
    const uint32_t not_finite = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    return from_bits(bits_of(from_bits((half & 0x7fff) << 13) * 0x1p112f) | not_finite | (half & 0x8000) << 16);
}

INLINE int32_t to_integer(float x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : (int32_t)x; }

/* As in Python, the remainder has the sign of the divisor. */
static float float_remainder(float a, float b) {
    const float left = fmodf(a, b);
    return left != 0 && (left < 0) != (b < 0) ? left + b : left;
}

static float float_quotient(float a, float b) {
    const float left = fmodf(a, b);
    return b == 0 ? a / b : nearbyintf((a - left) / b) - (left != 0 && (left < 0) != (b < 0));
}

static int64_t integer_remainder(int64_t a, int64_t b) { return b ? (a % b + b) % b : 0; }
static int64_t integer_quotient(int64_t a, int64_t b) { return b ? (a - integer_remainder(a, b)) / b : 0; }

/* Each step: its name, the C types of its operands and of its result, and the result for the operands a, b and c. */
#define SCALAR_STEPS(X)                                                        \
    X(add, float, float, a + b)                                                \
    X(subtract, float, float, a - b)                                           \
    X(multiply, float, float, a * b)                                           \
    X(divide, float, float, a / b)                                             \
    X(floor_divide, float, float, float_quotient(a, b))                        \
    X(remainder, float, float, float_remainder(a, b))                          \
    X(power, float, float, powf(a, b))                                         \
    X(maximum, float, float, (a > b) | (a != a) ? a : b)                       \
    X(minimum, float, float, (a < b) | (a != a) ? a : b)                       \
    X(greater, float, float, a > b)                                            \
    X(greater_equal, float, float, a >= b)                                     \
    X(equal, float, float, a == b)                                             \
    X(not_equal, float, float, a != b)                                         \
    X(where, uint32_t, uint32_t, a << 1 ? b : c)                               \
    X(abs, float, float, fabsf(a))                                             \
    X(sqrt, float, float, sqrtf(a))                                            \
    X(exp, float, float, expf(a))                                              \
    X(log, float, float, logf(a))                                              \
    X(sin, float, float, sinf(a))                                              \
    X(cos, float, float, cosf(a))                                              \
    X(erf, float, float, erff(a))                                              \
    X(snake, float, float, a + c * sinf(a * b) * sinf(a * b))                  \
    X(integer_add, uint32_t, uint32_t, a + b)                                  \
    X(integer_subtract, uint32_t, uint32_t, a - b)                             \
    X(integer_multiply, uint32_t, uint32_t, a * b)                             \
    X(integer_floor_divide, int32_t, int32_t, integer_quotient(a, b))          \
    X(integer_remainder, int32_t, int32_t, integer_remainder(a, b))            \
    X(integer_maximum, int32_t, int32_t, a > b ? a : b)                        \
    X(integer_minimum, int32_t, int32_t, a < b ? a : b)                        \
    X(integer_greater, int32_t, float, a > b)                                  \
    X(integer_greater_equal, int32_t, float, a >= b)                           \
    X(integer_equal, int32_t, float, a == b)                                   \
    X(integer_not_equal, int32_t, float, a != b)                               \
    X(integer_abs, int32_t, uint32_t, a < 0 ? -(uint32_t)a : (uint32_t)a)      \
    X(integer_to_F32, int32_t, float, a)                                       \
    X(to_F32, float, float, a)                                                 \
    X(to_I32, float, int32_t, to_integer(a))                                   \
    X(to_F16, float, float, from_f16(to_f16(a)))                               \
    X(to_BF16, float, uint32_t, (uint32_t)to_bf16(a) << 16)

/* These are written for vectors of floats. Unlike ggml's ReLUs, they keep NaN. */
#define VECTOR_STEPS(X)                                    \
    X(relu, activate(RELU, a))                             \
    X(leaky_relu, choose(a < 0.0f, a * parameter, a))      \
    X(gelu_tanh, activate(GELU_TANH, a))                   \
    X(gelu, activate(GELU, a))                             \
    X(quick_gelu, activate(QUICK_GELU, a))                 \
    X(silu, activate(SILU, a))                             \
    X(tanh, activate(TANH, a))                             \
    X(sigmoid, activate(SIGMOID, a))                       \
    X(elu, activate(ELU, a))

#define CODE(name, ...) STEP_##name,
#define NAME(name, ...) #name,
enum { SCALAR_STEPS(CODE) VECTOR_STEPS(CODE) STEP_COUNT };

/* -1 if there is no such step. */
MB_API int64_t mb_chain_code(const char *name) {
    static const char *const names[] = {SCALAR_STEPS(NAME) VECTOR_STEPS(NAME)};
    for (int code = 0; code < STEP_COUNT; code++)
        if (!strcmp(name, names[code])) return code;
    return -1;
}

#define SCALAR_CASE(name, operand_type, result_type, expression)                                                    \
    case STEP_##name:                                                                                               \
        for (int64_t i = 0; i < count; i++) {                                                                       \
            __attribute__((unused)) const operand_type a = ((const operand_type *)x)[i], b = ((const operand_type *)y)[i], \
                                                       c = ((const operand_type *)z)[i];                            \
            ((result_type *)out)[i] = (expression);                                                                 \
        }                                                                                                           \
        break;

#define VECTOR_CASE(name, expression)                                  \
    case STEP_##name:                                                  \
        for (int64_t i = 0; i < count; i += LANES) {                   \
            const vf a = load_some((const float *)x + i, count - i);   \
            store_some((float *)out + i, (expression), count - i);     \
        }                                                              \
        break;

static void run_step(const chain_step *step, const void *const *values, void *restrict out, int64_t count) {
    const void *x = values[step->operands[0]], *y = values[step->operands[1]], *z = values[step->operands[2]];
    const float parameter = step->parameter;
    switch (step->code) {
        SCALAR_STEPS(SCALAR_CASE)
        VECTOR_STEPS(VECTOR_CASE)
    }
}

/* A piece of an operand as 32-bit words: where it lies, or else in `room`. */
static const void *load(const void *from, int64_t type, int64_t at, int64_t step, int64_t count, uint32_t *restrict room) {
    const uint16_t *halves = (const uint16_t *)from + at;
    const uint32_t *words = (const uint32_t *)from + at;
    if (type == F16) for (int64_t i = 0; i < count; i++) room[i] = bits_of(from_f16(halves[i * step]));
    else if (type == BF16) for (int64_t i = 0; i < count; i++) room[i] = (uint32_t)halves[i * step] << 16;
    else if (step) return words;
    else for (int64_t i = 0; i < count; i++) room[i] = *words;
    return room;
}

MB_OP(mb_chain, chain_job) {
    const int64_t *size = job->sizes, total = size[0] * size[1] * size[2] * size[3], stop = total * (ith + 1) / nth;
    const bool is_narrow = job->out_type == F16 || job->out_type == BF16;
    _Alignas(64) uint32_t room[CHAIN_OPERANDS + CHAIN_STEPS][PIECE];
    const void *values[CHAIN_OPERANDS + CHAIN_STEPS];
    int64_t at = total * ith / nth, row = at / size[3];
    int64_t place[4] = {row / size[2] / size[1], row / size[2] % size[1], row % size[2], at % size[3]};

    for (int64_t count; at < stop; at += count) {
        count = min64(min64(size[3] - place[3], stop - at), PIECE);
        int64_t n = 0;
        for (; n < job->n_operands; n++) {
            const int64_t *stride = job->strides[n];
            const int64_t offset = place[0] * stride[0] + place[1] * stride[1] + place[2] * stride[2] + place[3] * stride[3];
            values[n] = load(job->operands[n], job->types[n], offset, stride[3], count, room[n]);
        }
        for (int64_t step = 0; step < job->n_steps; step++, n++) {
            void *out = step == job->n_steps - 1 && !is_narrow ? (uint32_t *)job->out + at : room[n];
            run_step(job->steps + step, values, out, count);
            values[n] = out;
        }
        const float *result = values[n - 1];
        if (job->out_type == F16) for (int64_t i = 0; i < count; i++) ((uint16_t *)job->out)[at + i] = to_f16(result[i]);
        if (job->out_type == BF16) for (int64_t i = 0; i < count; i++) ((uint16_t *)job->out)[at + i] = to_bf16(result[i]);

        place[3] += count;
        for (int dim = 3; dim > 0 && place[dim] == size[dim]; dim--) place[dim] = 0, place[dim - 1]++;
    }
}
