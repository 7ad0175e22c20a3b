"""Turns a graph and its placements into one program for each device."""
