"""Typed tensors and ops, traced from plain Python. Nothing here knows of devices."""
