"""Chooses a matmul kernel for each weight type by trying them all, and times devices."""
