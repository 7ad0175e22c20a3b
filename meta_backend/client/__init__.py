"""Calls a server's models as if they were local. It imports neither Ray nor ggml."""
