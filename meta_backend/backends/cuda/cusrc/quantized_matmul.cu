// Hopper only: x @ weight.T for weights of the block format TYPE, which are decoded on the way to the tensor cores.
//
// A block takes 128 weight rows by 128 tokens at a time. Two threads keep the copy engine filling rings of
// shared memory: one with BF16 activations, one with weights as ggml stores them. Eight warps decode 16 rows
// each into registers, which are wgmma's left operand, while the last 64 columns are being multiplied.

const int MAX_PARTS = 4, TOKENS = 128, X_STAGES = 7, X_BYTES = TOKENS * 128, W_STAGES = 3;
// Copies start at multiples of 16 bytes, so a row of some formats needs room to lie askew.
const int BYTES = bytes_of(TYPE), PITCH = BYTES % 16 ? (BYTES + 29) / 16 * 16 | 16 : BYTES, W_BYTES = 128 * PITCH;

struct alignas(64) tensor_map { u8 opaque[128]; };

// If `gate` names an activation, there are two parts, and the first one's `out` gets gate(first) * second.
struct matmul_job {
    tensor_map x, weights[MAX_PARTS];
    void *out[MAX_PARTS];
    int rows[MAX_PARTS], narrow[MAX_PARTS], gate, tokens, depth, tiles;
};

INLINE u32 shared_address(const void *at) { return __cvta_generic_to_shared(at); }

INLINE void wait_for(u32 barrier, u32 parity) {
    for (u32 done = 0; !done;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
}

// Each stage has two barriers: that it is full, and 8 bytes on, that it is free again.
template <int stages> struct ring {
    u32 barriers;
    int stage = 0, lap = 0;
    __device__ u32 full() const { return barriers + 16 * stage; }
    __device__ void advance() { if (++stage == stages) stage = 0, lap ^= 1; }
    __device__ void wait_until_full() const { wait_for(full(), lap); }
    __device__ void expect(u32 bytes) const {
        wait_for(full() + 8, lap ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(full()), "r"(bytes) : "memory");
    }
};

INLINE void release(u32 full) {
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(full + 8) : "memory");
}

INLINE void copy_box(const void *to, const tensor_map *map, int column, int row, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 : : "r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)

// d += a (64 rows by 16) times 128 tokens by 16, which lie at `x` in swizzled rows of 128 bytes.
INLINE void multiply_async(float (&d)[64], const u32 (&a)[4], u32 x) {
    const i64 descriptor = (x & 0x3ffff) >> 4 | 1 << 16 | 64ll << 32 | 1ll << 62;
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
        "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
        : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor));
}

// A byte placed under the exponent of 2^15 is a float. The offset that this adds costs 1/512 of a step.
INLINE u32 to_bf16(const codes &c, int pair) {
    const float min = c.min - 32768 * c.scale;
    return bf16_pair(__uint_as_float(__byte_perm(c.q, 0x47000000, 0x7404 + 32 * pair)) * c.scale + min,
                     __uint_as_float(__byte_perm(c.q, 0x47000000, 0x7414 + 32 * pair)) * c.scale + min);
}

// The two halves of a tile's rows are 64 apart in one weight, or the same 64 of the gate's two.
struct place { int part, row, token; };

INLINE place place_of(const matmul_job &job, int tile) {
    const int token_tiles = (job.tokens + TOKENS - 1) / TOKENS;
    place p = {0, tile / token_tiles * (job.gate ? 64 : 128), tile % token_tiles * TOKENS};
    while (p.row >= job.rows[p.part]) p.row -= (job.rows[p.part++] + 127) / 128 * 128;
    return p;
}

