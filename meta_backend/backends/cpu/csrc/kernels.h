/* The interface that ../kernels.py mirrors.
 *
 * The library is built once per instruction set. Each op has the signature of a ggml custom op and
 * runs on ggml's threads, but takes everything from a job, so no ggml header is needed. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MB_API __attribute__((visibility("default")))
#define MB_OP(name, job_type) MB_API void name(void *node __attribute__((unused)), int ith, int nth, job_type *job)

/* ggml's type numbers. */
enum { F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
       Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, I32 = 26, BF16 = 30 };

enum { GELU_TANH = 1, GELU, QUICK_GELU, SILU, TANH, SIGMOID, ELU, LEAKY_RELU, SNAKE, RELU };

/* Depths are handled in groups of this many elements, padded with zeros. */
#define GROUP 32
#define MAX_PARTS 4
#define FETCHED_LINES 4

/* Scratch memory: thread i owns `stride` bytes from base + i * stride. */
typedef struct { char *base; int64_t stride; } workspace;

/* One way to multiply: a format for activations, one for weights, and a tile that joins them. */
typedef struct {
    int64_t tile_tokens;
    int64_t block_tokens; /* tokens that share one unpacking of the weights */
    int64_t block_panels; /* panels that share one pass over the activations */
    int64_t chunk;        /* depth per pass; a multiple of 256 */
    int64_t token_bytes;  /* packed activations per token and group */
    bool reads_ahead;     /* the tile streams weights that need no unpacking faster than a prefetch does */
    bool (*supports)(int type);
    /* Packs one tile. Tokens past `tokens` and elements past `depth` are zero. */
    void (*pack)(const float *x, int64_t stride, int tokens, int depth, void *out);
    /* Returns the tile's form of `groups` groups of a panel: in `out`, or in place if it has it already. */
    const void *(*unpack)(int type, const uint8_t *chunk, int groups, void *out);
    /* sums[token][row] += activations x weights; = if `first`. */
    void (*tile)(int type, const void *weights, const void *activations, int groups, float *sums, bool first);
    /* Instead of `tile`: the same for only `tokens` tokens, and fetching FETCHED_LINES lines from `ahead` on for each group. */
    void (*fetching_tile)(const void *weights, const void *activations, int tokens, int groups, float *sums, bool first, const void *ahead);
    void (*begin)(void);
    void (*end)(void);
} engine;

typedef struct { const engine *engine; const float *x; char *out; int64_t tokens, depth; } pack_job;

/* What happens to a product y of [rows][width] as it is written: activation((y + bias) * scale + shift + residual).
 * Any part may be NULL or 0. The first three are by column. With `shift_rows`, each run of that many rows has its own shift. */
typedef struct { const float *bias, *scale, *shift, *residual; int64_t shift_rows, activation; } epilogue;

typedef struct { const uint8_t *panels; int64_t type, rows; float *out; } matmul_part;

/* Multiplies one set of activations by up to MAX_PARTS weights. If `gate` is GELU_TANH or SILU, there are
 * two, and the first one's `out` gets gate(first) * second. Otherwise each part may have an epilogue. */
typedef struct matmul_job {
    const engine *engine;
    const char *packed;
    int64_t tokens, depth, n_parts;
    int32_t gate, n_epilogues;
    matmul_part parts[MAX_PARTS];
    const workspace *scratch;
    _Atomic int64_t next;
    epilogue epilogues[MAX_PARTS];
    const struct matmul_job *addend; /* NULL, or a product of the same engine and shape that is added first */
} matmul_job;

typedef void (*sgemm_function)(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *, int);

typedef struct {
    sgemm_function sgemm;
    void (*to_float)(const void *, float *, int64_t); /* NULL for F32 */
    const char *weight;
    const float *x;
    float *out;
    int64_t tokens, depth, rows, row_bytes, panel_rows;
    const workspace *scratch;
} blas_job;

/* a @ b, or a @ b.T if `transposed`. `strides` has a's for the two batch dimensions, then b's. */
typedef struct {
    sgemm_function sgemm;
    const float *a, *b;
    float *out;
    int64_t rows, columns, depth, transposed, batches[2], strides[4];
} batched_job;

/* `channels` and `filters` are those of one group. Pairs are for the height and the width. */
typedef struct {
    sgemm_function sgemm;
    const float *x, *weight;
    float *out;
    int64_t batch, groups, channels, filters, image[2], result[2], taps[2], stride[2], dilation[2], before[2];
    const workspace *scratch;
    _Atomic int64_t next;
} conv2d_job;

/* Of images that are [batch][height][width][channels], by filters that are [panel][tap][channel][PANEL].
 * A unit is a square of results with `unit` pixels a side: 2 or 4 for Winograd's method, and otherwise 1.
 * A work item is one of `blocks` runs of units by one of `shares` runs of panels. */
typedef struct {
    const float *x, *panels;
    float *out;
    int64_t batch, channels, filters, image[2], result[2], taps[2], stride[2], dilation[2], before[2];
    int64_t unit, blocks, shares;
    epilogue epilogue;
    const workspace *scratch;
    _Atomic int64_t next;
} image_conv_job;

