"""The executor whose workers are Ray actors, on one host or several."""