INLINE void write_tile(const matmul_job &job, place p, const float (&d)[64]) {
    const int rows = job.rows[p.part], row = p.row + threadIdx.x / 4, token = p.token + threadIdx.x % 4 * 2, gate = job.gate;
    const bool narrow = job.narrow[p.part];
    u8 *out = (u8 *)job.out[p.part] + ((i64)token * rows + row) * (narrow ? 2 : 4);
    auto write = [&](int i, float x) {
        const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 64;
        if (token + down >= job.tokens || row + across >= rows) return;
        if (narrow) ((u16 *)out)[down * rows + across] = bf16_pair(x, 0);
        else ((float *)out)[down * rows + across] = x;
    };
#pragma unroll
    for (int i = 0; i < 64; i++)
        if (!gate) write(i, d[i]);
        else if (i % 4 < 2) write(i, activate(gate == SILU ? SILU : GELU_TANH, d[i]) * d[i + 2]);
}

extern "C" __global__ void __launch_bounds__(320, 1) quantized_matmul(const __grid_constant__ matmul_job job) {
    extern __shared__ __align__(16) u8 memory[];
    __shared__ i64 barriers[X_STAGES + W_STAGES][2];
    const u8 *xs = memory + (-shared_address(memory) & 1023), *ws = xs + X_STAGES * X_BYTES;
    ring<X_STAGES> x = {shared_address(barriers)};
    ring<W_STAGES> w = {shared_address(barriers[X_STAGES])};
    if (threadIdx.x < 2 * (X_STAGES + W_STAGES))
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(x.barriers + 8 * threadIdx.x), "r"(threadIdx.x % 2 ? 8 : 1));
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
    __syncthreads();

    const int blocks = job.depth / 256, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
#define EACH_TILE for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x)
    if (warp >= 8) {
        if (threadIdx.x % 32) return;
        EACH_TILE {
            const place p = place_of(job, tile);
            for (int k = 0; warp == 8 && k < job.depth; k += 64, x.advance()) {
                x.expect(X_BYTES);
                copy_box(xs + x.stage * X_BYTES, &job.x, k, p.token, x.full());
            }
            for (int block = 0; warp == 9 && block < blocks; block++, w.advance()) {
                w.expect(W_BYTES);
                for (int half = 0; half < 2; half++)
                    copy_box(ws + w.stage * W_BYTES + half * 64 * PITCH, &job.weights[job.gate ? half : p.part],
                             block * BYTES / 16 * 4, p.row + (job.gate ? 0 : 64 * half), w.full());
            }
        }
        return;
    }

    EACH_TILE {
        float d[64] = {};
        u32 in_use = 0;
        // Codes are read a step ahead: shared memory answers slowly while the tensor cores are reading it.
        codes ahead[8];
        auto read = [&](int block, int quarter) {
            const u8 *row = ws + w.stage * W_BYTES + threadIdx.x / 4 * PITCH + block * BYTES % 16;
#pragma unroll
            for (int i = 0; i < 8; i++) ahead[i] = decode4<8>(row + i % 2 * 64 * PITCH, TYPE, 4 * quarter + i / 2, threadIdx.x % 4 * 2);
        };
        w.wait_until_full();
        read(0, 0);
        for (int block = 0; block < blocks; block++) {
            const u32 weights_in_use = w.full();
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++, x.advance()) {
                codes now[8];
#pragma unroll
                for (int i = 0; i < 8; i++) now[i] = ahead[i];
                if (quarter == 3 && block + 1 < blocks) w.advance(), w.wait_until_full();
                x.wait_until_full();
                read(block + (quarter == 3), (quarter + 1) % 4);  // the last is in vain
                u32 a[4][4];
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    u32 &low = a[i / 2][i % 2] = to_bf16(now[i], 0), &high = a[i / 2][2 + i % 2] = to_bf16(now[i], 1);
                    asm volatile("" : "+r"(low), "+r"(high));  // or decoding would sink between the products
                }
                asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
#pragma unroll
                for (int step = 0; step < 4; step++) multiply_async(d, a[step], shared_address(xs) + x.stage * X_BYTES + 32 * step);
                asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" : : : "memory");
                if (quarter || block) release(in_use);
                in_use = x.full();
            }
            release(weights_in_use);
        }
        w.advance();
        asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS : : "memory");
        release(in_use);
        write_tile(job, place_of(job, tile), d);
    }
}
