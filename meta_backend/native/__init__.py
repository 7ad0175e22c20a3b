"""ggml, BLAS and the package's own C kernels, with every binding workaround."""
