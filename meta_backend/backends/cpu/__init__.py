"""CPUs: lowering, our C kernels, and collectives through shared memory."""
