"""The architectures, with no sharding code."""
