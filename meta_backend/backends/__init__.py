"""Lowers a device's program and runs it. Each kind of device has a folder."""
