"""Weights that are described now, and read later by the device that holds them."""
