// F32 convolution along time, of signals that are [time][channels].
//
// A block takes a tile of rows by filters. DEPTH channels at a time, its rows and their halo are staged in shared
// memory, activated and padded. Every tap then reads that same copy, further on, so no im2col buffer exists.
// Tensor cores would need three TF32 products for this accuracy, which only the largest cards gain from.
// Filters lie as [channel / DEPTH][tap][DEPTH][filter], padded with zeros to DEPTH and to FILTER_STEP.

const int DEPTH = 16, FILTER_STEP = 32, THREADS = 128, MOST_HALO = 64;
const int PITCH = DEPTH + 4;  // so that neighbouring rows lie in different banks
enum { LEAKY_RELU = ELU + 1, SNAKE };

#define UNROLL _Pragma("unroll")

struct alignas(16) quad { float at[4]; };

// The `count` floats that exist, and zeros. `aligned` promises all four or none.
INLINE quad load_quad(const float *from, int count, bool aligned) {
    quad q = {};
    if (aligned && count > 0) q = *(const quad *)from;
    if (!aligned) UNROLL for (int i = 0; i < 4; i++) q.at[i] = i < count ? from[i] : 0;
    return q;
}

// sin(x)^2, which repeats every pi.
INLINE float sine_squared(float x) {
    const float turns = (x * 0.31830988618f + 0x1.8p23f) - 0x1.8p23f;
    const float r = fmaf(turns, 8.74227766e-8f, fmaf(turns, -3.14159274f, x)), q = r * r;
    const float sine = r + r * q * ((((q * -2.50521084e-8f + 2.75573192e-6f) * q - 1.98412698e-4f) * q + 8.33333333e-3f) * q - 1.0f / 6);
    return sine * sine;
}

// Any of `bias` and the terms that is not null is added to the result.
struct conv_job {
    const float *weights, *x, *frequency, *gain, *bias, *first_term, *second_term;
    float *out;
    int length, rows, channels, filters, taps, dilation, padding, activation;
    float slope;
};

INLINE quad activated(const conv_job &job, quad x, const quad &frequency, const quad &gain) {
    if (job.activation == SNAKE) UNROLL for (int i = 0; i < 4; i++) x.at[i] += gain.at[i] * sine_squared(x.at[i] * frequency.at[i]);
    if (job.activation == LEAKY_RELU) UNROLL for (int i = 0; i < 4; i++) x.at[i] *= x.at[i] < 0 ? job.slope : 1;
    if (job.activation == ELU) UNROLL for (int i = 0; i < 4; i++) x.at[i] = activate(ELU, x.at[i]);
    return x;
}

INLINE void store_quad(float *to, int count, bool aligned, const quad &q) {
    if (aligned && count > 0) *(quad *)to = q;
    if (!aligned) UNROLL for (int i = 0; i < 4; i++) if (i < count) to[i] = q.at[i];
}

// One operand at a time, so that all of its loads are under way together.
template <bool aligned, int DOWN, int ACROSS> INLINE void finish(const conv_job &job, int row, int filter, quad (&sums)[DOWN][ACROSS]) {
#define EACH_QUAD UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int j = 0; j < ACROSS; j++)
    auto count = [&](int i, int j) { return row + 16 * i < job.rows ? job.filters - filter - j * FILTER_STEP : 0; };
    auto offset = [&](int i, int j, i64 pitch) { return (row + 16 * i) * pitch + filter + j * FILTER_STEP; };
    _Pragma("unroll 1") for (int turn = 0; turn < 3; turn++) {
        const float *addend = turn == 0 ? job.bias : turn == 1 ? job.first_term : job.second_term;
        if (addend) EACH_QUAD {
            const quad q = load_quad(addend + offset(i, j, turn ? job.filters : 0), count(i, j), aligned);
            UNROLL for (int f = 0; f < 4; f++) sums[i][j].at[f] += q.at[f];
        }
    }
    EACH_QUAD store_quad(job.out + offset(i, j, job.filters), count(i, j), aligned, sums[i][j]);
}

