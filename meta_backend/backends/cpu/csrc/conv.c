/* F32 convolution along time, of signals that are [time][channels].
 *
 * A work item is a block of rows by a few panels of filters. A few channels at a time, its rows and
 * their halo are staged in the cache, activated and padded. Every tap then reads that same copy, one
 * row further on, so no im2col buffer exists.
 *
 * Toom-Cook's F(4, n) about halves the products: a unit of 4 results by n taps takes n + 3, one at infinity
 * and the others at the first of the points 0, 1, -1, 2, -2, 1/2 and -1/2. More points would cost accuracy, so
 * over 5 taps go in groups of 4. At each point, that is a plain convolution over units.
 * ../filters.py lays the filters out as [panel][point][group][channel][PANEL]. */
#include "simd.h"

#define UNIT 4
#define MOST_POINTS 8
#define BLOCK_ROWS 192
#define SUM_PANELS 16
#define MOST_CHANNELS 256
#define PANEL_DEPTH 384 /* taps times channels, so that one panel's share stays in L1 */
#define LINE_FLOATS 16
#define CACHED_FLOATS (1 << 15)
#define SUM_FLOATS (SUM_PANELS * BLOCK_ROWS * PANEL)

/* By the number of points. For each point, the polynomial whose roots are the other points. */
static const float TO_POINTS[MOST_POINTS + 1][MOST_POINTS][MOST_POINTS] = {
    [5] = {{2, -1, -2, 1}, {0, -2, -1, 1}, {0, 2, -3, 1},
           {0, -1, 0, 1}, {0, 2, -1, -2, 1}},
    [6] = {{4, 0, -5, 0, 1}, {0, -4, -4, 1, 1}, {0, 4, -4, -1, 1},
           {0, -2, -1, 2, 1}, {0, 2, -1, -2, 1}, {0, 4, 0, -5, 0, 1}},
    [7] = {{-2, 4, 2.5, -5, -0.5, 1}, {0, 2, -2, -4.5, 0.5, 1},
           {0, -2, 6, -3.5, -1.5, 1}, {0, 1, -1.5, -2, 1.5, 1},
           {0, -1, 2.5, 0, -2.5, 1}, {0, 4, 0, -5, 0, 1},
           {0, -2, 4, 2.5, -5, -0.5, 1}},
    [8] = {{-1, 0, 5.25, 0, -5.25, 0, 1}, {0, 1, 1, -4.25, -4.25, 1, 1},
           {0, -1, 1, 4.25, -4.25, -1, 1}, {0, 0.5, 0.25, -2.5, -1.25, 2, 1},
           {0, -0.5, 0.25, 2.5, -1.25, -2, 1}, {0, 2, 4, -2.5, -5, 0.5, 1},
           {0, -2, 4, 2.5, -5, -0.5, 1}, {0, -1, 0, 5.25, 0, -5.25, 0, 1}},
};

/* The finite points' powers. Infinity adds only to the last result. */
static const float TO_RESULTS[UNIT][MOST_POINTS - 1] = {
    {1, 1, 1, 1, 1, 1, 1},
    {0, 1, -1, 2, -2, 0.5, -0.5},
    {0, 1, 1, 4, 4, 0.25, 0.25},
    {0, 1, -1, 8, -8, 0.125, -0.125},
};

MB_API int64_t mb_conv_channel_step(void) { return STEP; }

MB_API int64_t mb_conv_scratch(int64_t halo) {
    return (SUM_FLOATS + 2 * (BLOCK_ROWS + halo) * (MOST_CHANNELS + LANES)) * sizeof(float);
}

/* sin(x)^2, which repeats every pi. */
INLINE vf sine_squared(vf x) {
    const vf turns = (x * 0.31830988618f + 0x1.8p23f) - 0x1.8p23f;
    const vf r = x - turns * 3.140625f - turns * 9.67653589793e-4f, q = r * r;
    const vf sine = r + r * q * ((((q * -2.50521084e-8f + 2.75573192e-6f) * q - 1.98412698e-4f) * q + 8.33333333e-3f) * q - 1.0f / 6);
    return sine * sine;
}

/* `whole` promises a row of the signal, and a whole vector of channels. */
INLINE vf activated(int kind, bool whole, const conv_job *job, int64_t row, int64_t channel) {
    const int64_t left = whole ? LANES : row < 0 || row >= job->length ? 0 : job->channels - channel;
    const vf x = load_some(job->x + row * job->channels + channel, left);
    if (kind == LEAKY_RELU) return larger(x * (float)job->slope, x);
    if (kind == SNAKE) return x + load_some(job->gain + channel, left) * sine_squared(x * load_some(job->frequency + channel, left));
    return kind == ELU ? activate(ELU, x) : x;
}

