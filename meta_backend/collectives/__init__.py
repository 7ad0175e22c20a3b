"""Exchanges between devices, which bypass Ray."""
