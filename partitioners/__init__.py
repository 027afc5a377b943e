"""Graph in, Plan out; Plan in, split module out. Needs no TensorRT."""

__all__: list[str] = []
