/* The loop that every engine shares.
 *
 * A work item is a block of tokens by a few panels of weights. For each chunk of the depth, one panel
 * at a time is unpacked into L1 and meets all the tokens, which stay in L2 with the running sums. */
#include "epilogue.h"
#include "formats.h"

#define MAX_BLOCK_PANELS 32

MB_API int64_t mb_panel_rows(void) { return PANEL; }
MB_API int64_t mb_panel_bytes(int64_t type, int64_t depth) { return panel_bytes(type, depth); }
MB_API int64_t mb_supports(const engine *e, int64_t type) { return has_decoder(type) && e->supports(type); }

/* Interleaves `rows` rows in ggml's layout into panels. `out` must start as zeros. */
MB_API void mb_repack(int64_t type, const uint8_t *from, int64_t rows, int64_t depth, int64_t row_bytes, uint8_t *out) {
    const format f = format_of(type);
    const int words_at = f.half_at == 0 ? 2 : 0, words = f.bytes / 4;
    for (int64_t first = 0; first < rows; first += PANEL, out += panel_bytes(type, depth))
        for (int64_t at = 0; at < row_bytes; at += f.bytes)
            for (int64_t row = 0; row < min64(PANEL, rows - first); row++) {
                const uint8_t *block = from + (first + row) * row_bytes + at;
                uint8_t *to = out + at * PANEL, padded[4 * GROUP];
                if (row_bytes - at < f.bytes) block = memcpy(memset(padded, 0, sizeof padded), block, row_bytes - at);
                for (int w = 0; w < words; w++) memcpy(to + 4 * (w * PANEL + row), block + words_at + 4 * w, 4);
                if (f.half_at >= 0) memcpy(to + 4 * words * PANEL + 2 * row, block + f.half_at, 2);
            }
}

/* Packed activations lie [chunk][tile], so that one pass reads them in order. They start on a cache
 * line, which ggml's tensors need not: AMX loads rows that straddle two at a third of its speed. */
static char *packed_at(const char *packed, const engine *e, int64_t tiles, int64_t k, int64_t groups, int64_t tile) {
    return (char *)round_up((intptr_t)packed, CACHE_LINE) + (k / GROUP * tiles + tile * groups) * e->tile_tokens * e->token_bytes;
}

MB_API int64_t mb_packed_bytes(const engine *e, int64_t tokens, int64_t depth) {
    return round_up(tokens, e->tile_tokens) * ceil_div(depth, GROUP) * e->token_bytes + CACHE_LINE;
}

MB_OP(mb_pack, pack_job) {
    const engine *e = job->engine;
    const int64_t tiles = ceil_div(job->tokens, e->tile_tokens);
    for (int64_t tile = tiles * ith / nth; tile < tiles * (ith + 1) / nth; tile++)
        for (int64_t k = 0; k < job->depth; k += e->chunk) {
            const int64_t token = tile * e->tile_tokens, depth = min64(e->chunk, job->depth - k);
            e->pack(job->x + token * job->depth + k, job->depth, min64(e->tile_tokens, job->tokens - token), depth,
                    packed_at(job->out, e, tiles, k, ceil_div(depth, GROUP), tile));
        }
}

static int64_t unpacked_bytes(const engine *e) { return e->chunk * PANEL * sizeof(float); }

MB_API int64_t mb_matmul_scratch(const engine *e) {
    return unpacked_bytes(e) + e->block_panels * e->block_tokens * PANEL * sizeof(float);
}

typedef struct { const matmul_part *part; const uint8_t *data; int64_t row; } panel;

/* Gated jobs alternate between the two parts, so that an item has both factors of each result. */
static panel panel_at(const matmul_job *job, int64_t index) {
    const matmul_part *part = job->parts;
    if (job->gate) part += index % 2, index /= 2;
    else for (; index >= ceil_div(part->rows, PANEL); part++) index -= ceil_div(part->rows, PANEL);
    return (panel){part, part->panels + index * panel_bytes(part->type, job->depth), index * PANEL};
}

