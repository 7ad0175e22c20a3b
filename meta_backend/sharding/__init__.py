"""Placements, policies and the planner. Pure: no ggml, no Ray, no weights read."""
