"""Voices and audio codecs."""
