"""Lowering to ggml's own ops, and the GPUs that have only those."""