#define CHAIN_OPERANDS 8
#define CHAIN_STEPS 16

/* `code` is from mb_chain_code. The operands count the chain's own first, and then the results of its steps. */
typedef struct { int64_t code, operands[3]; double parameter; } chain_step;

/* Each operand has a type and four strides, of which the last is 0 or 1. The last step gives `out`. */
typedef struct {
    const void *operands[CHAIN_OPERANDS];
    void *out;
    int64_t sizes[4], strides[CHAIN_OPERANDS][4], types[CHAIN_OPERANDS], n_operands, out_type, n_steps;
    chain_step steps[CHAIN_STEPS];
} chain_job;

/* The rows of a slice's result from `offset` on are those from `start`, `step` apart. A negative start is padding. */
typedef struct { int64_t offset, start, step; } slice_run;

/* Of [outer][size][inner] operands laid end to end along the middle. One more run than `n_runs` marks the end. */
typedef struct {
    const char *first, *second;
    char *out;
    const slice_run *runs;
    int64_t n_runs, outer, inner, first_size, second_size, element_bytes, fill_bits;
} slice_job;

/* The strides at which x is read and out is written, in elements of 2 or 4 bytes. The last of the writes is 1. */
typedef struct { const char *x; char *out; int64_t sizes[4], reads[4], writes[4], element_bytes; } transpose_job;

/* The running sum or largest along the middle of [outer][length][inner], of floats or of integers. */
typedef struct { const void *x; void *out; int64_t outer, length, inner, largest, integers; } scan_job;

/* The sum along the middle of [outer][length][inner]: of x, or given a centre of [outer][inner], of (x - centre)^2. */
typedef struct { const float *x, *centre; float *out; int64_t outer, length, inner; } sum_job;

/* The largest or the sum of `count` windows along the middle of [outer][length][inner]. None is all padding. */
typedef struct { const float *x; float *out; int64_t outer, length, inner, count, size, stride, before, largest; } pool_job;

/* Queries from `first_query` on that see the same keys, with the first one at `position` among those. */
typedef struct { int64_t first_query, queries, first_key, keys, position; } attention_block;

/* See the Attention primitive. The operands that it lacks are NULL. */
typedef struct {
    const float *query, *key, *value, *mask, *relative_bias, *relative_keys, *relative_values;
    float *out;
    const attention_block *blocks;
    int64_t n_blocks, most_queries, batch, queries, keys, heads, group, width, value_width;
    int64_t mask_strides[3], bias_reach, embedding_reach;
    int64_t before, after; /* how many keys a query sees on each side of its position */
    double scale, blind;   /* `blind` is the result of a query that sees no key */
    const workspace *scratch;
    _Atomic int64_t next;
} attention_job;

/* `rows` results, of x with `padding` rows of zeros before it. x is activated first; the rest is added after. */
typedef struct {
    const float *panels, *x, *frequency, *gain, *bias, *first_term, *second_term;
    float *out;
    int64_t length, rows, channels, filters, taps, dilation, padding, activation;
    double slope;
    const workspace *scratch;
    _Atomic int64_t next;
} conv_job;

/* `held` has a start and a stop for each run of the whole table's rows that is here. Other ids give zeros. */
typedef struct {
    void (*to_float)(const void *, float *, int64_t); /* NULL for F32 */
    const int32_t *ids;
    const char *table;
    float *out;
    const int64_t *held;
    int64_t runs, count, width, row_bytes;
} lookup_job;

/* Layer norm if there is a bias, and otherwise RMS norm. */
typedef struct { const float *x, *gain, *bias; float *out; int64_t rows, width; double eps; } norm_job;

/* `out` is a matmul's result, of `rows` for each of the tokens of `x`. */
typedef struct { const float *x; float *out; int64_t tokens, depth, rows; } keep_nan_job;

/* The rows of x are sizes[0..2], and `strides` leads to each one's `entries` in the tables. */
typedef struct {
    const float *x, *cos, *sin;
    float *out;
    int64_t sizes[3], strides[3], width, entries, interleaved;
} rope_job;

/* out = the F32 sum of the sources, in order; with one source, a copy of any type. Sizes in bytes. */
typedef struct {
    char *out;
    const char **sources;
    int64_t n_sources, rows, width, out_stride, source_stride;
} combine_piece;

typedef struct { const combine_piece *pieces; int64_t n_pieces; } combine_job;

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* Hands out 0 .. items-1, then -1 once to each thread. The last to leave rewinds for the next run. */
static inline int64_t next_item(_Atomic int64_t *next, int64_t items, int nth) {
    int64_t item = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
    if (item == items + nth - 1) atomic_store_explicit(next, 0, memory_order_relaxed);
    return item < items ? item : -1;
}

extern engine engine_f32, engine_int8, engine_int8_halves, engine_int16, engine_bf16, engine_amx, engine_amx_split;
