"""One file per architecture, with no sharding code."""
