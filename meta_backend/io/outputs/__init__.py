"""What a model returns, and the files that it is saved in."""
