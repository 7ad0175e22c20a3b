"""The partitioner, and the annotations that the presets give it."""
