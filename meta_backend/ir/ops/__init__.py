"""The functions of `mb.ops`. They check their arguments, because ggml aborts on a bad shape, and record primitives."""
