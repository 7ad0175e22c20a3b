"""Reads the headers and settings of model files."""
