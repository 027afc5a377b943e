"""Rewrites of calls that TensorRT refuses into calls that it takes."""