INLINE vf combination(const float *factors, const vf *x, int count) {
    vf sum = -(vf){0};
    UNROLL for (int i = 0; i < count; i++)
        if (factors[i]) sum += x[i] * factors[i];
    return sum;
}

/* A unit's rows are a dilation apart, so each `dilation` units interleave. */
INLINE int64_t first_row_of(bool fast, int64_t dilation, int64_t unit) {
    return fast ? (uint32_t)unit / (uint32_t)dilation * (UNIT - 1) * dilation + unit : unit;
}

typedef struct { int64_t first_unit, units, channel, channels, pitch; float *staged; } piece;

INLINE void stage_unit(int kind, int points, bool whole, const conv_job *job, const piece *p, int64_t row, float *to) {
    for (int64_t i = 0; i < p->channels; i += LANES) {
        vf x[MOST_POINTS];
        UNROLL for (int k = 0; k < points; k++) x[k] = activated(kind, whole, job, row + k * job->dilation, p->channel + i);
        UNROLL for (int k = 0; k < points; k++)
            *(vf *)(to + k * p->units * p->pitch + i) = points > 1 ? combination(TO_POINTS[points][k], x, points) : x[0];
    }
}

INLINE void stage_as(int kind, int points, const conv_job job, const piece p) {
    const int64_t span = (points - 1) * job.dilation;
    for (int64_t unit = 0; unit < p.units; unit++) {
        const int64_t row = first_row_of(points > 1, job.dilation, p.first_unit + unit) - job.padding;
        if (row >= 0 && row + span < job.length && job.channels % max64(LANES, STEP) == 0) stage_unit(kind, points, true, &job, &p, row, p.staged + unit * p.pitch);
        else stage_unit(job.activation, points, false, &job, &p, row, p.staged + unit * p.pitch);
    }
}

INLINE void stage(int points, const conv_job *job, piece p) {
    if (job->activation == LEAKY_RELU) stage_as(LEAKY_RELU, points, *job, p);
    else if (job->activation == SNAKE) stage_as(SNAKE, points, *job, p);
    else if (job->activation == ELU) stage_as(ELU, points, *job, p);
    else stage_as(0, points, *job, p);
}

static __attribute__((noinline)) void tile(const float *panel, int64_t tap_floats, const float *staged, int64_t pitch,
                                           int64_t dilation, int64_t taps, int64_t channels, vf *out, bool first) {
    vf sums[F32_TOKENS][2] = {0};
    for (; taps; taps--, panel += tap_floats, staged += dilation * pitch) {
        const float *w = panel, *rows[F32_TOKENS];
        UNROLL for (int t = 0; t < F32_TOKENS; t++) rows[t] = staged + t * pitch;
        for (int64_t i = 0; i < channels; i += STEP) {
            /* Or GCC keeps an offset for every load, and spills them. */
            UNROLL for (int t = 0; t < F32_TOKENS; t++) __asm__("" : "+r"(rows[t]));
            UNROLL for (int k = 0; k < STEP; k++, w += PANEL) {
                const vf left = *(const vf *)w, right = *(const vf *)(w + LANES);
                UNROLL for (int t = 0; t < F32_TOKENS; t++) {
                    const vf x = splat(rows[t][k]);
                    MULTIPLY_ADD(sums[t][0], x, left);
                    MULTIPLY_ADD(sums[t][1], x, right);
                }
            }
            UNROLL for (int t = 0; t < F32_TOKENS; t++) rows[t] += STEP;
        }
    }
    if (!first) UNROLL for (int i = 0; i < 2 * F32_TOKENS; i++) sums[i / 2][i % 2] += out[i];
    UNROLL for (int i = 0; i < 2 * F32_TOKENS; i++) out[i] = sums[i / 2][i % 2];
}

/* `whole` promises that all of the unit's rows and the vector's channels exist. */
INLINE void write_unit(int points, bool whole, const conv_job *job, int64_t first_row, int64_t channel, const vf *sums, int64_t point_vectors) {
    const int results = points > 1 ? UNIT : 1;
    const int64_t left = whole ? LANES : job->filters - channel;
    const vf bias = job->bias ? load_some(job->bias + channel, left) : (vf){0};
    vf at_points[MOST_POINTS];
    UNROLL for (int k = 0; k < points; k++) at_points[k] = sums[k * point_vectors];
    UNROLL for (int k = 0; k < results; k++) {
        const int64_t row = first_row + k * job->dilation, at = row * job->filters + channel;
        if (!whole && row >= job->rows) break;
        vf y = combination(TO_RESULTS[k], at_points, points - 1) + bias;
        if (k == results - 1) y += at_points[points - 1];
        if (job->first_term) y += load_some(job->first_term + at, left);
        if (job->second_term) y += load_some(job->second_term + at, left);
        store_some(job->out + at, y, left);
    }
}

