"""Translates a graph that was built with ggml-python."""
