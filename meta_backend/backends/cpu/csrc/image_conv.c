/* F32 convolution of images that have their channels last.
 *
 * A work item stages the patches of a block of pixels, which stay in L2 while its panels of filters stream past them.
 * Filters of 3 x 3 mostly go to winograd.c instead. ../lower_images.py chooses the method and the items. */
#include "image_conv.h"

INLINE void tile_as(int rows, const float *staged, const float *panel, int64_t depth, vf *out, bool first,
                    const char *ahead, int64_t ahead_step) {
    vf sums[F32_TOKENS][2] = {0};
    for (const float *stop = staged + depth; staged < stop; staged++, panel += PANEL, ahead += ahead_step) {
        const vf left = *(const vf *)panel, right = *(const vf *)(panel + LANES);
        __builtin_prefetch(ahead, 0, 2);
        UNROLL for (int t = 0; t < rows; t++) {
            const vf x = splat(staged[t * PITCH]);
            MULTIPLY_ADD(sums[t][0], x, left);
            MULTIPLY_ADD(sums[t][1], x, right);
        }
    }
    if (!first) UNROLL for (int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] += out[i];
    UNROLL for (int i = 0; i < 2 * rows; i++) out[i] = sums[i / 2][i % 2];
}

void multiply_staged(const float *staged, int64_t rows, const float *panel, int64_t depth, float *sums, bool first, lookahead next) {
    /* Tiles of nearly equal height, since a low one cannot keep the multipliers busy. */
    const uint32_t tiles = ceil_div(rows, F32_TOKENS), lowest = (uint32_t)rows / tiles, higher = (uint32_t)rows % tiles;
    const int64_t step = ceil_div(next.bytes, tiles * depth);
    for (uint32_t tile = 0; tile < tiles; tile++) {
        const int height = lowest + (tile < higher);
#define TILE(n) case n: tile_as(n, staged, panel, depth, (vf *)sums, first, (const char *)next.start + tile * depth * step, step); break;
        switch (height) {
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#if F32_TOKENS > 6
            TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
#endif
        }
        staged += height * PITCH;
        sums += height * PANEL;
    }
}

/* Puts `count` floats at depth `k` of a staged row, or zeros if `from` is NULL. Returns the depth after them. */
INLINE int64_t stage_run(float *row, int64_t rows, int64_t k, const float *from, int64_t count) {
    for (int64_t done = 0, length; done < count; done += length) {
        float *to = row + staged_at(rows, k + done);
        length = min64(count - done, CHUNK - (k + done) % CHUNK);
        /* The last vector may reach beyond the run, where the pitch has room or the next run will be. */
        for (int64_t i = 0; i < length; i += LANES) *(vf *)(to + i) = from ? load_some(from + done + i, length - i) : (vf){0};
    }
    return k + count;
}

static void stage_patches(const image_conv_job *job, work_item item, float *staged) {
    const int64_t height = job->image[0], width = job->image[1], channels = job->channels, taps = job->taps[1];
    place at = place_of(job, item.first_unit);
    for (int64_t pixel = 0; pixel < item.units; pixel++, staged += PITCH) {
        const int64_t top = at.row * job->stride[0] - job->before[0], left = at.column * job->stride[1] - job->before[1];
        const int64_t run = job->dilation[1] == 1 && left >= 0 && left + taps <= width ? taps : 1;
        for (int64_t i = 0, k = 0; i < job->taps[0]; i++)
            for (int64_t j = 0; j < taps; j += run) {
                const int64_t y = top + i * job->dilation[0], x = left + j * job->dilation[1];
                const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
                const float *from = is_inside ? job->x + ((at.image * height + y) * width + x) * channels : NULL;
                k = stage_run(staged, item.units, k, from, run * channels);
            }
        if (++at.column == job->result[1]) at = place_of(job, item.first_unit + pixel + 1);
    }
}

static int64_t depth_of(const image_conv_job *job) { return job->taps[0] * job->taps[1] * job->channels; }

/* The last chunk of a panel, whose sums are finished a few tiles at a time while the memory that they go to arrives. */
static void finish_panel(const image_conv_job *job, work_item item, int64_t column, const float *staged, const float *panel,
                         int64_t depth, float *sums, bool first, lookahead next) {
    const int64_t tiles = ceil_div(item.units, F32_TOKENS), bytes = next.bytes / tiles;
    for (int64_t tile = 0, row = 0, rows; tile < tiles; tile++, row += rows) {
        rows = (item.units - row) / (tiles - tile);
        prefetch_panel(&job->epilogue, rows, job->out, job->filters, item.first_unit + row, column);
        float *own = first ? sums : sums + row * PANEL;
        multiply_staged(staged + row * PITCH, rows, panel, depth, own, first, (lookahead){(const char *)next.start + tile * bytes, bytes});
        write_panel(&job->epilogue, own, rows, job->out, job->filters, item.first_unit + row, column);
    }
}

/* With fewer panels than this in a piece, staging its patches on a second thread costs more than waiting would. */
#define PIECE_PANELS 6

/* The items from `whole` on are cut into `pieces`, so that threads finish together even if one is slower. */
static work_item piece_at(const image_conv_job *job, int64_t index, int64_t whole, int64_t pieces) {
    if (index < whole) return work_item_at(job, index);
    work_item item = work_item_at(job, whole + (index - whole) / pieces);
    const int64_t piece = (index - whole) % pieces, first = item.panels * piece / pieces;
    item.first_panel += first;
    item.panels = item.panels * (piece + 1) / pieces - first;
    return item;
}

static void convolve_directly(image_conv_job *job, float *sums, int nth) {
    const int64_t depth = depth_of(job);
    float *staged = sums + ceil_div(all_units(job), job->blocks) * PANEL;
    const int64_t items = job->blocks * job->shares, whole = max64(items - nth, 0);
    const int64_t pieces = nth > 1 ? max64(all_panels(job) / job->shares / PIECE_PANELS, 1) : 1;
    for (int64_t index, staged_unit = -1; (index = next_item(&job->next, whole + (items - whole) * pieces, nth)) >= 0;) {
        const work_item item = piece_at(job, index, whole, pieces);
        if (item.first_unit != staged_unit) stage_patches(job, item, staged);
        staged_unit = item.first_unit;
        for (int64_t p = item.first_panel; p < item.first_panel + item.panels; p++)
            for (int64_t k = 0; k < depth; k += CHUNK) {
                const float *panel = job->panels + (p * depth + k) * PANEL, *rows = staged + staged_at(item.units, k);
                const int64_t count = min64(CHUNK, depth - k);
                const lookahead next = {panel + count * PANEL, min64(CHUNK, depth) * PANEL * sizeof(float)};
                if (k + count < depth) multiply_staged(rows, item.units, panel, count, sums, k == 0, next);
                else finish_panel(job, item, p * PANEL, rows, panel, count, sums, k == 0, next);
            }
    }
}

MB_API int64_t mb_image_conv_scratch(const image_conv_job *job) {
    const int64_t rows = ceil_div(all_units(job), job->blocks);
    return job->unit > 1 ? winograd_scratch(job) : (rows * PANEL + staged_floats(rows, depth_of(job))) * (int64_t)sizeof(float);
}

MB_OP(mb_image_conv, image_conv_job) {
    float *scratch = (float *)(job->scratch->base + ith * job->scratch->stride);
    if (job->unit > 1) winograd(job, scratch, nth);
    else convolve_directly(job, scratch, nth);
}
