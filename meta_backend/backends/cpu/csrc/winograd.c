/* Winograd's F(4 x 4, 3 x 3) and F(2 x 2, 3 x 3): Toom-Cook along both sides of an image.
 *
 * A unit of 4 x 4 results takes 36 products for each channel instead of 144, and one of 2 x 2 takes 16 instead of 36.
 * A few channels at a time, a work item takes its patches and its filters to the points, and multiplies them at each.
 *
 * Filters are transformed anew for each item. Stored so, they would be four times as large, and reading
 * them from memory takes longer than making them in the cache. */
#include "image_conv.h"

#define TAPS 3
#define MOST_SIDE 6
#define CHANNELS 64

/* The points are 0, A, -A, B, -B and infinity. These round about half as much as the usual 1 and 2 do.
 * The smaller unit has 0, 1, -1 and infinity. */
#define A 0.625f
#define B 1.5f

/* The three transforms along one side. Each reads a line of vectors, and writes one with that stride. */

INLINE void patch_to_points(int unit, const vf *x, vf *out, int stride) {
    if (unit == 2) {
        out[0] = x[0] - x[2];
        out[stride] = x[2] + x[1];
        out[2 * stride] = x[2] - x[1];
        out[3 * stride] = x[3] - x[1];
        return;
    }
    const vf even_a = x[4] - B * B * x[2], odd_a = x[3] - B * B * x[1];
    const vf even_b = x[4] - A * A * x[2], odd_b = x[3] - A * A * x[1];
    out[0] = x[4] - (A * A + B * B) * x[2] + A * A * B * B * x[0];
    out[stride] = even_a + A * odd_a;
    out[2 * stride] = even_a - A * odd_a;
    out[3 * stride] = even_b + B * odd_b;
    out[4 * stride] = even_b - B * odd_b;
    out[5 * stride] = x[5] - (A * A + B * B) * x[3] + A * A * B * B * x[1];
}

INLINE void taps_to_points(int unit, const vf *taps, vf *out, int stride) {
    out[0] = taps[0];
    UNROLL for (int pair = 0; pair < unit / 2; pair++) {
        const float point = unit == 2 ? 1 : pair ? B : A;
        const vf even = taps[0] + point * point * taps[2];
        out[(2 * pair + 1) * stride] = even + point * taps[1];
        out[(2 * pair + 2) * stride] = even - point * taps[1];
    }
    out[(unit + 1) * stride] = taps[2];
}

/* The divisors of Lagrange's formula are applied here, where that is done least often. */
INLINE void points_to_results(int unit, const vf *sums, vf *out, int stride) {
    if (unit == 2) {
        out[0] = sums[0] + 0.5f * (sums[1] + sums[2]);
        out[stride] = sums[3] + 0.5f * (sums[1] - sums[2]);
        return;
    }
    const float at_0 = 1 / (A * A * B * B), at_a = 0.5f / (A * A * (A * A - B * B)), at_b = 0.5f / (B * B * (B * B - A * A));
    const vf even_a = sums[1] + sums[2], odd_a = sums[1] - sums[2], even_b = sums[3] + sums[4], odd_b = sums[3] - sums[4];
    out[0] = at_0 * sums[0] + at_a * even_a + at_b * even_b;
    out[stride] = A * at_a * odd_a + B * at_b * odd_b;
    out[2 * stride] = A * A * at_a * even_a + B * B * at_b * even_b;
    out[3 * stride] = sums[5] + A * A * A * at_a * odd_a + B * B * B * at_b * odd_b;
}

/* Each point has a matrix of filters and one of sums. The spare rows keep those from sharing the cache's sets. */
#define FILTER_FLOATS ((CHANNELS + 1) * PANEL)
INLINE int64_t sum_floats(int64_t units) { return (units | 1) * PANEL; }

typedef struct { int64_t filters, patches, sums, floats; } offsets;

