"""Whether TensorRT takes a node or a value."""
