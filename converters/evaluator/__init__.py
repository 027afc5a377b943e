"""Computes a TensorRT network's outputs with torch on the CPU. It checks a conversion, not TensorRT's kernels."""