static offsets lay_out(const image_conv_job *job) {
    const int64_t points = (job->unit + 2) * (job->unit + 2), units = ceil_div(all_units(job), job->blocks);
    const int64_t patches = points * FILTER_FLOATS, sums = patches + staged_floats(units, points * CHANNELS);
    return (offsets){0, patches, sums, sums + ceil_div(all_panels(job), job->shares) * points * sum_floats(units)};
}

int64_t winograd_scratch(const image_conv_job *job) { return lay_out(job).floats * sizeof(float); }

/* NULL in the padding. */
INLINE const float *pixel_at(const image_conv_job *job, place at, int64_t i, int64_t j) {
    const int64_t y = at.row * job->unit + i - job->before[0], x = at.column * job->unit + j - job->before[1];
    if (y < 0 || y >= job->image[0] || x < 0 || x >= job->image[1]) return NULL;
    return job->x + ((at.image * job->image[0] + y) * job->image[1] + x) * job->channels;
}

/* A staged row is a unit's channels at each of the points in turn. */
INLINE void stage_patches(int unit, const image_conv_job *job, work_item item, int64_t channel, int64_t channels, float *staged) {
    static const float zeros[CHANNELS];
    const int side = unit + 2;
    for (int64_t index = 0; index < item.units; index++, staged += PITCH) {
        const place at = place_of(job, item.first_unit + index);
        const float *pixels[MOST_SIDE][MOST_SIDE];
        for (int i = 0; i < side; i++)
            for (int j = 0; j < side; j++) {
                const float *pixel = pixel_at(job, at, i, j);
                pixels[j][i] = pixel ? pixel + channel : zeros;
            }
        for (int64_t c = 0; c < channels; c += LANES) {
            vf line[MOST_SIDE], half[MOST_SIDE][MOST_SIDE], points[MOST_SIDE];
            for (int j = 0; j < side; j++) {
                UNROLL for (int i = 0; i < side; i++) {
                    line[i] = load_some(pixels[j][i] + c, channels - c);
                    if (j >= 2) __builtin_prefetch(pixels[j][i] + c + unit * job->channels, 0, 2); /* for the next unit */
                }
                patch_to_points(unit, line, &half[0][j], MOST_SIDE);
            }
            UNROLL for (int i = 0; i < side; i++) {
                patch_to_points(unit, half[i], points, 1);
                UNROLL for (int j = 0; j < side; j++) *(vf *)(staged + staged_at(item.units, (i * side + j) * CHANNELS) + c) = points[j];
            }
        }
    }
}

INLINE void stage_filters(int unit, const float *panel, int64_t tap_floats, int64_t channels, float *staged) {
    const int side = unit + 2, point_vectors = FILTER_FLOATS / LANES;
    for (int64_t at = 0; at < channels * PANEL; at += LANES) {
        vf line[TAPS], half[MOST_SIDE][TAPS];
        UNROLL for (int j = 0; j < TAPS; j++) {
            UNROLL for (int i = 0; i < TAPS; i++) line[i] = *(const vf *)(panel + (i * TAPS + j) * tap_floats + at);
            taps_to_points(unit, line, &half[0][j], TAPS);
        }
        UNROLL for (int i = 0; i < side; i++) taps_to_points(unit, half[i], (vf *)(staged + at) + i * side * point_vectors, point_vectors);
    }
}

/* The transforms mix all of a patch, so NaN or infinity in one pixel would spoil results whose windows lack it. */
static void recompute_directly(const image_conv_job *job, place at, int64_t panel, vf *results) {
    for (int64_t pixel = 0; pixel < job->unit * job->unit; pixel++) {
        const vf *filters = (const vf *)job->panels + 2 * panel * TAPS * TAPS * job->channels;
        vf left = {0}, right = {0};
        for (int tap = 0; tap < TAPS * TAPS; tap++) {
            const float *x = pixel_at(job, at, pixel / job->unit + tap / TAPS, pixel % job->unit + tap % TAPS);
            for (int64_t c = 0; c < job->channels; c++, filters += 2) {
                left += (x ? x[c] : 0) * filters[0];
                right += (x ? x[c] : 0) * filters[1];
            }
        }
        results[2 * pixel] = left;
        results[2 * pixel + 1] = right;
    }
}

