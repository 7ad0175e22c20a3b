/* What the two ways to convolve images share: the work items, and the product of staged rows with a panel. */
#pragma once

#include "epilogue.h"

/* Rows are staged as [chunk][row][PITCH]. A constant pitch spares the tile a pointer for each row, and an odd
 * number of cache lines spreads the rows over the cache's sets. */
#define CHUNK 256
#define PITCH (CHUNK + 16)

INLINE int64_t staged_at(int64_t rows, int64_t k) { return k / CHUNK * rows * PITCH + k % CHUNK; }
INLINE int64_t staged_floats(int64_t rows, int64_t depth) { return ceil_div(depth, CHUNK) * rows * PITCH; }

INLINE int64_t units_along(const image_conv_job *job, int side) { return ceil_div(job->result[side], job->unit); }
INLINE int64_t all_units(const image_conv_job *job) { return job->batch * units_along(job, 0) * units_along(job, 1); }
INLINE int64_t all_panels(const image_conv_job *job) { return ceil_div(job->filters, PANEL); }

typedef struct { int64_t first_unit, units, first_panel, panels; } work_item;

INLINE work_item work_item_at(const image_conv_job *job, int64_t index) {
    const int64_t block = index / job->shares, share = index % job->shares, units = all_units(job), panels = all_panels(job);
    const int64_t first_unit = units * block / job->blocks, first_panel = panels * share / job->shares;
    return (work_item){first_unit, units * (block + 1) / job->blocks - first_unit,
                       first_panel, panels * (share + 1) / job->shares - first_panel};
}

/* Where a unit lies, counted in units. */
typedef struct { int64_t image, row, column; } place;

INLINE place place_of(const image_conv_job *job, int64_t unit) {
    const int64_t rows = units_along(job, 0), columns = units_along(job, 1);
    return (place){unit / columns / rows, unit / columns % rows, unit % columns};
}

/* Memory that is wanted next. A product fetches it evenly as it goes, so that the two overlap. */
typedef struct { const void *start; int64_t bytes; } lookahead;

/* sums[row][0..PANEL) (+)= sum over k of staged[row][k] * panel[k][0..PANEL), for a depth of at most CHUNK. */
void multiply_staged(const float *staged, int64_t rows, const float *panel, int64_t depth, float *sums, bool first, lookahead next);

int64_t winograd_scratch(const image_conv_job *job);
void winograd(image_conv_job *job, float *scratch, int nth);
