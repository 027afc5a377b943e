"""Our own converters, for calls that Torch-TensorRT gets wrong or has no converter for."""
