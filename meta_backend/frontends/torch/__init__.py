"""Turns a PyTorch module into our graphs. Importing any module here imports torch."""