// Threads are 16 down by 8 across. Each sums every 16th row by every 8th quad of filters, in the same order
// whatever the tile. The next step's operands are on their way to registers meanwhile.
template <int ROWS, int FILTERS> INLINE void convolve(const conv_job &job) {
    const int DOWN = ROWS / 16, ACROSS = FILTERS / FILTER_STEP, LOADS = (ROWS + MOST_HALO) / 32;
    __shared__ quad xs[2][ROWS + MOST_HALO][PITCH / 4], ws[2][DEPTH][FILTERS / 4];
    const int columns = (job.filters + FILTERS - 1) / FILTERS, padded = (job.filters + FILTER_STEP - 1) / FILTER_STEP * FILTER_STEP;
    const int first_row = blockIdx.x / columns * ROWS, down = threadIdx.x / 8, across = threadIdx.x % 8;
    const int first_filter = blockIdx.x % columns * FILTERS + 4 * across;
    // Taps whose halo would be wider are staged in groups.
    const int group = min(job.taps, MOST_HALO / job.dilation + 1), staged_rows = ROWS + (group - 1) * job.dilation;
    const float *weights = job.weights + (i64)down * padded + first_filter;
    const bool aligned = job.channels % 4 == 0;

    quad sums[DOWN][ACROSS] = {}, next_x[LOADS], next_w[ACROSS], frequency, gain;
    int channel = 0, tap = 0, place = 0;  // of the next step; `place` is its tap's within the group
    int x_turn = 0, w_turn = 0, shift = -1;
    for (;;) {
        const bool more = channel < job.channels;
        if (more) UNROLL for (int j = 0; j < ACROSS; j++)
            next_w[j] = load_quad(weights + j * FILTER_STEP, padded - first_filter - j * FILTER_STEP, true);
        if (more && place == 0) {
            const int mine = channel + threadIdx.x % 4 * 4, count = job.channels - mine;
            UNROLL for (int i = 0; i < LOADS; i++) {
                const int local = threadIdx.x / 4 + 32 * i, row = first_row + local + tap * job.dilation - job.padding;
                const bool exists = local < staged_rows && row >= 0 && row < job.length;
                next_x[i] = load_quad(job.x + (i64)row * job.channels + mine, exists ? count : 0, aligned);
            }
            if (job.activation == SNAKE) frequency = load_quad(job.frequency + mine, count, aligned), gain = load_quad(job.gain + mine, count, aligned);
        }

        if (shift >= 0) UNROLL for (int k = 0; k < DEPTH; k += 4) {
            quad x[DOWN];
            UNROLL for (int i = 0; i < DOWN; i++) x[i] = xs[x_turn][shift + down + 16 * i][k / 4];
            UNROLL for (int c = 0; c < 4; c++)
                UNROLL for (int j = 0; j < ACROSS; j++) {
                    const quad w = ws[w_turn][k + c][across + 8 * j];
                    UNROLL for (int i = 0; i < DOWN; i++)
                        UNROLL for (int f = 0; f < 4; f++) sums[i][j].at[f] += x[i].at[c] * w.at[f];
                }
        }
        if (!more) break;

        w_turn ^= 1, x_turn ^= place == 0;
        UNROLL for (int j = 0; j < ACROSS; j++) ws[w_turn][down][across + 8 * j] = next_w[j];
        if (place == 0) UNROLL for (int i = 0; i < LOADS; i++)
            if (32 * i < staged_rows) xs[x_turn][threadIdx.x / 4 + 32 * i][threadIdx.x % 4] = activated(job, next_x[i], frequency, gain);
        __syncthreads();
        shift = place * job.dilation, weights += DEPTH * padded;
        if (++place == group) place = 0;
        if (++tap == job.taps) tap = place = 0, channel += DEPTH;
    }

    if (job.filters % 4) finish<false>(job, first_row + down, first_filter, sums);
    else finish<true>(job, first_row + down, first_filter, sums);
}

// `blocks` fit on a multiprocessor at once.
#define CONV(rows, filters, blocks) \
    KERNEL __launch_bounds__(THREADS, blocks) conv_##rows##x##filters(const conv_job job) { convolve<rows, filters>(job); }
CONV(128, 64, 3) CONV(128, 32, 4) CONV(32, 32, 4)