/* `sums` is [panel][point][unit][PANEL]. */
INLINE void write_results(int points, const conv_job job, int64_t first_unit, int64_t units, int64_t first_panel, int64_t panels, const vf *sums) {
    const int64_t channel = first_panel * PANEL, panel_vectors = 2 * points * units;
    for (int64_t unit = 0; unit < units; unit++) {
        const int64_t row = first_row_of(points > 1, job.dilation, first_unit + unit);
        const bool whole = row + (points > 1) * (UNIT - 1) * job.dilation < job.rows && job.filters % PANEL == 0;
        for (int64_t half = 0; half < 2 * panels; half++) {
            const vf *from = sums + half / 2 * panel_vectors + 2 * unit + half % 2;
            if (whole) write_unit(points, true, &job, row, channel + half * LANES, from, 2 * units);
            else write_unit(points, false, &job, row, channel + half * LANES, from, 2 * units);
        }
    }
}

INLINE void convolve(int points, conv_job *job, int ith, int nth) {
    const bool fast = points > 1;
    const int64_t group = fast ? points - UNIT + 1 : 1, taps = ceil_div(job->taps, group), halo = (taps - 1) * job->dilation;
    const int64_t depth = round_up(job->channels, STEP), most = min64(max64(PANEL_DEPTH / taps / 16, 2) * 16, MOST_CHANNELS >> fast);
    const int64_t chunk = round_up(ceil_div(depth, ceil_div(depth, most)), 16), pitch = chunk + LANES * (chunk % 64 == 0);
    const int64_t all_units = fast ? ceil_div(job->rows, UNIT * job->dilation) * job->dilation : job->rows;
    const int64_t tiles = ceil_div(all_units, F32_TOKENS), blocks = ceil_div(tiles, BLOCK_ROWS / (fast ? UNIT : 1) / F32_TOKENS);
    const int64_t all_panels = ceil_div(job->filters, PANEL);
    const int64_t shares = min64(all_panels, max64(ceil_div(all_panels, SUM_PANELS >> fast), nth > 1 ? 2 * nth / blocks : 1));
    const bool is_large = all_panels * PANEL * points * taps * depth > CACHED_FLOATS;
    float *sums = (float *)(job->scratch->base + ith * job->scratch->stride), *staged = sums + SUM_FLOATS;

    for (int64_t item; (item = next_item(&job->next, blocks * shares, nth)) >= 0;) {
        const int64_t block = item / shares, share = item % shares;
        const int64_t first_unit = tiles * block / blocks * F32_TOKENS, units = tiles * (block + 1) / blocks * F32_TOKENS - first_unit;
        const int64_t first_panel = all_panels * share / shares, panels = all_panels * (share + 1) / shares - first_panel;
        for (int64_t channel = 0; channel < depth; channel += chunk) {
            const int64_t channels = min64(chunk, depth - channel);
            stage(points, job, (piece){first_unit, units + halo, channel, channels, pitch, staged});
            for (int64_t point = 0; point < points; point++)
                for (int64_t p = 0; p < panels; p++) {
                    const float *panel = job->panels + (((first_panel + p) * points + point) * taps * depth + channel) * PANEL;
                    /* The next panel's filters arrive from memory meanwhile, a share of them with each tile. */
                    const float *next = panel + (p + 1 < panels ? points : 1 - p * points) * taps * depth * PANEL;
                    /* At infinity a group is its last tap, which one that is not full lacks. */
                    const int64_t used = point == points - 1 ? job->taps / group : taps;
                    for (int64_t unit = 0, fetched = 0; unit < units; unit += F32_TOKENS) {
                        for (; is_large && fetched * units < channels * PANEL * (unit + F32_TOKENS); fetched += LINE_FLOATS)
                            for (int64_t tap = 0; tap < taps; tap++) __builtin_prefetch(next + tap * depth * PANEL + fetched, 0, 2);
                        tile(panel, depth * PANEL, staged + (point * (units + halo) + unit) * pitch, pitch, job->dilation, used,
                             channels, (vf *)(sums + ((p * points + point) * units + unit) * PANEL), channel == 0);
                    }
                }
        }
        write_results(points, *job, first_unit, units, first_panel, panels, (const vf *)sums);
    }
}

MB_API int64_t mb_conv_points(int64_t taps) { return taps == 1 ? 1 : UNIT - 1 + (taps <= 5 ? taps : UNIT); }

MB_OP(mb_conv, conv_job) {
    switch (mb_conv_points(job->taps)) {
    case 1: convolve(1, job, ith, nth); break;
    case 5: convolve(5, job, ith, nth); break;
    case 6: convolve(6, job, ith, nth); break;
    case 7: convolve(7, job, ith, nth); break;
    default: convolve(8, job, ith, nth);
    }
}
