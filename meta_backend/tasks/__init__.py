"""The encoders, voices and codecs that `load` returns."""
