"""The ops for functions given to `Mesh.compile`. Shapes and `dim` are in NumPy order."""

from meta_backend.graph.ops import add, embedding, gelu_tanh, linear, mean, multiply, relu, reshape, rms_norm

__all__ = ["add", "embedding", "gelu_tanh", "linear", "mean", "multiply", "relu", "reshape", "rms_norm"]
