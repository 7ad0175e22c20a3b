// The general ops, a thread for each result. The kinds mirror ../lower_cuda_tensors.py.

enum { MAP_ADD, MAP_SUBTRACT, MAP_MULTIPLY, MAP_DIVIDE, MAP_POWER, MAP_MAXIMUM, MAP_MINIMUM, MAP_GREATER, MAP_GREATER_EQUAL,
       MAP_ERF, MAP_WHERE, MAP_EXP, MAP_LOG, MAP_SIN, MAP_COS, MAP_SQRT, MAP_COPY };

INLINE i64 own_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE float largest_of(float a, float b) { return a > b || a != a ? a : b; }

KERNEL map(const float *first, const float *second, const float *third, float *out, i64 kind, i64 n0, i64 n1, i64 n2, i64 n3,
           i64 a0, i64 a1, i64 a2, i64 a3, i64 b0, i64 b1, i64 b2, i64 b3, i64 c0, i64 c1, i64 c2, i64 c3) {
    const i64 at = own_index(), l = at % n3, k = at / n3 % n2, j = at / n3 / n2 % n1, i = at / n3 / n2 / n1;
    if (i >= n0) return;
    const float a = first[i * a0 + j * a1 + k * a2 + l * a3], b = second[i * b0 + j * b1 + k * b2 + l * b3];
    float y = a;
    switch (kind) {
    case MAP_ADD: y = a + b; break;
    case MAP_SUBTRACT: y = a - b; break;
    case MAP_MULTIPLY: y = a * b; break;
    case MAP_DIVIDE: y = a / b; break;
    case MAP_POWER: y = powf(a, b); break;
    case MAP_MAXIMUM: y = largest_of(a, b); break;
    case MAP_MINIMUM: y = -largest_of(-a, -b); break;
    case MAP_GREATER: y = a > b; break;
    case MAP_GREATER_EQUAL: y = a >= b; break;
    case MAP_ERF: y = erff(a); break;
    case MAP_WHERE: y = a != 0 ? b : third[i * c0 + j * c1 + k * c2 + l * c3]; break;
    case MAP_EXP: y = expf(a); break;
    case MAP_LOG: y = logf(a); break;
    case MAP_SIN: y = sinf(a); break;
    case MAP_COS: y = cosf(a); break;
    case MAP_SQRT: y = sqrtf(a); break;
    }
    out[at] = y;
}

KERNEL take(const float *first, const float *second, const int *indices, float *out, i64 outer, i64 count, i64 inner,
            i64 first_size, i64 second_size, float fill) {
    const i64 at = own_index(), k = at % inner, i = at / inner / count;
    if (i >= outer) return;
    const i64 index = indices[at / inner % count], beyond = index - first_size;
    out[at] = index < 0 ? fill : beyond < 0 ? first[(i * first_size + index) * inner + k] : second[(i * second_size + beyond) * inner + k];
}

KERNEL pool(const float *x, float *out, i64 outer, i64 length, i64 inner, i64 count, i64 size, i64 stride, i64 before, i64 largest) {
    const i64 at = own_index(), i = at / inner / count, start = at / inner % count * stride - before;
    if (i >= outer) return;
    x += i * length * inner + at % inner;
    float y = largest ? NEGATIVE_INFINITY : 0;
    for (i64 tap = max(start, 0ll); tap < min(start + size, length); tap++) y = largest ? largest_of(y, x[tap * inner]) : y + x[tap * inner];
    out[at] = y;
}
