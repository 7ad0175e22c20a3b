"""Turns text into token ids or phonemes."""
