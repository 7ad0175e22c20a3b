// Kernels that read a stored weight of the type FROM. They write the type INTO.

// Each thread takes `passes` pieces, a grid apart, and reads them all before it writes, to keep memory busy.
// A row that goes into 8 bits is divided by its scale. Its length is `depth`, which is then a multiple of 8.
KERNEL convert(const u8 *from, void *to, const float *scales, i64 count, u32 depth) {
    const int passes = 4;
    const i64 stride = 8 * (i64)gridDim.x * blockDim.x, first = thread_start();
    float x[passes][8];
    EACH(p, passes) {
        const i64 i = first + p * stride < count ? first + p * stride : 0;
        decode8<FROM>(from, i, count - i, x[p]);
        if (INTO == F8 || INTO == I8) {
            const float inverse = 1 / scales[(u32)(i / 8) / (depth / 8)];
            EACH(j, 8) x[p][j] *= inverse;
        }
    }
    EACH(p, passes) if (first + p * stride < count) store_some<INTO>(to, first + p * stride, count - first - p * stride, x[p]);
}

// A block of 128 threads for each row. See WeightScales.
KERNEL row_scales(const u8 *from, float *scales, i64 depth, float peak, float least) {
    __shared__ float by_warp[32];
    float largest = 0, x[8];
    for (i64 i = 8 * threadIdx.x; i < depth; i += 8 * 128) {
        decode8<FROM>(from, blockIdx.x * depth + i, depth - i, x);
        EACH(j, 8) largest = largest_of(largest, fabsf(x[j]));
    }
    largest = fold_row<MAX, 128>(largest, by_warp);
    if (threadIdx.x == 0) scales[blockIdx.x] = largest_of(largest / peak, least);
}

// A block of 128 threads for each row, whose magnitudes it sums. See product_scale.
KERNEL row_sums(const u8 *from, float *sums, i64 depth) {
    __shared__ float by_warp[32];
    float total = 0, x[8];
    for (i64 i = 8 * threadIdx.x; i < depth; i += 8 * 128) {
        decode8<FROM>(from, blockIdx.x * depth + i, depth - i, x);
        EACH(j, 8) total += fabsf(x[j]);
    }
    total = fold_row<SUM, 128>(total, by_warp);
    if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

// A block for each id. Ids from `start` to `stop` are in the table from row `held` on; others give zeros if `fill`.
KERNEL lookup(const int *ids, const u8 *table, void *out, i64 width, i64 start, i64 stop, i64 held, i64 fill) {
    const i64 id = ids[blockIdx.x];
    const bool mine = start <= id && id < stop;
    for (i64 i = 8 * threadIdx.x; i < width && (mine || fill); i += 8 * blockDim.x) {
        float x[8] = {};
        if (mine) decode8<FROM>(table, (id - start + held) * width + i, width - i, x);
        store_some<INTO>(out, blockIdx.x * width + i, width - i, x);
    }
}
