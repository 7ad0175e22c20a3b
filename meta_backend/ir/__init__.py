"""The graph: its types, its ops, tracing, and an interpreter in NumPy."""
