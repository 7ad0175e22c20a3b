"""NVIDIA GPUs: lowering, our CUDA kernels, cuBLAS and NCCL."""
