"""Runs programs on a mesh's devices: workers, executors, dispatch, weights and recovery."""