static void accumulate(const matmul_job *job, const panel *panels, int count, int64_t first_tile, int64_t tiles,
                       void *unpacked, float *sums, bool starts_sums) {
    const engine *e = job->engine;
    const int64_t all_tiles = ceil_div(job->tokens, e->tile_tokens);
    for (int64_t k = 0; k < job->depth; k += e->chunk) {
        const int64_t groups = ceil_div(min64(e->chunk, job->depth - k), GROUP);
        const bool first = starts_sums && k == 0;
        for (int p = 0; p < count; p++) {
            const int type = panels[p].part->type;
            const void *weights = e->unpack(type, panels[p].data + panel_bytes(type, k), groups, unpacked);

            /* Fetch the next piece of weights from memory a little after each tile, so that none waits for it. */
            const panel *next = &panels[(p + 1) % count];
            const int64_t next_k = p + 1 < count ? k : min64(k + e->chunk, job->depth);
            const uint8_t *ahead = next->data + panel_bytes(next->part->type, next_k);
            const uint8_t *stop = next->data + panel_bytes(next->part->type, min64(next_k + e->chunk, job->depth));
            const int64_t by_tile = e->fetching_tile ? groups * FETCHED_LINES : 0;
            const int64_t lines = e->reads_ahead && weights != unpacked ? 0 : ceil_div(stop - ahead, CACHE_LINE * tiles) - by_tile;

            for (int64_t tile = 0; tile < tiles; tile++) {
                const char *activations = packed_at(job->packed, e, all_tiles, k, groups, first_tile + tile);
                const int64_t tokens = min64(e->tile_tokens, job->tokens - (first_tile + tile) * e->tile_tokens);
                float *out = sums + (p * tiles + tile) * e->tile_tokens * PANEL;
                for (int64_t i = 0; i < lines && ahead < stop; i++, ahead += CACHE_LINE) __builtin_prefetch(ahead, 0, 2);
                if (e->fetching_tile) e->fetching_tile(weights, activations, tokens, groups, out, first, ahead < stop ? ahead : weights);
                else e->tile(type, weights, activations, groups, out, first);
                ahead += by_tile * CACHE_LINE;
            }
        }
    }
}

/* The result takes the place of the gate's sums. */
INLINE void apply_gate(int gate, vf *sums, const vf *factors, int64_t tokens) {
    for (int64_t i = 0; i < 2 * tokens; i++) sums[i] = activate(gate, sums[i]) * factors[i];
}

static void write_results(const matmul_job *job, const panel *panels, int count, int64_t first_token,
                          int64_t padded_tokens, float *sums) {
    static const epilogue none;
    /* A few tokens at a time, so that both the sums and the result rows are met in short runs. */
    const int64_t run = 8, tokens = min64(padded_tokens, job->tokens - first_token);
    for (int64_t first = 0; first < tokens; first += run)
        for (int p = 0; p < count; p += job->gate ? 2 : 1) {
            const matmul_part *part = panels[p].part;
            const epilogue *e = job->n_epilogues ? job->epilogues + (part - job->parts) : &none;
            const int64_t length = min64(run, tokens - first), token = first_token + first;
            vf *from = (vf *)(sums + (p * padded_tokens + first) * PANEL);
            prefetch_panel(e, min64(run, tokens - first - run), part->out, part->rows, token + run, panels[p].row);
            if (job->gate == SILU) apply_gate(SILU, from, from + 2 * padded_tokens, length);
            else if (job->gate) apply_gate(GELU_TANH, from, from + 2 * padded_tokens, length);
            write_panel(e, (const float *)from, length, part->out, part->rows, token, panels[p].row);
        }
}

MB_OP(mb_matmul, matmul_job) {
    const engine *e = job->engine;
    int64_t all_panels = 0;
    for (int i = 0; i < job->n_parts; i++) all_panels += ceil_div(job->parts[i].rows, PANEL);
    const int64_t tiles = ceil_div(job->tokens, e->tile_tokens);
    const int64_t token_blocks = ceil_div(tiles, e->block_tokens / e->tile_tokens);
    /* An even count, and small enough for several items per thread, so that they finish together. */
    const int64_t item_panels = min64(min64(e->block_panels, MAX_BLOCK_PANELS),
                                      round_up(ceil_div(all_panels * token_blocks, nth > 1 ? 4 * nth : 1), 2));
    const int64_t row_blocks = ceil_div(all_panels, item_panels);
    char *unpacked = job->scratch->base + ith * job->scratch->stride;
    float *sums = (float *)(unpacked + unpacked_bytes(e));

    if (e->begin) e->begin();
    for (int64_t item; (item = next_item(&job->next, token_blocks * row_blocks, nth)) >= 0;) {
        const int64_t block = item / row_blocks, first_panel = item % row_blocks * item_panels;
        const int64_t first_tile = tiles * block / token_blocks, item_tiles = tiles * (block + 1) / token_blocks - first_tile;
        const int count = min64(item_panels, all_panels - first_panel);
        panel panels[MAX_BLOCK_PANELS];
        if (job->addend) {
            for (int p = 0; p < count; p++) panels[p] = panel_at(job->addend, first_panel + p);
            accumulate(job->addend, panels, count, first_tile, item_tiles, unpacked, sums, true);
        }
        for (int p = 0; p < count; p++) panels[p] = panel_at(job, first_panel + p);
        accumulate(job, panels, count, first_tile, item_tiles, unpacked, sums, !job->addend);
        write_results(job, panels, count, first_tile * e->tile_tokens, item_tiles * e->tile_tokens, sums);
    }
    if (e->end) e->end();
}
