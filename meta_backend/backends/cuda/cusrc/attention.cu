// Flash attention; see the Attention primitive. A block takes one head of a tile of up to 64 queries, and meets their
// keys 64 at a time. A running maximum and sum for each query join those, so the scores never exist as a square.

// Queries from `first_query` on that see the same keys, with the first one at `position` among those.
struct tile { int first_query, queries, first_key, keys, position; };

// The operands that the op lacks are null. A query sees `before` and `after` keys beside its own position.
struct attention_job {
    const void *query, *key, *value;
    const float *mask, *relative_bias, *relative_keys, *relative_values;
    void *out;
    const tile *tiles;
    i64 mask_strides[3];
    int n_tiles, queries, keys, group, width, value_width, bias_reach, embedding_reach, before, after;
    float scale, blind;  // `blind` is the result of a query that sees no key
};

// Where a block's first query and first key lie, counted in heads, and the mask from there on.
struct place { tile t; i64 query, key; const float *mask; };

INLINE place own_place(const attention_job &job) {
    const tile t = job.tiles[blockIdx.x % job.n_tiles];
    const i64 batch = blockIdx.x / job.n_tiles, head = blockIdx.y, heads = gridDim.y;
    const i64 in_mask = batch * job.mask_strides[0] + head * job.mask_strides[1] + t.first_query * job.mask_strides[2] + t.first_key;
    return {t, (batch * job.queries + t.first_query) * heads + head,
            (batch * job.keys + t.first_key) * (heads / job.group) + head / job.group, job.mask ? job.mask + in_mask : nullptr};
}

INLINE bool is_hidden(const attention_job &job, int offset) { return offset < -job.before || offset > job.after; }

INLINE const float *bias_at(const attention_job &job, int offset) {
    return job.relative_bias + (i64)(job.bias_reach + max(-job.bias_reach, min(offset, job.bias_reach))) * gridDim.y + blockIdx.y;
}
