"""One device: its weights, its kernels and the programs it runs."""