/* `sums` is at the unit's row of the first point. */
INLINE void write_unit(int unit, const image_conv_job *job, place at, int64_t panel, const float *sums, int64_t point_floats) {
    const int side = unit + 2;
    const int64_t top = at.row * unit, left = at.column * unit, first = (at.image * job->result[0] + top) * job->result[1] + left;
    const int64_t rows = min64(unit, job->result[0] - top), columns = min64(unit, job->result[1] - left);
    vf results[(MOST_SIDE - 2) * (MOST_SIDE - 2) * 2], total = {0};
    for (int64_t i = 0; i < rows; i++)
        prefetch_panel(&job->epilogue, columns, job->out, job->filters, first + i * job->result[1] + unit, panel * PANEL);
    for (int v = 0; v < 2; v++) {
        vf line[MOST_SIDE], half[MOST_SIDE - 2][MOST_SIDE];
        UNROLL for (int j = 0; j < side; j++) {
            UNROLL for (int i = 0; i < side; i++) line[i] = *(const vf *)(sums + (i * side + j) * point_floats + v * LANES);
            points_to_results(unit, line, &half[0][j], MOST_SIDE);
        }
        UNROLL for (int i = 0; i < unit; i++) {
            vf *row = results + 2 * i * unit + v;
            points_to_results(unit, half[i], row, 2);
            total += row[0] + row[2 * (unit - 1)]; /* these two have a term from every point */
        }
    }
    if (any_lane(total - total != 0.0f)) recompute_directly(job, at, panel, results);
    for (int64_t i = 0; i < rows; i++)
        write_panel(&job->epilogue, (const float *)(results + 2 * i * unit), columns, job->out, job->filters,
                    first + i * job->result[1], panel * PANEL);
}

INLINE void convolve(int unit, const image_conv_job *job, work_item item, float *scratch) {
    const offsets in = lay_out(job);
    const int points = (unit + 2) * (unit + 2), points_per_tap = points / (TAPS * TAPS);
    const int64_t tap_floats = job->channels * PANEL, panel_floats = TAPS * TAPS * tap_floats, point_floats = sum_floats(item.units);
    const float *panels = job->panels + item.first_panel * panel_floats;

    for (int64_t channel = 0; channel < job->channels; channel += CHANNELS) {
        const int64_t channels = min64(CHANNELS, job->channels - channel), piece = channels * PANEL / points_per_tap;
        stage_patches(unit, job, item, channel, channels, scratch + in.patches);
        for (int64_t p = 0; p < item.panels; p++) {
            const float *panel = panels + p * panel_floats + channel * PANEL;
            const float *next = p + 1 < item.panels ? panel + panel_floats : panels + (channel + channels) * PANEL;
            stage_filters(unit, panel, tap_floats, channels, scratch + in.filters);
            for (int point = 0; point < points; point++) {
                const int tap = point / points_per_tap;
                const lookahead ahead = {next + tap * tap_floats + point % points_per_tap * piece, tap < TAPS * TAPS ? piece * sizeof(float) : 0};
                multiply_staged(scratch + in.patches + staged_at(item.units, point * CHANNELS), item.units,
                                scratch + in.filters + point * FILTER_FLOATS, channels,
                                scratch + in.sums + (p * points + point) * point_floats, channel == 0, ahead);
            }
        }
    }
    for (int64_t index = 0; index < item.units; index++) {
        const place at = place_of(job, item.first_unit + index);
        for (int64_t p = 0; p < item.panels; p++)
            write_unit(unit, job, at, item.first_panel + p, scratch + in.sums + p * points * point_floats + index * PANEL, point_floats);
    }
}

void winograd(image_conv_job *job, float *scratch, int nth) {
    for (int64_t index; (index = next_item(&job->next, job->blocks * job->shares, nth)) >= 0;) {
        if (job->unit == 4) convolve(4, job, work_item_at(job, index), scratch);
        else convolve(2, job, work_item_at(job, index), scratch);
    }
}
