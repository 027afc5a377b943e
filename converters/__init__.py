"""All contact with Torch-TensorRT and TensorRT: lowering, support, building and runtime."""

__all__: list[str] = []
