/* F32 convolution along time, of signals that are [time][channels].
 *
 * A work item is a block of rows by a few panels of filters. A few channels at a time, its rows and
 * their halo are staged in the cache, activated and padded. Every tap then reads that same copy, one
 * row further on, so no im2col buffer exists. Filters lie [panel][tap][channel][PANEL]. */
#include "simd.h"

#define BLOCK_ROWS 192
#define BLOCK_PANELS 16
#define MOST_CHANNELS 256
#define PANEL_DEPTH 384 /* taps times channels, so that one panel's share stays in L1 */
#define SUM_FLOATS (BLOCK_PANELS * BLOCK_ROWS * PANEL)

MB_API int64_t mb_conv_channel_step(void) { return STEP; }

MB_API int64_t mb_conv_scratch(int64_t halo) {
    return (SUM_FLOATS + (BLOCK_ROWS + halo) * (MOST_CHANNELS + LANES)) * sizeof(float);
}

/* sin(x)^2, which repeats every pi. */
INLINE vf sine_squared(vf x) {
    const vf turns = (x * 0.31830988618f + 0x1.8p23f) - 0x1.8p23f;
    const vf r = x - turns * 3.140625f - turns * 9.67653589793e-4f, q = r * r;
    const vf sine = r + r * q * ((((q * -2.50521084e-8f + 2.75573192e-6f) * q - 1.98412698e-4f) * q + 8.33333333e-3f) * q - 1.0f / 6);
    return sine * sine;
}

INLINE void stage_as(int kind, const conv_job *job, int64_t first_row, int64_t rows, int64_t channel, int64_t channels,
                     int64_t pitch, float *staged) {
    const float slope = job->slope;
    const int64_t left = job->channels - channel;
    for (int64_t row = first_row; row < first_row + rows; row++, staged += pitch) {
        if (row < 0 || row >= job->length) {
            memset(staged, 0, pitch * sizeof(float));
            continue;
        }
        const float *from = job->x + row * job->channels + channel;
        for (int64_t i = 0; i < channels; i += LANES) {
            vf x = load_some(from + i, left - i);
            if (kind == LEAKY_RELU) x = choose(x < 0.0f, x * slope, x);
            if (kind == ELU) x = activate(ELU, x);
            if (kind == SNAKE)
                x += load_some(job->gain + channel + i, left - i) * sine_squared(x * load_some(job->frequency + channel + i, left - i));
            *(vf *)(staged + i) = x;
        }
    }
}

static __attribute__((noinline)) void tile(const float *panel, int64_t tap_floats, const float *staged, int64_t pitch,
                                           int64_t dilation, int64_t taps, int64_t channels, vf *out, bool first) {
    vf sums[F32_TOKENS][2] = {0};
    for (; taps; taps--, panel += tap_floats, staged += dilation * pitch)
        for (const float *w = panel, *a = staged; a < staged + channels; a += STEP)
            UNROLL for (int k = 0; k < STEP; k++, w += PANEL) {
                const vf left = *(const vf *)w, right = *(const vf *)(w + LANES);
                UNROLL for (int t = 0; t < F32_TOKENS; t++) {
                    const vf x = splat(a[t * pitch + k]);
                    MULTIPLY_ADD(sums[t][0], x, left);
                    MULTIPLY_ADD(sums[t][1], x, right);
                }
            }
    UNROLL for (int i = 0; i < 2 * F32_TOKENS; i++) out[i] = first ? sums[i / 2][i % 2] : out[i] + sums[i / 2][i % 2];
}

static void write_results(const conv_job *job, int64_t first_row, int64_t rows, int64_t first_panel, int64_t panels, const vf *sums) {
    const conv_job j = *job;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t half = 0; half < 2 * panels; half++) {
            const int64_t channel = first_panel * PANEL + half * LANES, left = j.filters - channel;
            const int64_t at = (first_row + row) * j.filters + channel;
            vf y = sums[2 * (half / 2 * BLOCK_ROWS + row) + half % 2];
            if (j.bias) y += load_some(j.bias + channel, left);
            if (j.first_term) y += load_some(j.first_term + at, left);
            if (j.second_term) y += load_some(j.second_term + at, left);
            store_some(j.out + at, y, left);
        }
}

MB_OP(mb_conv, conv_job) {
    const int64_t depth = round_up(job->channels, STEP), halo = (job->taps - 1) * job->dilation;
    const int64_t most = min64(max64(PANEL_DEPTH / job->taps / 16, 2) * 16, MOST_CHANNELS);
    const int64_t chunk = round_up(ceil_div(depth, ceil_div(depth, most)), 16), pitch = chunk + LANES * (chunk % 64 == 0);
    const int64_t tiles = ceil_div(job->rows, F32_TOKENS), row_blocks = ceil_div(tiles, BLOCK_ROWS / F32_TOKENS);
    const int64_t all_panels = ceil_div(job->filters, PANEL);
    const int64_t panel_blocks = min64(all_panels, max64(ceil_div(all_panels, BLOCK_PANELS), nth > 1 ? 2 * nth / row_blocks : 1));
    float *sums = (float *)(job->scratch->base + ith * job->scratch->stride), *staged = sums + SUM_FLOATS;

    for (int64_t item; (item = next_item(&job->next, row_blocks * panel_blocks, nth)) >= 0;) {
        const int64_t block = item / panel_blocks, share = item % panel_blocks;
        const int64_t first_row = tiles * block / row_blocks * F32_TOKENS, rows = tiles * (block + 1) / row_blocks * F32_TOKENS - first_row;
        const int64_t first_panel = all_panels * share / panel_blocks, panels = all_panels * (share + 1) / panel_blocks - first_panel;
        for (int64_t channel = 0; channel < depth; channel += chunk) {
            const int64_t channels = min64(chunk, depth - channel);
#define STAGE(KIND) stage_as(KIND, job, first_row - job->padding, rows + halo, channel, channels, pitch, staged)
            if (job->activation == LEAKY_RELU) STAGE(LEAKY_RELU);
            else if (job->activation == SNAKE) STAGE(SNAKE);
            else if (job->activation == ELU) STAGE(ELU);
            else STAGE(0);
            for (int64_t p = 0; p < panels; p++) {
                const float *panel = job->panels + ((first_panel + p) * job->taps * depth + channel) * PANEL;
                for (int64_t row = 0; row < rows; row += F32_TOKENS)
                    tile(panel, depth * PANEL, staged + row * pitch, pitch, job->dilation, job->taps, channels,
                         (vf *)(sums + (p * BLOCK_ROWS + row) * PANEL), channel == 0);
            }
        }
        write_results(job, first_row, min64(rows, job->rows - first_row), first_panel, panels, (const vf *)sums);
    }
}
