"""Folders of model files, on this machine or on the Hugging Face hub."""
