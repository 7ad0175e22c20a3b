"""The ways in which a user says how tensors are split: presets, globs, files and functions."""
